"""Conversion and resizing of NumPy images [h, w, c]: grayscale or RGB, with or without alpha."""

import numpy as np
import pyvips
from numpy.typing import DTypeLike
from PIL import Image

from nighthaze_jax.errors import UserError

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_500
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # The weights of ITU-R BT.601.

_VIPS_FORMATS = {"uint8": "uchar", "uint16": "ushort", "float32": "float"}

pyvips.cache_set_max(0)  # No operation is repeated, so libvips's cache would only retain memory.


def check_image_size(height: int, width: int) -> None:
    """Raises a `UserError` if the size exceeds `MAX_PIXELS` or `MAX_SIDE`."""
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        raise UserError(
            f"{width}x{height} exceeds the limit of {MAX_PIXELS // 10**6} megapixels and "
            f"{MAX_SIDE:,} pixels per side; downscale or split the image."
        )


def drop_alpha(pixels: np.ndarray) -> np.ndarray:
    """Returns the color channels [h, w, 1 or 3] of `pixels` [h, w, 1 to 4]."""
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def convert_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Converts [h, w, 1 to 4] to [h, w, 3], by dropping alpha and repeating a gray channel."""
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def compute_luma(rgb: np.ndarray) -> np.ndarray:
    """Converts float RGB [..., 3] to luma [..., 1]."""
    return (rgb @ LUMA)[..., None]


def get_white_level(dtype: np.dtype) -> int:
    """Returns the maximum pixel value: that of an unsigned `dtype`, or 1 for a float."""
    return int(np.iinfo(dtype).max) if dtype.kind == "u" else 1


def normalize_to_float(pixels: np.ndarray) -> np.ndarray:
    """Converts unsigned or float pixels to float32 in [0, 1]."""
    return np.divide(pixels, get_white_level(pixels.dtype), dtype=np.float32)


def quantize_to_dtype(levels: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Clips and rounds floats in [0, get_white_level(dtype)] to `dtype`. Overwrites `levels`."""
    dtype = np.dtype(dtype)
    np.clip(levels, 0, get_white_level(dtype), out=levels)
    return (np.rint(levels, out=levels) if dtype.kind == "u" else levels).astype(dtype, copy=False)


def quantize_to_uint8(normalized: np.ndarray) -> np.ndarray:
    """Converts floats in [0, 1] to uint8, with clipping and rounding."""
    return quantize_to_dtype(normalized * np.float32(255), np.uint8)


def convert_to_vips(pixels: np.ndarray) -> pyvips.Image:
    """Wraps uint8, uint16 or float32 `pixels` [h, w, c], with no copy if they are contiguous."""
    height, width, channel_count = pixels.shape
    vips_format = _VIPS_FORMATS[pixels.dtype.name]
    memory = np.ascontiguousarray(pixels).data
    image = pyvips.Image.new_from_memory(memory, width, height, channel_count, vips_format)
    grayscale, rgb = ("grey16", "rgb16") if vips_format == "ushort" else ("b-w", "srgb")
    return image.copy(interpretation=rgb if channel_count >= 3 else grayscale)


def convert_from_vips(image: pyvips.Image) -> np.ndarray:
    """Evaluates `image` into an array [h, w, c]."""
    return image.numpy().reshape(image.height, image.width, image.bands)


def get_downscaled_size(pixels: np.ndarray, short_side: int | None) -> tuple[int, int]:
    """Returns (height, width) with a short side of at most `short_side`; None or 0 is no limit."""
    height, width = pixels.shape[:2]
    scale = min(short_side / min(height, width), 1) if short_side else 1
    return round(height * scale), round(width * scale)


def resize_array(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes to [height, width, c] with an antialiased linear filter, which cannot overshoot."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if height <= pixels.shape[0] and width <= pixels.shape[1]:
        return _downscale_with_vips(convert_to_vips(pixels), height, width)
    # Upscale with Pillow, because libvips shifts an upscaled image by half a pixel.
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.unstack(pixels, axis=2))
    resized = (plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes)
    return quantize_to_dtype(np.dstack([np.asarray(plane) for plane in resized]), pixels.dtype)


def downscale_to_float(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Returns float32 [height, width, c] in [0, 1], without rounding or a full-size float copy."""
    if pixels.shape[:2] == (height, width):
        return normalize_to_float(pixels)
    image = convert_to_vips(
        pixels if pixels.dtype.kind == "u" else pixels.astype(np.float32, copy=False)
    )
    return _downscale_with_vips(image.cast("float"), height, width) / get_white_level(pixels.dtype)


def compute_interpolation_weights(
    output_length: int, input_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coefficients of linear upsampling along one axis, with half-pixel centers.

    Returns:
        `index` and `fraction`, both [output_length]. An output pixel is
        `(1 - fraction) * input[index] + fraction * input[index + 1]`, with clamped indices.
    """
    centers = np.maximum((np.arange(output_length) + 0.5) * input_length / output_length - 0.5, 0)
    fraction, index = np.modf(centers)
    return index.astype(np.intp), fraction.astype(np.float32)


def _downscale_with_vips(image: pyvips.Image, height: int, width: int) -> np.ndarray:
    resized = image.resize(width / image.width, vscale=height / image.height, kernel="linear")
    return convert_from_vips(resized)
