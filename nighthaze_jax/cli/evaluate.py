"""The command `nighthaze evaluate`."""

import argparse
import tempfile
from pathlib import Path

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import parse_path_argument
from nighthaze_jax.cli.scoring_arguments import (
    add_scoring_arguments,
    get_scoring_options,
    report_evaluation,
)
from nighthaze_jax.errors import UserError

SUMMARY = "score directories of results, or models on a set of pairs"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `evaluate`."""
    parser.add_argument(
        "directories",
        nargs="+",
        type=parse_path_argument,
        metavar="DIR",
        help="one directory of results per method",
    )
    parser.add_argument(
        "--model", action="append", help="score this model on DIR, a set of pairs; may be repeated"
    )
    parser.add_argument(
        "--reference",
        type=parse_path_argument,
        metavar="DIR",
        help="the clear images, for psnr and ssim",
    )
    parser.add_argument(
        "--inputs",
        type=parse_path_argument,
        metavar="DIR",
        help="the hazy images, for lamps and the ratios",
    )
    add_scoring_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Scores the directories, or the models of `--model`, and reports the scores."""
    directories, reference, inputs = arguments.directories, arguments.reference, arguments.inputs
    options = get_scoring_options(arguments)
    if not arguments.model:
        from nighthaze_jax.evaluation.scoring import evaluate_directories

        report_evaluation(evaluate_directories(directories, reference, inputs, *options), arguments)
        return
    if len(directories) > 1 or reference or inputs:
        raise UserError("--model takes one directory of pairs, and no --reference or --inputs.")
    from nighthaze_jax.evaluation.paired_evaluation import evaluate_models

    # The HTML report reads the models' outputs, so it is written before they are deleted.
    with tempfile.TemporaryDirectory() as temporary_directory:
        evaluation = evaluate_models(
            arguments.model, directories[0], Path(temporary_directory), *options
        )
        report_evaluation(evaluation, arguments)
