"""The command `nighthaze benchmark`."""

import argparse
import os
import time
from pathlib import Path

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import (
    add_overwrite_report_argument,
    parse_local_path_argument,
)
from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime import malloc
from nighthaze_jax.runtime.file_writes import check_report_path

SUMMARY = "time training and inference against PyTorch"
CASES = (
    "prior_step",
    "refine_step",
    "fog_rgb_step",
    "fog_feedback_step",
    "augmentation",
    "loader",
    "clipiqa",
    "vit_inference",
    "fog_inference",
    "compact_12mp",
    "commands",
    "scaling",
)
_BASELINES = {"both": ("published", "tuned"), "published": ("published",), "none": ()}


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `benchmark`."""
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)"
    )
    parser.add_argument(
        "--model",
        choices=("vit_tiny", "vit_b", "vit_l", "vit_h"),
        help="default: vit_l on an accelerator, vit_b on a CPU",
    )
    parser.add_argument(
        "--fog-model", choices=("fog", "fog_tiny"), default="fog", help="default: %(default)s"
    )
    parser.add_argument("--batch-size", type=int, help="default: by case and device")
    parser.add_argument(
        "--paper-sizes",
        action="store_true",
        help="use the papers' crop and window sizes on a CPU too",
    )
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the compute dtype (default: by device)",
    )
    parser.add_argument(
        "--baselines",
        choices=_BASELINES,
        help="the PyTorch baselines (default: both; none on a TPU)",
    )
    parser.add_argument(
        "--repeats",
        type=int,
        default=3,
        help="the minimum number of timed calls (default: %(default)s)",
    )
    parser.add_argument(
        "--json",
        type=parse_local_path_argument,
        metavar="FILE",
        help="default: runs/benchmark-TIME.json",
    )
    parser.add_argument(
        "--trace",
        type=parse_local_path_argument,
        metavar="DIR",
        help="write a JAX profiler trace of each case",
    )
    add_overwrite_report_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Runs the selected cases, and writes their results."""
    _validate_arguments(arguments)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch uses the same GPU.
    malloc.tune_for_cpu_backend()  # It applies to PyTorch's allocations too.
    from nighthaze_jax.weights.tensor_files import import_torch

    torch = import_torch("the benchmark")
    from nighthaze_jax.benchmark import timing
    from nighthaze_jax.benchmark.cases import run_cases
    from nighthaze_jax.runtime.platforms import detect_platform

    platform = detect_platform()
    baselines = _BASELINES[arguments.baselines or ("none" if platform.backend == "tpu" else "both")]
    if baselines and platform.is_accelerator and not torch.cuda.is_available():
        raise UserError(f"PyTorch cannot use the {platform.backend}; add --baselines none.")
    options = timing.Options(
        model=arguments.model or ("vit_l" if platform.is_accelerator else "vit_b"),
        fog_model=arguments.fog_model,
        batch_size=arguments.batch_size,
        precision=arguments.precision,
        repeats=arguments.repeats,
        baselines=baselines,
        paper_sizes=arguments.paper_sizes or platform.is_accelerator,
        trace=arguments.trace,
    )
    json_path = arguments.json or Path(time.strftime("runs/benchmark-%Y%m%d-%H%M%S.json"))
    run_cases(arguments.cases or CASES, options, json_path)


def _validate_arguments(arguments: argparse.Namespace) -> None:
    for case in arguments.cases:
        if case not in CASES:
            raise UserError(f"unknown case {case!r}; use {', '.join(CASES)}.")
    for flag, value in (("--repeats", arguments.repeats), ("--batch-size", arguments.batch_size)):
        if value is not None and value < 1:
            raise UserError(f"{flag} is {value}; it must be at least 1.")
    check_report_path(arguments.json, r'\{\s*"hardware":', arguments.overwrite)
