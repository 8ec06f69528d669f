"""The CPU rewrite of the bfloat16 dense layer."""

import jax
import jax.numpy as jnp


def apply_dense_bfloat16(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Accumulates in float32, the only case in which XLA uses a CPU's bfloat16 instructions."""
    matrix = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    product = jnp.dot(matrix, kernel, precision="BF16_BF16_F32")
    return (product + bias).astype(jnp.bfloat16).reshape(*x.shape[:-1], -1)
