"""Activation functions."""

import math

import jax
import jax.numpy as jnp


def apply_gelu(x: jax.Array) -> jax.Array:
    """Applies the exact GELU elementwise. It is computed in float32 and cast to `x.dtype`."""
    # XLA has an instruction for erf. It expands the erfc of `jax.nn.gelu` into polynomials.
    x32 = x.astype(jnp.float32)
    return (0.5 * x32 * (1 + jax.lax.erf(x32 * math.sqrt(0.5)))).astype(x.dtype)


def apply_quick_gelu(x: jax.Array) -> jax.Array:
    """Applies CLIP's sigmoid approximation of GELU elementwise."""
    return x * jax.nn.sigmoid(1.702 * x)
