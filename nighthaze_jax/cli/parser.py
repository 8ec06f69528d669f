"""The argument parser that all commands share, with `--config` and `--config.FIELD=VALUE`."""

import argparse
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from nighthaze_jax.configs import VARIANTS
from nighthaze_jax.errors import UserError, handle_cli_errors

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_HELP_FLAGS = ("-h", "--help")
_OVERRIDE_PREFIX = "config."


class Command(Protocol):
    """The interface of a command's module."""

    SUMMARY: str

    def add_arguments(self, parser: CommandParser) -> None:
        """Declares the command's arguments."""

    def run_command(self, arguments: argparse.Namespace) -> None:
        """Imports the library and calls it."""


class CommandParser(argparse.ArgumentParser):
    """Parses one command line and runs its command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(add_help=False, **options)
        self._accepts_overrides = False
        self.add_argument(*_HELP_FLAGS, action=_HelpAction, nargs=0, help="show this help and exit")

    def set_command(self, command: Command) -> None:
        """Adds the arguments of `command`, and makes it the one that `run_command` runs."""
        self.description = f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}."
        self.set_defaults(command=command)
        command.add_arguments(self)

    def add_config_argument(self, default: str | None = None, default_variant: str = "") -> None:
        """Adds `--config`, which is required if `default` is None, and `--config.FIELD`."""
        self._accepts_overrides = True
        self.allow_abbrev = False
        self.epilog = "Set any field with --config.FIELD=VALUE, such as --config.steps=1000."
        if default is None:
            self.epilog += " With --config, --help also lists the fields and their values."
        self.set_defaults(default_variant=default_variant)
        self.add_argument(
            "--config",
            default=default,
            required=default is None,
            metavar="STAGE[:VARIANT]",
            help=f"a stage name or a config file{f' (default: {default})' if default else ''}; "
            f"the variants are {', '.join(VARIANTS)}",
        )

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Declares each `--config.FIELD` in `args` as an option, and then parses `args`."""
        argv = list(sys.argv[1:] if args is None else args)
        if self._accepts_overrides:
            # config_flags converts the values, but cannot split the command line: it needs the
            # config first, whose default variant depends on these flags. It would also read
            # `--config.remat false` as true.
            flags = dict.fromkeys(argument.partition("=")[0] for argument in argv)
            for flag in flags:
                if flag.startswith(f"--{_OVERRIDE_PREFIX}"):
                    self._add_override_option(flag)
            # Help is parsed last, so that it can list the overridden config.
            argv.sort(key=lambda argument: argument in _HELP_FLAGS)
        return super().parse_known_args(argv, namespace)

    def run_command(self, argv: Sequence[str] | None = None) -> None:
        """Parses `argv` and runs the command. A `UserError` exits with a one-line message."""
        with handle_cli_errors():
            arguments, unknown = self.parse_known_args(argv)
            if unknown and "config" in arguments:
                flag = unknown[0].partition("=")[0]
                raise UserError(f"unknown argument {flag!r}; set fields with --config.FIELD=VALUE.")
            if unknown:
                self.error(f"unrecognized arguments: {' '.join(unknown)}")
            arguments.command.run_command(arguments)

    def _add_override_option(self, flag: str) -> None:
        hidden = argparse.SUPPRESS
        self.add_argument(flag, dest=flag[2:], nargs="?", const="true", default=hidden, help=hidden)


def get_overrides(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the text of each `--config.FIELD` by field name. A flag without a value is `true`."""
    return {
        name.removeprefix(_OVERRIDE_PREFIX): text
        for name, text in vars(arguments).items()
        if name.startswith(_OVERRIDE_PREFIX)
    }


def load_config_from_arguments(arguments: argparse.Namespace) -> ConfigDict:
    """Returns the config that `--config` and `--config.FIELD` select."""
    from nighthaze_jax.config.loading import load_config

    return load_config(arguments.config, get_overrides(arguments), arguments.default_variant)


class _HelpAction(argparse.Action):
    """Prints the help, and then the fields if a required `--config` is given."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *_: Any, **__: Any
    ) -> None:
        parser.print_help()
        if getattr(namespace, "config", None) and parser.get_default("config") is None:
            from nighthaze_jax.config.overrides import flatten_config

            config = load_config_from_arguments(namespace)
            print(f"\nfields of {namespace.config} (variant {config.get('variant')}):")
            for field, value in flatten_config(config).items():
                print(f"  --{_OVERRIDE_PREFIX}{field}={shlex.quote(str(value))}")
        parser.exit()
