"""The command `nighthaze prepare`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.runtime.paths import parse_path

SUMMARY = "pack images or pairs into a TFDS data set"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `prepare`."""
    parser.add_argument(
        "source", metavar="SOURCE", help="a directory of images or pairs, or Cityscapes"
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="DIR",
        help="a new or empty directory, local or gs://",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the data set, and prints the size of each split."""
    from nighthaze_jax.input_pipeline.tfds_builder import prepare_dataset

    output = parse_path(arguments.output)
    kind, splits, _ = prepare_dataset(parse_path(arguments.source), output)
    counts = ", ".join(f"{len(examples)} in {split}" for split, examples in splits.items())
    print(f"Wrote {kind} to {output}: {counts}. Pass that path to a data field.")
