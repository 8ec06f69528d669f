"""The command `nighthaze import`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import parse_path_argument
from nighthaze_jax.runtime.file_writes import check_overwrite_allowed
from nighthaze_jax.runtime.paths import parse_path

SUMMARY = "convert a checkpoint of NightHaze's authors or of MAE to a model file"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `import`."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .pth or .pth.tar file, or a directory or hub name of MAE",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_path_argument,
        metavar="FILE",
        help="the model file to write",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run_command(arguments: argparse.Namespace) -> None:
    """Converts the checkpoint and writes the model file."""
    check_overwrite_allowed(arguments.output, arguments.overwrite, parse_path(arguments.source))
    from nighthaze_jax.weights.convert.mae import load_mae_checkpoint
    from nighthaze_jax.weights.model_file import save_model

    model = load_mae_checkpoint(arguments.source, "pass the path of a checkpoint")
    save_model(model, arguments.output)
    print(f"Wrote {arguments.output}.")
