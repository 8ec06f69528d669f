"""No-reference haze and contrast metrics, for an RGB image [h, w, 3] in [0, 1]."""

from typing import Any

import numpy as np
from scipy import ndimage

from nighthaze_jax.image_io.arrays import compute_luma

HAZY_DARK_CHANNEL = 0.08  # The dark channel of a clear night image is about half of this.


def compute_contrast(images: Any) -> Any:
    """Returns the RMS contrast. It also takes a batch, and JAX arrays under `jit`."""
    return compute_luma(images).std(axis=(-3, -2, -1))


def compute_dark_channel(image: np.ndarray) -> float:
    """Returns the mean of He et al.'s dark channel, with a 15x15 window. Haze raises it."""
    channel_minimum = np.minimum.reduce(np.unstack(image, axis=2))
    return float(ndimage.minimum_filter(channel_minimum, 15).mean(dtype=np.float64))


def compute_edge_strength(image: np.ndarray) -> float:
    """Returns the mean gradient magnitude of the luma, smoothed with a sigma of 1 pixel."""
    gradient = ndimage.gaussian_gradient_magnitude(compute_luma(image)[..., 0], 1)
    return float(gradient.mean(dtype=np.float64))


def compute_highlight_brightness(image: np.ndarray, hazy: np.ndarray) -> float | None:
    """Returns the mean brightness of `image` where `hazy` is saturated, or None if it never is."""
    highlights = image[(hazy > 0.95).all(axis=2)]
    return float(highlights.max(axis=1).mean(dtype=np.float64)) if len(highlights) else None
