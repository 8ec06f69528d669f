"""The metric and report arguments of `evaluate` and `severity`."""

import argparse
import json
from typing import TYPE_CHECKING, NamedTuple

from nighthaze_jax.cli.path_arguments import add_overwrite_report_argument, parse_path_argument
from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.file_writes import check_report_path, write_atomically

if TYPE_CHECKING:
    from nighthaze_jax.evaluation.scoring import Evaluation


class ScoringOptions(NamedTuple):
    """The last three arguments of the evaluation functions."""

    metrics: list[str] | None
    short_side: int | None
    clip_weights: str | None


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments that `get_scoring_options` and `report_evaluation` read."""
    parser.add_argument(
        "--metrics",
        type=lambda text: [name.strip().lower() for name in text.split(",")],
        help="a comma-separated list of clipiqa, psnr, ssim, contrast, dark_channel, edges and "
        "lamps (default: all that apply); the iqa extra adds musiq, tres, hyperiqa, maniqa and "
        "pyiqa:NAME",
    )
    parser.add_argument(
        "--short-side",
        type=int,
        metavar="PIXELS",
        help="downscale larger images to this size first",
    )
    parser.add_argument(
        "--clip-weights", metavar="PATH", help="a directory or file of CLIP RN50 (default: the hub)"
    )
    parser.add_argument(
        "--json", type=parse_path_argument, metavar="FILE", help="write the scores to FILE"
    )
    parser.add_argument(
        "--html",
        type=parse_path_argument,
        metavar="FILE",
        help="write a self-contained report with before/after sliders",
    )
    add_overwrite_report_argument(parser)


def get_scoring_options(arguments: argparse.Namespace) -> ScoringOptions:
    """Returns the options, after validating them and the report paths."""
    check_report_path(arguments.json, r'\{\s*"protocol":', arguments.overwrite)
    check_report_path(
        arguments.html, r"<!doctype html>.*<title>NightHaze evaluation<", arguments.overwrite
    )
    if arguments.short_side is not None and arguments.short_side < 1:
        raise UserError(f"--short-side is {arguments.short_side}; it must be at least 1.")
    return ScoringOptions(arguments.metrics, arguments.short_side, arguments.clip_weights)


def report_evaluation(evaluation: Evaluation, arguments: argparse.Namespace) -> None:
    """Prints the table and writes the reports, and then raises `UserError` if any image failed."""
    from nighthaze_jax.evaluation.html_report import write_html_report
    from nighthaze_jax.evaluation.table import print_table

    print_table(evaluation)
    if arguments.json:
        write_atomically(arguments.json, json.dumps(evaluation.to_dict(), indent=2).encode())
    if arguments.html:
        write_html_report(evaluation, arguments.html)
    if evaluation.failed:
        raise UserError(f"{len(evaluation.failed)} images failed, and are excluded from the means.")
