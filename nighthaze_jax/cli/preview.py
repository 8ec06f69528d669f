"""The command `nighthaze preview`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser, load_config_from_arguments
from nighthaze_jax.cli.path_arguments import parse_path_argument
from nighthaze_jax.runtime.file_writes import check_overwrite_allowed

SUMMARY = "write a grid of training samples"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `preview`."""
    parser.add_config_argument(default="prior")
    parser.add_argument(
        "-o",
        "--output",
        default="preview.png",
        type=parse_path_argument,
        metavar="FILE",
        help="the PNG file to write (default: %(default)s)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the samples from `Stage.make_preview`."""
    check_overwrite_allowed(arguments.output, arguments.overwrite)
    config = load_config_from_arguments(arguments)
    from nighthaze_jax.run import get_stage_class
    from nighthaze_jax.training.image_grid import write_image_grid

    write_image_grid(arguments.output, get_stage_class(config.stage).make_preview(config))
    print(f"Wrote {arguments.output}.")
