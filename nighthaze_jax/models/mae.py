"""The MAE encoder-decoder without masking: NightHaze's backbone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nighthaze_jax.models.layers import make_dense, make_layer_norm
from nighthaze_jax.models.transformer import Block
from nighthaze_jax.ops.attention import pad_tokens
from nighthaze_jax.ops.image import extract_patches, merge_patches

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def compute_sincos_positions(rows: int, columns: int, width: int) -> np.ndarray:
    """Returns MAE's fixed position table [1 + rows * columns, width], whose first row is zero."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    y, x = (np.outer(index, frequencies) for index in np.indices((rows, columns)))
    table = np.concatenate([np.sin(x), np.cos(x), np.sin(y), np.cos(y)], axis=1)
    return np.pad(table, ((1, 0), (0, 0))).astype(np.float32)


class Mae(nn.Module):
    """A ViT encoder and decoder, with ImageNet normalization inside. The defaults are ViT-L/16."""

    patch: int = 16
    width: int = 1024
    depth: int = 24
    heads: int = 16
    decoder_width: int = 512
    decoder_depth: int = 8
    decoder_heads: int = 16

    dtype: DTypeLike = jnp.float32
    fused_attention: bool = False
    token_multiple: int = 1
    remat: bool = False

    @property
    def size_multiple(self) -> int:
        """The number that must divide the height and width of the input."""
        return self.patch

    @property
    def mostly_dense(self) -> bool:
        """Whether large matmuls dominate the run time, which selects compiler options."""
        return self.width >= 512

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Restores [n, h, w, 3] in [0, 1]."""
        patches = extract_patches((images - IMAGENET_MEAN) / IMAGENET_STD, self.patch)
        n, rows, columns, patch_dim = patches.shape

        # The blend weight of Eq. 1 can be 0.001, so bfloat16 would round the scene away.
        embed = make_dense(self.width, "patch_embed", jnp.float32)
        with jax.default_matmul_precision("highest"):
            x = embed(patches.reshape(n, rows * columns, patch_dim))
        cls_token = self.param("cls_token", nn.initializers.normal(0.02), (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(cls_token, (n, 1, 1)), x], axis=1)  # [n, 1 + patches, width]
        length, x = x.shape[1], pad_tokens(x, self.token_multiple)

        def apply_blocks(x: jax.Array, name: str, depth: int, heads: int) -> jax.Array:
            positions = compute_sincos_positions(rows, columns, x.shape[-1])
            x += pad_tokens(jnp.asarray(positions[None]), self.token_multiple)
            block = nn.remat(Block) if self.remat else Block
            for i in range(depth):
                x = block(
                    heads, 4, self.dtype, self.fused_attention, key_count=length, name=f"{name}_{i}"
                )(x)
            return x

        x = make_layer_norm("norm", self.dtype)(apply_blocks(x, "blocks", self.depth, self.heads))
        x = make_dense(self.decoder_width, "decoder_embed", self.dtype)(x)
        x = apply_blocks(x, "decoder_blocks", self.decoder_depth, self.decoder_heads)
        x = make_layer_norm("decoder_norm", jnp.float32)(x)
        x = make_dense(patch_dim, "decoder_pred", jnp.float32)(x[:, 1:length])
        return merge_patches(x.reshape(patches.shape), self.patch) * IMAGENET_STD + IMAGENET_MEAN
