"""DINO's ViT, up to the attention keys of its last block."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.layers import make_dense, make_layer_norm
from nighthaze_jax.models.mae import IMAGENET_MEAN, IMAGENET_STD
from nighthaze_jax.models.transformer import Block
from nighthaze_jax.ops.attention import pad_tokens
from nighthaze_jax.ops.image import extract_patches

HEAD_DIM = 64


class DinoKeys(nn.Module):
    """Extracts the last block's keys, with the heads concatenated. The defaults are ViT-B/8."""

    patch: int = 8
    width: int = 768
    depth: int = 12

    dtype: DTypeLike = jnp.float32
    fused_attention: bool = False
    token_multiple: int = 1
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps [n, h, w, 3] in [0, 1] to float32 [n, 1 + patches, width]."""
        patches = extract_patches((images - IMAGENET_MEAN) / IMAGENET_STD, self.patch)
        n, rows, columns, patch_dim = patches.shape
        x = make_dense(self.width, "patch_embed", self.dtype)(patches.reshape(n, -1, patch_dim))
        normal_init = nn.initializers.normal(0.02)
        cls_token = self.param("cls_token", normal_init, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(cls_token, (n, 1, 1)), x], axis=1)
        x += self.param("positions", normal_init, (1, 1 + rows * columns, self.width))
        length, x = x.shape[1], pad_tokens(x, self.token_multiple)

        block = nn.remat(Block) if self.remat else Block
        heads = self.width // HEAD_DIM
        for i in range(self.depth - 1):
            x = block(
                heads, 4, self.dtype, self.fused_attention, key_count=length, name=f"blocks_{i}"
            )(x)
        keys = make_dense(self.width, "keys", self.dtype)(make_layer_norm("norm", self.dtype)(x))
        return keys[:, :length].astype(jnp.float32)
