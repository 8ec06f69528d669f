"""The command `nighthaze plan`."""

import argparse
import json

from nighthaze_jax.cli.parser import CommandParser, load_config_from_arguments
from nighthaze_jax.cli.path_arguments import (
    add_overwrite_report_argument,
    parse_local_path_argument,
)
from nighthaze_jax.runtime.file_writes import check_report_path, write_atomically

SUMMARY = "estimate the memory and time of a config, by default `paper`, on a pod or GPUs"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `plan`."""
    parser.add_config_argument(default_variant="paper")
    parser.add_argument(
        "--target", required=True, help="the devices, such as v5e-256, 2xv5p-128 or 8xH100"
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also run the GPU compiler; needs the cuda extra but no GPU",
    )
    parser.add_argument(
        "--json", type=parse_local_path_argument, metavar="FILE", help="write the estimate to FILE"
    )
    add_overwrite_report_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    """Prints the estimate from shapes, and with `--compile` the compiler's statistics."""
    check_report_path(arguments.json, r'\{\s*"target":', arguments.overwrite)
    import jax

    from nighthaze_jax.planning import gpu_compiler, plan
    from nighthaze_jax.planning.targets import parse_target

    jax.config.update("jax_platforms", "cpu")  # Planning must not reserve a GPU's memory.
    accelerator, device_count = parse_target(arguments.target)
    devices = gpu_compiler.create_devices(accelerator, device_count) if arguments.compile else None
    config = load_config_from_arguments(arguments)
    print(f"{config.stage}:{config.variant} on {arguments.target}, from shapes alone")
    estimate = plan.find_layout(config, accelerator, device_count)
    print("\n".join(plan.describe_estimate(estimate, accelerator)), flush=True)
    statistics = plan.compile_step(estimate.config, accelerator, devices) if devices else None
    if arguments.json:
        record = {"target": arguments.target} | plan.serialize_plan(estimate, statistics)
        write_atomically(arguments.json, json.dumps(record, indent=2).encode())
    if statistics:
        print("\n".join(plan.describe_compiled_step(statistics, accelerator)))
        plan.check_compiled_step_fits(statistics, accelerator)
