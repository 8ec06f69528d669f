"""The fog network with the compact model's submodules, so that it trains on a laptop."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.compact import (
    CELL_SIZE,
    MAP_COUNT,
    Residual,
    UNet,
    compute_local_rms,
    extract_features,
    reconstruct_image,
)
from nighthaze_jax.models.fog import FogNetwork, Submodules
from nighthaze_jax.models.inference_defaults import InferenceDefaults
from nighthaze_jax.models.layers import make_zero_head
from nighthaze_jax.ops.image import gaussian_blur, pool_images, resize_images


class CompactFog(FogNetwork):
    """A `FogNetwork` whose encoders are U-Nets, and whose image decoder predicts band gains."""

    width: int = 32
    depth: int = 3

    fused_attention: bool = False
    token_multiple: int = 1

    @property
    def size_multiple(self) -> int:
        """The number that must divide the height and width of the input."""
        return 4 * CELL_SIZE

    @property
    def inference_defaults(self) -> InferenceDefaults:
        """Those of `FogNetwork`, with the compact model's preset."""
        return dataclasses.replace(super().inference_defaults, preset="balanced")

    @nn.nowrap
    def parts(self) -> Submodules:
        """Returns the compact submodules."""
        encoder = UNet(
            self.width,
            self.depth,
            self.dtype,
            self.fused_attention,
            self.token_multiple,
            self.remat,
            name="encoder",
        )
        feedback_encoder = UNet(self.width // 2, 0, self.dtype, name="feedback_encoder")
        multiplier_head = Head(self.width, self.dtype, name="multiplier_block")
        image_head = Head(MAP_COUNT, self.dtype, name="image_decoder")
        uncertainty_head = Head(1, self.dtype, name="uncertainty_decoder")

        def decode_uncertainty(features: jax.Array) -> jax.Array:
            _, rows, columns, _ = features.shape
            return resize_images(uncertainty_head(features), CELL_SIZE * rows, CELL_SIZE * columns)

        def encode_feedback(images: jax.Array, theta: jax.Array) -> jax.Array:
            inputs = [_extract_fog_features(images), 8 * pool_images(theta, CELL_SIZE) - 2]
            return feedback_encoder(jnp.concatenate(inputs, axis=-1))

        return Submodules(
            encoder=lambda images: encoder(_extract_fog_features(images)),
            multiplier=lambda features: 1 + multiplier_head(features),
            image_decoder=lambda features, images: reconstruct_image(images, image_head(features)),
            uncertainty_decoder=decode_uncertainty,
            feedback_encoder=encode_feedback,
        )


class Head(nn.Module):
    """A residual block and a dense layer whose initial output is zero."""

    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [n, h, w, channels] to float32 [n, h, w, features]."""
        return make_zero_head(self.features, "head")(Residual(self.dtype, name="block")(x))


def _extract_fog_features(images: jax.Array) -> jax.Array:
    """Adds a wider normalization, because dense fog also attenuates low frequencies."""
    cells = pool_images(images, CELL_SIZE)
    detail = cells - gaussian_blur(cells, 10.0)
    local_std = compute_local_rms(detail, 10.0)
    features = [extract_features(images), detail / local_std, jnp.log(local_std) + 3]
    return jnp.concatenate(features, axis=-1)
