"""Runs the `nighthaze` command as `python -m nighthaze_jax.cli`."""

from nighthaze_jax.cli import main

main()
