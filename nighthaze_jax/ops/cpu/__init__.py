"""Rewrites for XLA's CPU backend, reached only through `jax.lax.platform_dependent` in `ops`.

Each takes the arguments of the plain form that it replaces, and returns the same result up to
rounding.
"""
