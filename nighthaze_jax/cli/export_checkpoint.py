"""The command `nighthaze export`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import parse_path_argument
from nighthaze_jax.runtime.file_writes import check_overwrite_allowed

SUMMARY = "write a ViT as a PyTorch checkpoint in the authors' layout"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `export`."""
    parser.add_argument("model", metavar="MODEL", help="a model file or a workdir")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_path_argument,
        metavar="FILE",
        help="the checkpoint to write",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run_command(arguments: argparse.Namespace) -> None:
    """Converts the model file and writes the checkpoint."""
    from nighthaze_jax.weights.convert.mae import write_authors_checkpoint
    from nighthaze_jax.weights.model_file import load_model, locate_model

    source = locate_model(arguments.model)
    check_overwrite_allowed(arguments.output, arguments.overwrite, source)
    write_authors_checkpoint(load_model(source), arguments.output)
    print(f"Wrote {arguments.output}.")
