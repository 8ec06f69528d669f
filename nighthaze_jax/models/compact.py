"""A model that trains on a laptop: a U-Net predicts a color offset and per-band gains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.inference_defaults import InferenceDefaults
from nighthaze_jax.models.layers import make_conv, make_dense, make_layer_norm, make_zero_head
from nighthaze_jax.models.transformer import Block
from nighthaze_jax.ops.attention import pad_tokens
from nighthaze_jax.ops.image import extract_patches, gaussian_blur, pool_images, resize_images

CELL_SIZE = 4  # The U-Net has one position for each cell of 4x4 pixels.
MAP_COUNT = 6  # Per cell: an RGB offset, and the log gains of three frequency bands.
MAX_LOG_GAIN = 4.5


class Residual(nn.Module):
    """A residual branch of a 3x3 convolution and a dense layer."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to the same shape."""
        width = x.shape[-1]
        hidden = nn.relu(make_conv(width, 3, padding=1, dtype=self.dtype, name="gather")(x))
        return x + make_dense(width, "mix", self.dtype)(hidden)


class UNet(nn.Module):
    """A two-level U-Net with `depth` transformer blocks at the bottleneck."""

    width: int = 32
    depth: int = 3

    dtype: DTypeLike = jnp.float32
    fused_attention: bool = False
    token_multiple: int = 1
    remat: bool = False

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to [n, h, w, width]. h and w are multiples of 4."""
        x = make_dense(self.width, "embed", self.dtype)(features)
        skips = []
        for level in range(2):
            x = Residual(self.dtype, name=f"encoder_{level}")(x)
            skips.append(x)
            x = make_dense(2 * x.shape[-1], f"down_{level}", self.dtype)(extract_patches(x, 2))

        x = Residual(self.dtype, name="middle")(x)
        length = x.shape[1] * x.shape[2]
        tokens = pad_tokens(x.reshape(len(x), length, -1), self.token_multiple)
        block = nn.remat(Block) if self.remat else Block
        for i in range(self.depth):
            tokens = block(
                2, 2, self.dtype, self.fused_attention, key_count=length, name=f"blocks_{i}"
            )(tokens)
        x = make_layer_norm("norm", self.dtype)(tokens[:, :length]).reshape(x.shape)

        for level, skip in reversed(list(enumerate(skips))):
            x = make_dense(skip.shape[-1], f"up_{level}", self.dtype)(x)
            # Learned upsampling leaves checkerboard artifacts in smooth regions.
            x = resize_images(x, *skip.shape[1:3]) + skip
            x = Residual(self.dtype, name=f"decoder_{level}")(x)
        return x


class Compact(UNet):
    """The compact restoration model. At initialization it is the identity."""

    @property
    def size_multiple(self) -> int:
        """The number that must divide the height and width of the input."""
        return 4 * CELL_SIZE

    @property
    def inference_defaults(self) -> InferenceDefaults:
        """Input pixels pass through to the output, so the patch grid shows less than a ViT's."""
        return InferenceDefaults(preset="balanced", single_row_suffices=True)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Restores [n, h, w, 3] in [0, 1]."""
        features = super().__call__(extract_features(images))
        return reconstruct_image(images, make_zero_head(MAP_COUNT, "head")(features))


def extract_features(images: jax.Array) -> jax.Array:
    """Maps [n, h, w, 3] to per-cell statistics, locally normalized to expose low contrast."""
    cells = pool_images(images, CELL_SIZE)
    detail = cells - gaussian_blur(cells, 3.0)
    local_std = compute_local_rms(detail, 3.0)
    fine_detail = cells - gaussian_blur(cells, 1.0)
    relative = fine_detail / (cells + 0.05)  # A change of transmission alone is achromatic here.
    cell_std = jnp.sqrt(jnp.maximum(pool_images(images**2, CELL_SIZE) - cells**2, 0) + 1e-5)
    return jnp.concatenate(
        [
            4 * cells - 1.5,
            4 * pool_images(images, CELL_SIZE, "min") - 1.5,
            4 * pool_images(images, CELL_SIZE, "max") - 1.5,
            detail / local_std,
            jnp.arcsinh(200 * fine_detail),
            jnp.arcsinh(200 * (relative - relative.mean(axis=-1, keepdims=True))),
            jnp.log(local_std) + 3.5,
            jnp.log(cell_std) + 4.5,
        ],
        axis=-1,
    )


def compute_local_rms(x: jax.Array, sigma: float) -> jax.Array:
    """Returns the root mean square of [n, h, w, c] over channels and a Gaussian window."""
    return jnp.sqrt(gaussian_blur(jnp.mean(x**2, axis=-1, keepdims=True), sigma) + 1e-5)


def reconstruct_image(images: jax.Array, maps: jax.Array) -> jax.Array:
    """Splits images into a local mean and three frequency bands, and recombines them.

    Args:
        images: [n, h, w, 3], as is the result.
        maps: Offsets of the mean and log gains, [n, h / CELL_SIZE, w / CELL_SIZE, MAP_COUNT].
    """
    _, height, width, _ = images.shape
    cells = pool_images(images, CELL_SIZE)
    local_mean = gaussian_blur(cells, 3.0)
    offset = 0.25 * maps[..., :3]
    gains = jnp.exp(MAX_LOG_GAIN * jnp.tanh(maps[..., 3:] / MAX_LOG_GAIN))
    coarse_gain, medium_gain, fine_gain = jnp.split(gains, 3, axis=-1)
    restored_cells = local_mean + offset + coarse_gain * (cells - local_mean)

    # The finest band holds most of the noise, so a separate gain lets the model denoise.
    smooth = gaussian_blur(images, 1.0)
    return (
        resize_images(restored_cells, height, width)
        + resize_images(medium_gain, height, width) * (smooth - resize_images(cells, height, width))
        + resize_images(fine_gain, height, width) * (images - smooth)
    )
