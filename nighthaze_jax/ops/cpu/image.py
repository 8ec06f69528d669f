"""The CPU rewrite of the Gaussian blur."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_MIN_SIDE_IN_RADII = 16  # On smaller images, two dense matmuls are faster than a sum of slices.


def has_narrow_bands(vertical: np.ndarray, horizontal: np.ndarray) -> bool:
    """Returns whether the matrices are sparse enough for `filter_separable_banded`."""
    radius = max(_get_radius(vertical), _get_radius(horizontal))
    return _MIN_SIDE_IN_RADII * radius <= min(len(vertical), len(horizontal))


def filter_separable_banded(
    images: jax.Array, vertical: np.ndarray, horizontal: np.ndarray
) -> jax.Array:
    """Sums shifted slices, to skip the zeros of the matrices.

    Each row of both matrices must be a shift of the same taps, truncated at the edge and rescaled.
    """
    channels, radius = images.shape[-1], _get_radius(vertical)
    taps = vertical[radius, : 2 * radius + 1]
    x = jax.lax.collapse(images, images.ndim - 2)  # A row vectorizes, unlike a pixel's channels.
    for axis, step in ((-2, 1), (-1, channels)):
        padding = [(0, 0)] * x.ndim
        padding[axis] = (radius * step, radius * step)
        # The barriers keep XLA from recomputing the input per tap and the result per consumer.
        padded, length = jax.lax.optimization_barrier(jnp.pad(x, padding)), x.shape[axis]
        terms = (
            tap * jax.lax.slice_in_dim(padded, i * step, i * step + length, axis=axis)
            for i, tap in enumerate(taps)
        )
        x = functools.reduce(jnp.add, terms)
    row_scales, column_scales = (np.diag(m) / taps[radius] for m in (vertical, horizontal))
    x = x * row_scales[:, None] * column_scales.repeat(channels)
    return jax.lax.optimization_barrier(x).reshape(images.shape)


def _get_radius(matrix: np.ndarray) -> int:
    return int(np.count_nonzero(matrix[0])) - 1
