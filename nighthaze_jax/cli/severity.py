"""The command `nighthaze severity`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser, get_overrides, load_config_from_arguments
from nighthaze_jax.cli.path_arguments import parse_local_path_argument
from nighthaze_jax.cli.scoring_arguments import (
    add_scoring_arguments,
    get_scoring_options,
    report_evaluation,
)
from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime import malloc

SUMMARY = "train and score one prior per fraction of severe samples (NightHaze's Table 2)"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `severity`."""
    parser.add_argument(
        "hazy",
        type=parse_local_path_argument,
        metavar="HAZY",
        help="hazy images to score on, other than those of data.hazy",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_local_path_argument,
        metavar="DIR",
        help="for the runs and their results",
    )
    parser.add_config_argument(default="prior")
    parser.add_argument(
        "--percent",
        default="0,25,50,75,100",
        help="the percentages of severe samples (default: %(default)s)",
    )
    add_scoring_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Runs the sweep and reports its scores."""
    percentages = _parse_percentages(arguments.percent)
    if "augment.severe_fraction" in get_overrides(arguments):
        raise UserError("the sweep sets augment.severe_fraction; use --percent instead.")
    options = get_scoring_options(arguments)
    malloc.tune_for_cpu_backend()
    from nighthaze_jax.evaluation.severity import run_severity_sweep

    config = load_config_from_arguments(arguments)
    evaluation = run_severity_sweep(config, percentages, arguments.hazy, arguments.output, *options)
    report_evaluation(evaluation, arguments)


def _parse_percentages(text: str) -> list[int]:
    entries = [entry.strip() for entry in text.split(",")]
    if not all(entry.isdecimal() and int(entry) <= 100 for entry in entries):
        raise UserError(f"--percent is {text}; it must list integers from 0 to 100.")
    return sorted(set(map(int, entries)))
