"""Winograd convolution, which is about twice as fast as XLA's convolution on a CPU.

Images are float32 [n, h, w, inputs], and kernels are float32 [size, size, inputs, outputs].
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

_MIN_CHANNELS = 48  # With fewer, rearranging the pixels costs more than the matmul saves.
_MIN_PIXELS = 1024  # With fewer, transforming the kernel costs more than it saves.
_TILE_SIZE = 4


def is_winograd_faster(input_shape: tuple[int, ...], kernel_size: int, stride: int) -> bool:
    """Returns whether `convolve_winograd` applies to this convolution, and saves time."""
    is_large = input_shape[3] >= _MIN_CHANNELS and math.prod(input_shape[:3]) >= _MIN_PIXELS
    return kernel_size == 3 and stride == 1 and is_large


def convolve_winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Lavin and Gray's F(4x4, 3x3), which needs a quarter of the multiplications. Stride is 1."""
    n, height, width, inputs = x.shape
    input_transform, kernel_transform, output_transform = _compute_winograd_transforms()
    padding = [(0, (2 - side) % _TILE_SIZE) for side in (height, width)]
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    indices = _get_patch_indices(padded, _TILE_SIZE + 2, _TILE_SIZE)
    tiles = _gather_pixels(padded, jnp.moveaxis(indices, 2, 0)).swapaxes(0, 1)
    point_count, _, rows, columns, _ = tiles.shape  # [36, n, rows, columns, inputs]

    tiles = (input_transform @ tiles.reshape(point_count, -1)).reshape(point_count, -1, inputs)
    weights = (kernel_transform @ kernel.reshape(9, -1)).reshape(point_count, inputs, -1)
    output = output_transform @ (tiles @ weights).reshape(point_count, -1)
    output = output.reshape(_TILE_SIZE, _TILE_SIZE, n, rows, columns, -1)
    output = output.transpose(2, 3, 0, 4, 1, 5)
    output = output.reshape(n, _TILE_SIZE * rows, _TILE_SIZE * columns, -1)
    return output[:, : height - 2, : width - 2]


@functools.cache
def _compute_winograd_transforms() -> list[np.ndarray]:
    """Returns the 2-D input, kernel and output transforms, by the Toom-Cook construction."""
    points = [0, 1, -1, 0.5, -2]  # These have less rounding error than the usual 0, ±1 and ±2.

    def make_vandermonde(term_count: int) -> np.ndarray:
        """Evaluates a polynomial at `points` and at infinity."""
        return np.vstack([np.vander(points, term_count, increasing=True), np.eye(term_count)[-1]])

    transforms_1d = (
        np.linalg.inv(make_vandermonde(_TILE_SIZE + 2)).T,
        make_vandermonde(3),
        make_vandermonde(_TILE_SIZE).T,
    )
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in transforms_1d]


def _get_patch_indices(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Returns the flat pixel indices of each patch, [rows, columns, size * size]."""
    _, height, width, _ = x.shape
    tops, lefts = (stride * jnp.arange((side - size) // stride + 1) for side in (height, width))
    offsets = np.add.outer(width * np.arange(size), np.arange(size)).ravel()
    return (width * tops[:, None] + lefts)[..., None] + offsets


def _gather_pixels(x: jax.Array, indices: jax.Array) -> jax.Array:
    # Without the barrier, XLA fuses the producer of `x` into the gather and reruns it per patch.
    pixels = jax.lax.optimization_barrier(x.reshape(len(x), -1, x.shape[3]))
    return pixels.at[:, indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
