"""Validation of the arrays that callers pass to a `Dehazer`."""

import jax
import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import check_image_size

_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float16", "float32", "float64")))
_RANGE_TOLERANCE = 1e-3


def validate_image_array(image: object) -> np.ndarray:
    """Returns `image`, which is [h, w] or [h, w, 1 to 4], as a NumPy array [h, w, c].

    Raises:
        TypeError: `image` is not an array of uint8, uint16 or floats.
        UserError: Its shape, size or value range is invalid.
    """
    if not isinstance(image, np.ndarray | jax.Array):
        raise TypeError(
            f"image must be a NumPy or JAX array, or a list of them, got {type(image).__name__}; "
            "for a PIL image use np.asarray(image.convert('RGB')), and for files "
            "`nighthaze dehaze`."
        )
    pixels = np.asarray(image)
    if pixels.dtype not in _DTYPES:
        raise TypeError(f"image.dtype is {pixels.dtype}; use uint8, uint16, or float in [0, 1].")
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        is_channels_first = pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4)
        hint = ", with np.moveaxis(image, -3, -1)" if is_channels_first else ""
        raise UserError(
            f"image.shape is {pixels.shape}; use [height, width] or "
            f"[height, width, 1 to 4 channels]{hint}."
        )
    check_image_size(*pixels.shape[:2])
    if pixels.dtype.kind == "f":
        low, high = pixels.min(), pixels.max()
        if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
            raise UserError(f"float image values must be in [0, 1], got [{low}, {high}].")
    return np.atleast_3d(pixels)
