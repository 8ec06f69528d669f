"""Rearranging, resizing and filtering images."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from nighthaze_jax.ops.cpu import image as cpu

Reduction = Literal["mean", "min", "max"]
_BLUR_RADIUS_IN_SIGMAS = 4


def extract_patches(images: jax.Array, size: int) -> jax.Array:
    """Maps [n, h, w, c] to [n, h / size, w / size, size * size * c], in row-major order."""
    n, height, width, channels = images.shape
    grid = images.reshape(n, height // size, size, width // size, size, channels)
    return grid.swapaxes(2, 3).reshape(n, height // size, width // size, -1)


def merge_patches(patches: jax.Array, size: int) -> jax.Array:
    """Inverts `extract_patches`."""
    n, rows, columns, _ = patches.shape
    grid = patches.reshape(n, rows, columns, size, size, -1)
    return grid.swapaxes(2, 3).reshape(n, rows * size, columns * size, -1)


def pad_images(images: jax.Array, margin: int, mode: str = "constant") -> jax.Array:
    """Adds `margin` pixels to each edge of [n, h, w, c]. `mode` is that of `jnp.pad`."""
    return jnp.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)], mode)


def rgb_to_grayscale(images: jax.Array) -> jax.Array:
    """Maps [..., 3] to [..., 1], with the luma weights of the fog paper's code."""
    red, green, blue = jnp.split(images, 3, axis=-1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def resize_images(images: jax.Array, height: int, width: int) -> jax.Array:
    """Resizes [..., h, w, c] bilinearly, with antialiasing."""
    return jax.image.resize(images, (*images.shape[:-3], height, width, images.shape[-1]), "linear")


def pool_images(images: jax.Array, size: int, reduction: Reduction = "mean") -> jax.Array:
    """Reduces disjoint square blocks, from [n, h, w, c] to [n, h // size, w // size, c]."""
    n, height, width, channels = images.shape
    rows, columns = height // size, width // size
    blocks = images[:, : rows * size, : columns * size].reshape(
        n, rows, size, columns, size, channels
    )
    return getattr(jnp, reduction)(blocks, axis=(2, 4))


@functools.partial(jax.jit, static_argnames="sigma")
def gaussian_blur(images: jax.Array, sigma: float) -> jax.Array:
    """Blurs [..., h, w, c]. Near an edge, the weights of the remaining pixels sum to one."""
    # JAX has no Gaussian filter. dm-pix's pads with zeros, which darkens the edges, and SciPy's
    # can be neither jitted nor differentiated.
    vertical, horizontal = (_make_gaussian_matrix(side, sigma) for side in images.shape[-3:-1])
    plain = functools.partial(filter_separable_plain, vertical=vertical, horizontal=horizontal)
    if not cpu.has_narrow_bands(vertical, horizontal):
        return plain(images)
    banded = functools.partial(
        cpu.filter_separable_banded, vertical=vertical, horizontal=horizontal
    )
    return jax.lax.platform_dependent(images, cpu=banded, default=plain)


def filter_separable_plain(
    images: jax.Array, vertical: np.ndarray, horizontal: np.ndarray
) -> jax.Array:
    """Applies the matrices `vertical` [h, h] and `horizontal` [w, w] to [..., h, w, c]."""
    return jnp.einsum("yh,...hwc,xw->...yxc", vertical, images, horizontal, precision="highest")


def _make_gaussian_matrix(length: int, sigma: float) -> np.ndarray:
    distance = abs(np.arange(length)[:, None] - np.arange(length))
    weights = np.exp(-0.5 * (distance / sigma) ** 2) * (distance <= _BLUR_RADIUS_IN_SIGMAS * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
