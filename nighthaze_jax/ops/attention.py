"""Multi-head attention over token sequences that may be padded."""

import jax
import jax.numpy as jnp

_CUDNN_HEAD_DIMS = range(8, 129, 8)


def pad_tokens(tokens: jax.Array, multiple: int) -> jax.Array:
    """Appends zero tokens to [n, length, width], up to the next multiple of `multiple`."""
    return jnp.pad(tokens, [(0, 0), (0, -tokens.shape[1] % multiple), (0, 0)])


def compute_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *,
    key_count: int | None = None,
    causal: bool = False,
    fused: bool = False,
) -> jax.Array:
    """Computes softmax(QK^T / sqrt(head_dim)) V.

    Args:
        query: [n, length, heads, head_dim], as are `key`, `value` and the result.
        key_count: The number of leading keys to attend to. The rest are padding.
        causal: Whether a query attends only to keys up to its own index.
        fused: Whether to use cuDNN, if it has a kernel for this `head_dim`.
    """
    batch_size, length, _, head_dim = query.shape
    key_count = key_count or length
    if fused and head_dim in _CUDNN_HEAD_DIMS:
        lengths = jnp.full(batch_size, key_count, jnp.int32) if key_count < length else None
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            is_causal=causal,
            key_value_seq_lengths=lengths,
            implementation="cudnn",
        )

    # With heads before tokens, both products are plain batched matmuls.
    query, key, value = (x.swapaxes(1, 2) for x in (query, key, value))
    logits = jnp.einsum(
        "bhqd,bhkd->bhqk", query * head_dim**-0.5, key, preferred_element_type=jnp.float32
    )
    if key_count < length:
        logits = jnp.where(jnp.arange(length) < key_count, logits, -jnp.inf)
    if causal:
        logits = jnp.where(jnp.tri(length, dtype=bool), logits, -jnp.inf)
    return (jax.nn.softmax(logits).astype(value.dtype) @ value).swapaxes(1, 2)
