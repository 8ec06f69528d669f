"""The command `nighthaze light-maps`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import parse_path_argument
from nighthaze_jax.errors import UserError

SUMMARY = "write the light maps of Eq. 1 as 16-bit PNG files"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `light-maps`."""
    parser.add_argument(
        "hazy",
        nargs="?",
        default="",
        metavar="HAZY",
        help="hazy images to extract the maps from (default: procedural maps)",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_path_argument,
        metavar="DIR",
        help="a new or empty directory",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Extracts or generates the light maps, and writes them."""
    if arguments.output.exists() and any(arguments.output.iterdir()):
        raise UserError(f"--output {arguments.output} is not empty; use a new directory.")
    from nighthaze_jax.night.light_maps import load_light_maps, write_light_maps

    write_light_maps(load_light_maps("", arguments.hazy), arguments.output)
    print(f"Train on them with --config.data.light_maps={arguments.output}")
