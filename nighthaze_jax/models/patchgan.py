"""The three-layer PatchGAN discriminator of the fog stages."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.models.inference_defaults import InferenceDefaults
from nighthaze_jax.models.layers import make_conv
from nighthaze_jax.ops.image import rgb_to_grayscale


class PatchGan(nn.Module):
    """Classifies each 70x70 patch of the grayscale image as clear and real, or as generated."""

    width: int = 64

    dtype: DTypeLike = jnp.float32

    @property
    def inference_defaults(self) -> InferenceDefaults:
        """The output is logits, not an image."""
        return InferenceDefaults(can_dehaze=False)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps [n, h, w, 3] in [0, 1] to logits [n, h / 8 - 2, w / 8 - 2, 1]."""
        x = 2 * rgb_to_grayscale(images) - 1
        for i, stride in enumerate((2, 2, 2, 1)):
            x = make_conv(
                self.width << i, 4, stride, 1, use_bias=not i, dtype=self.dtype, name=f"conv_{i}"
            )(x)
            if i:
                x = nn.InstanceNorm(1e-5, self.dtype, use_bias=False, use_scale=False)(x)
            x = nn.leaky_relu(x, 0.2)
        return make_conv(1, 4, padding=1, dtype=jnp.float32, name="head")(x)
