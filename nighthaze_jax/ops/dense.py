"""The affine map of a dense layer."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.ops.cpu import dense as cpu


@functools.partial(jax.jit, static_argnames="dtype")
def apply_dense(x: jax.Array, kernel: jax.Array, bias: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `x @ kernel + bias` in `dtype`, from [..., inputs] to [..., outputs]."""
    plain = functools.partial(apply_dense_plain, dtype=dtype)
    if dtype != jnp.bfloat16:
        return plain(x, kernel, bias)
    return jax.lax.platform_dependent(x, kernel, bias, cpu=cpu.apply_dense_bfloat16, default=plain)


def apply_dense_plain(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """The definition of `apply_dense`."""
    return x.astype(dtype) @ kernel.astype(dtype) + bias.astype(dtype)
