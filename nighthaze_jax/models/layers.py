"""Dense, convolution and normalization layers. Their parameters are those of Flax's layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from nighthaze_jax.ops.convolution import convolve_upsampled, convolve_valid
from nighthaze_jax.ops.dense import apply_dense
from nighthaze_jax.ops.image import pad_images


class Dense(nn.Module):
    """`nn.Dense` with a bias, computed by `apply_dense`."""

    features: int
    dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [..., inputs] to [..., features]."""
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return apply_dense(x, kernel, bias, self.dtype)


def make_dense(features: int, name: str, dtype: DTypeLike) -> Dense:
    """Returns a dense layer with Xavier initialization, as in MAE."""
    return Dense(features, dtype, nn.initializers.xavier_uniform(), name=name)


def make_zero_head(features: int, name: str) -> Dense:
    """Returns a float32 dense layer whose initial output is zero."""
    return Dense(features, jnp.float32, nn.initializers.zeros, name=name)


def make_layer_norm(name: str, dtype: DTypeLike, epsilon: float = 1e-6) -> nn.LayerNorm:
    """Returns a layer norm over the last axis."""
    return nn.LayerNorm(epsilon, dtype=dtype, name=name)


def make_conv(
    features: int, size: int, stride: int = 1, padding: int = 0, **options: Any
) -> nn.Conv:
    """Returns a square convolution with `padding` zeros per edge. `options` go to `nn.Conv`."""

    def convolve_padded(x: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
        return convolve_valid(pad_images(x, padding), kernel, stride)

    return nn.Conv(features, (size, size), conv_general_dilated=convolve_padded, **options)


def make_upsampling_conv(features: int, **options: Any) -> nn.Conv:
    """Returns a layer that applies `convolve_upsampled`. `options` go to `nn.Conv`."""
    return nn.Conv(
        features,
        (3, 3),
        conv_general_dilated=lambda x, kernel, *_, **__: convolve_upsampled(x, kernel),
        **options,
    )
