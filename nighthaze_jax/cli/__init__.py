"""The `nighthaze` commands. Each imports its library only when it runs, so `--help` is instant."""

import argparse
from collections.abc import Sequence
from typing import Any

from nighthaze_jax.cli import (
    benchmark,
    dehaze,
    evaluate,
    export_checkpoint,
    import_checkpoint,
    light_maps,
    plan,
    prepare,
    preview,
    severity,
    train,
)
from nighthaze_jax.cli.parser import Command, CommandParser

COMMANDS: dict[str, Command] = {
    "dehaze": dehaze,
    "train": train,
    "evaluate": evaluate,
    "severity": severity,
    "import": import_checkpoint,
    "export": export_checkpoint,
    "light-maps": light_maps,
    "preview": preview,
    "prepare": prepare,
    "plan": plan,
    "benchmark": benchmark,
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, which defaults to the process's arguments."""
    create_parser().run_command(argv)


def create_parser() -> CommandParser:
    """Returns the parser of `nighthaze`, with one subparser per command."""
    parser = CommandParser(prog="nighthaze", description="Removes night haze and fog from images.")
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.SUMMARY).set_command(command)
    return parser


class _VersionAction(argparse.Action):
    """Unlike argparse's `version` action, it reads the package metadata only on request."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import importlib.metadata

        print(parser.prog, importlib.metadata.version("nighthaze-jax"))
        parser.exit()
