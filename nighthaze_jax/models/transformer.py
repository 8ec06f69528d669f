"""The pre-norm transformer block. Its parameters are named as in timm."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.layers import make_dense, make_layer_norm
from nighthaze_jax.ops.activation import apply_gelu
from nighthaze_jax.ops.attention import compute_attention


class Attention(nn.Module):
    """Multi-head self-attention. `compute_attention` describes the options."""

    heads: int
    dtype: DTypeLike = jnp.float32
    fused: bool = False
    causal: bool = False
    key_count: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array, length: int) -> jax.Array:
        """Maps [n * length, width] to the same shape, attending within each sequence."""
        width = x.shape[-1]
        qkv = make_dense(3 * width, "qkv", self.dtype)(x)
        qkv = qkv.reshape(-1, length, 3, self.heads, width // self.heads)
        query, key, value = jnp.unstack(qkv, axis=2)
        attended = compute_attention(
            query, key, value, key_count=self.key_count, causal=self.causal, fused=self.fused
        )
        return make_dense(width, "proj", self.dtype)(attended.reshape(x.shape))


class Mlp(nn.Module):
    """Two dense layers with an activation between them."""

    hidden_width: int
    dtype: DTypeLike = jnp.float32
    activation: Callable[[jax.Array], jax.Array] = apply_gelu

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., width] to the same shape."""
        hidden = self.activation(make_dense(self.hidden_width, "fc1", self.dtype)(x))
        return make_dense(x.shape[-1], "fc2", self.dtype)(hidden)


class Block(nn.Module):
    """Self-attention and an MLP, each on a normalized residual branch."""

    heads: int
    mlp_ratio: int = 4
    dtype: DTypeLike = jnp.float32
    fused_attention: bool = False
    causal: bool = False
    activation: Callable[[jax.Array], jax.Array] = apply_gelu
    norm_epsilon: float = 1e-6
    key_count: int | None = None  # Tokens from this index on are padding.

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Maps [n, length, width] to the same shape. The residual stream keeps its dtype."""
        _, length, width = tokens.shape
        attention = Attention(
            self.heads, self.dtype, self.fused_attention, self.causal, self.key_count, name="attn"
        )
        mlp = Mlp(self.mlp_ratio * width, self.dtype, self.activation, name="mlp")
        # With three axes, XLA can give the residual stream the batch-minor layout of the
        # augmentation, and then transposes it around every matmul.
        x = tokens.reshape(-1, width)
        x += attention(make_layer_norm("norm1", self.dtype, self.norm_epsilon)(x), length)
        x += mlp(make_layer_norm("norm2", self.dtype, self.norm_epsilon)(x))
        return x.reshape(tokens.shape)
