"""The two towers of CLIP RN50, for inference. Batch norm is folded into the convolutions."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from nighthaze_jax.models.layers import Dense, make_conv
from nighthaze_jax.models.transformer import Block
from nighthaze_jax.ops.activation import apply_quick_gelu
from nighthaze_jax.ops.image import pool_images

BLOCK_COUNTS = (3, 4, 6, 3)  # The number of bottleneck blocks at each resolution.
OUTPUT_STRIDE = 32
EMBEDDING_WIDTH = 1024


class Bottleneck(nn.Module):
    """CLIP's residual block, which downsamples by average pooling."""

    width: int
    downsample: bool

    @nn.compact
    def __call__(self, x: jax.Array, size: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to 4 * `width` channels. `size` is the unpadded (h, w)."""
        y = nn.relu(Dense(self.width, name="conv1")(x))
        y = nn.relu(_apply_masked_conv(y, self.width, "conv2", size))
        if self.downsample:
            x, y = pool_images(x, 2), pool_images(y, 2)
        if x.shape[-1] != 4 * self.width:
            x = Dense(4 * self.width, name="downsample")(x)
        return nn.relu(x + Dense(4 * self.width, name="conv3")(y))


class ImageTower(nn.Module):
    """ResNet-50 with an attention pool. The pool has no position embedding, so any size works."""

    heads: int = 32

    @nn.compact
    def __call__(self, images: jax.Array, size: jax.Array) -> jax.Array:
        """Embeds images.

        Args:
            images: [n, h, w, 3], normalized with CLIP's mean and standard deviation.
            size: The (height, width) of the top-left region to embed. The rest is padding.

        Returns:
            [n, EMBEDDING_WIDTH].
        """
        x = nn.relu(_apply_masked_conv(images, 32, "conv1", size, stride=2))
        size = (size + 1) // 2
        x = nn.relu(_apply_masked_conv(x, 32, "conv2", size))
        x = nn.relu(_apply_masked_conv(x, 64, "conv3", size))
        x, size = pool_images(x, 2), size // 2
        for level, block_count in enumerate(BLOCK_COUNTS):
            for i in range(block_count):
                downsample = level > 0 and i == 0
                x = Bottleneck(64 * 2**level, downsample, name=f"layer{level + 1}_{i}")(x, size)
                size = size // 2 if downsample else size

        n, _, _, width = x.shape
        is_valid = _make_valid_mask(x, size).ravel()
        tokens = x.reshape(n, -1, width)
        mean = tokens.mean(axis=1, keepdims=True, where=is_valid[:, None])
        tokens = jnp.concatenate([mean, tokens], axis=1)
        # There is one query, so projecting it by the transposed key kernel, and applying the value
        # kernel after pooling, is cheaper than computing a key and a value for every token.
        head_dim = width // self.heads
        head_mask = jnp.eye(self.heads).repeat(head_dim, axis=1)  # [heads, width]
        queries = head_mask * Dense(width, name="q_proj")(mean) * head_dim**-0.5
        logits = _TransposedKeyProjection(name="k_proj")(queries) @ tokens.mT  # [n, heads, tokens]
        weights = nn.softmax(logits, where=jnp.append(True, is_valid))
        pooled = (head_mask * Dense(width, name="v_proj")(weights @ tokens)).sum(axis=1)
        return Dense(EMBEDDING_WIDTH, name="c_proj")(pooled)


class TextTower(nn.Module):
    """A causal transformer over prompts."""

    @nn.compact
    def __call__(self, x: jax.Array, end_indices: jax.Array) -> jax.Array:
        """Embeds prompts.

        Args:
            x: Token plus position embeddings, [n, length, 512].
            end_indices: The index of each prompt's end token, [n].

        Returns:
            [n, EMBEDDING_WIDTH].
        """
        for i in range(12):
            x = Block(
                8, causal=True, activation=apply_quick_gelu, norm_epsilon=1e-5, name=f"blocks_{i}"
            )(x)
        x = nn.LayerNorm(1e-5, name="ln_final")(x[jnp.arange(len(x)), end_indices])
        return nn.Dense(EMBEDDING_WIDTH, use_bias=False, name="text_projection")(x)


class _TransposedKeyProjection(nn.Module):
    @nn.compact
    def __call__(self, queries: jax.Array) -> jax.Array:
        width = queries.shape[-1]
        self.param("bias", nn.initializers.zeros, (width,))  # It cancels in the softmax.
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, width))
        return jnp.einsum("nhk,wk->nhw", queries, kernel)


def _apply_masked_conv(
    x: jax.Array, features: int, name: str, size: jax.Array, stride: int = 1
) -> jax.Array:
    """Applies a 3x3 convolution that reads zeros beyond `size`, as at an unpadded image's edge."""
    masked = x * _make_valid_mask(x, size)[..., None]
    return make_conv(features, 3, stride, padding=1, name=name)(masked)


def _make_valid_mask(x: jax.Array, size: jax.Array) -> jax.Array:
    return jnp.outer(jnp.arange(x.shape[1]) < size[0], jnp.arange(x.shape[2]) < size[1])
