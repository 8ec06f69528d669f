"""Trains one stage: python -m nighthaze_jax.main --config=configs/prior.py"""

from collections.abc import Sequence

from nighthaze_jax.cli import train
from nighthaze_jax.cli.parser import CommandParser


def main(argv: Sequence[str] | None = None) -> None:
    """Runs `nighthaze train` with `argv`, which defaults to the process's arguments."""
    parser = CommandParser(prog="python -m nighthaze_jax.main")
    parser.set_command(train)
    parser.run_command(argv)


if __name__ == "__main__":
    main()
