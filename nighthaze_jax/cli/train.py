"""The command `nighthaze train`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser, load_config_from_arguments
from nighthaze_jax.runtime import malloc

SUMMARY = "train one stage, or resume it with the same command"


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `train`."""
    parser.add_config_argument()
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="for checkpoints, logs and the model (default: runs/STAGE-VARIANT)",
    )
    hosts = parser.add_argument_group("multi-host training; every host runs the same command")
    hosts.add_argument(
        "--distributed", action="store_true", help="detect the cluster from Slurm or the TPU pod"
    )
    hosts.add_argument(
        "--coordinator", metavar="HOST:PORT", help="the address of process 0, for any other cluster"
    )
    hosts.add_argument("--num-processes", type=int, metavar="N", help="the number of hosts")
    hosts.add_argument(
        "--process-id", type=int, metavar="I", help="this host's index, from 0 to N - 1"
    )
    parser.set_defaults(exit_with_usage=parser.error)


def run_command(arguments: argparse.Namespace) -> None:
    """Connects the hosts, and trains."""
    cluster = arguments.coordinator, arguments.num_processes, arguments.process_id
    if None in cluster and any(value is not None for value in cluster):
        arguments.exit_with_usage(
            "--coordinator, --num-processes and --process-id must be set together"
        )
    malloc.tune_for_cpu_backend()
    from nighthaze_jax.training.multihost import connect_hosts

    # Selecting the default variant initializes the backend, which must follow the connection.
    if arguments.distributed or arguments.coordinator:
        connect_hosts(*cluster)
    config = load_config_from_arguments(arguments)
    from nighthaze_jax.run import train

    train(config, arguments.workdir)
