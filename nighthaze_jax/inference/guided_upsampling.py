"""Transfers a model's low-resolution result to the full-resolution image.

Dehazing is locally affine, so a gain and an offset are fitted at the working size, upsampled
bilinearly and applied to the original pixels. This runs in NumPy on strips that fit the CPU cache,
so a new image size needs no compilation, and there is no full-size float copy.
"""

import concurrent.futures
import functools
import os

import numpy as np

from nighthaze_jax.image_io.arrays import (
    compute_interpolation_weights,
    get_white_level,
    quantize_to_dtype,
)

_WINDOW_SIZE = 7
# Regularizes the gain toward 1 where the local variance is lower, so that noise is not amplified.
_NOISE_VARIANCE = 0.006**2
_MAX_GAIN = 8.0
_VALUES_PER_STRIP = 2**18
_MAX_THREADS = 4
_VALUES_PER_THREAD = 2**23  # With less work per thread, contention for the GIL dominates.


def compute_local_mean(image: np.ndarray) -> np.ndarray:
    """Applies a 7x7 box filter with symmetric padding to `image` [h, w, ...]."""
    # Equal to scipy.ndimage.uniform_filter. `dehaze` must not import SciPy, which would take a
    # fifth of a short command's time.
    height, width = image.shape[:2]
    padding = [(_WINDOW_SIZE // 2,) * 2] * 2 + [(0, 0)] * (image.ndim - 2)
    padded = np.pad(image, padding, "symmetric")
    column_sums = functools.reduce(np.add, (padded[i : i + height] for i in range(_WINDOW_SIZE)))
    sums = functools.reduce(np.add, (column_sums[:, i : i + width] for i in range(_WINDOW_SIZE)))
    return sums / _WINDOW_SIZE**2


def fit_affine(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a smooth `gain`, and `offset = after - gain * before`. All are [h, w, 3]."""

    def compute_covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return compute_local_mean(np.einsum("hwc,hwc->hw", x, y) / 3) + _NOISE_VARIANCE

    # Fit the gain to high frequencies only: the model also removes low-frequency glow, which does
    # not predict the gain of full-resolution detail.
    detail_before = before - compute_local_mean(before)
    detail_after = after - compute_local_mean(after)
    variance = compute_covariance(detail_before, detail_before)
    gain = compute_covariance(detail_before, detail_after) / variance
    gain = compute_local_mean(np.clip(gain, 0, _MAX_GAIN))[..., None].repeat(3, axis=2)
    return gain, after - gain * before


def upsample_guided(image: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Applies the local affine map from `before` to `after` to the full-resolution `image`.

    Args:
        image: Unsigned or float RGB [height, width, 3].
        before: The model's input: `image` downscaled to float [h, w, 3] in [0, 1].
        after: The model's output [h, w, 3].

    Returns:
        An array with the shape and dtype of `image`.
    """
    white = get_white_level(image.dtype)
    if image.shape == after.shape:
        return quantize_to_dtype(after * white, image.dtype)

    gain, offset = fit_affine(before, after)
    rounding = 0.5 * (image.dtype.kind == "u")  # Assignment to an unsigned array truncates.
    coefficients = np.stack([gain, offset * white + rounding], axis=1)  # [h, 2, w, 3]
    height, width, _ = image.shape
    coarse_height, coarse_width, _ = before.shape
    x_indices, x_fractions = compute_interpolation_weights(width, coarse_width)
    y_indices, y_fractions = compute_interpolation_weights(height, coarse_height)
    x_fractions = x_fractions.repeat(3)
    y_weights = np.stack([1 - y_fractions, y_fractions], axis=1)  # [height, 2]
    column_repeats = np.bincount(x_indices, minlength=coarse_width)

    def upsample_row(coarse_row: int, out: np.ndarray) -> None:
        """Writes one row of gains and offsets at full width to `out` [2, 3 * width]."""
        values = coefficients[min(coarse_row, coarse_height - 1)]
        slopes = np.diff(values, axis=1, append=values[:, -1:])
        np.multiply(slopes.repeat(column_repeats, axis=1).reshape(2, -1), x_fractions, out=out)
        out += values.repeat(column_repeats, axis=1).reshape(2, -1)

    result = np.empty((height, 3 * width), image.dtype)
    strip_height = max(_VALUES_PER_STRIP // (3 * width), 1)
    row_bounds = np.searchsorted(y_indices, np.arange(coarse_height + 1))

    def process_band(coarse_rows: np.ndarray) -> None:
        """Writes the rows of `result` that interpolate from the consecutive `coarse_rows`."""
        neighbors = np.empty((2, 2, 3 * width), np.float32)  # [gain or offset, upper or lower, x]
        upsample_row(coarse_rows[0], neighbors[:, 1])
        for coarse_row in coarse_rows:
            neighbors[:, 0] = neighbors[:, 1]
            upsample_row(coarse_row + 1, neighbors[:, 1])
            start, stop = row_bounds[coarse_row : coarse_row + 2]
            for top in range(start, stop, strip_height):
                rows = slice(top, min(top + strip_height, stop))
                values, offsets = y_weights[rows] @ neighbors  # `values` starts as the gains.
                values *= image[rows].reshape(values.shape)
                values += offsets
                result[rows] = values.clip(0, white, out=values)

    thread_count = min(
        1 + image.size // _VALUES_PER_THREAD,
        coarse_height,
        os.process_cpu_count() or 1,
        _MAX_THREADS,
    )
    with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(process_band, np.array_split(np.arange(coarse_height), thread_count)))
    return result.reshape(image.shape)
