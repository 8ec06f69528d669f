"""Convolutions of images [n, h, w, inputs] with kernels [size, size, inputs, outputs]."""

import functools

import jax
import jax.numpy as jnp

from nighthaze_jax.ops.cpu import convolution as cpu
from nighthaze_jax.ops.image import merge_patches, pad_images


@functools.partial(jax.jit, static_argnames="stride")
def convolve_valid(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Cross-correlates without padding. An output side is `(side - size) // stride + 1`."""
    plain = functools.partial(convolve_valid_plain, stride=stride)
    if not cpu.is_winograd_faster(x.shape, len(kernel), stride):
        return plain(x, kernel)

    def convolve_in_float32(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return cpu.convolve_winograd(x.astype(jnp.float32), kernel.astype(jnp.float32)).astype(
            x.dtype
        )

    return jax.lax.platform_dependent(x, kernel, cpu=convolve_in_float32, default=plain)


def convolve_valid_plain(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """The definition of `convolve_valid`."""
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_upsampled(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Upsamples 2x by nearest neighbor, pads by reflection, and applies a 3x3 `kernel`.

    It is computed as a sub-pixel convolution, with one kernel per output phase, so no platform
    materializes the upsampled input.

    Returns:
        [n, 2 * h, 2 * w, outputs].
    """
    kernels = [
        _fold_upsampling(_fold_upsampling(kernel, 0, row_phase), 1, column_phase)
        for row_phase in range(2)
        for column_phase in range(2)
    ]
    # Reflection by one pixel after upsampling equals edge padding before it.
    phases = convolve_valid(pad_images(x, 1, "edge"), jnp.concatenate(kernels, axis=3))
    return merge_patches(phases, 2)


def _fold_upsampling(kernel: jax.Array, axis: int, phase: int) -> jax.Array:
    """Folds 2x nearest-neighbor upsampling into the 3 taps along `axis`, for `phase` 0 or 1."""
    before, center, after = jnp.unstack(kernel, axis=axis)
    zero = jnp.zeros_like(center)
    taps = [zero, before + center, after] if phase else [before, center + after, zero]
    return jnp.stack(taps, axis=axis)
