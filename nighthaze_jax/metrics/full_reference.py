"""Full-reference metrics, for images in [0, 1]."""

from typing import Any

import numpy as np
from scipy import ndimage

from nighthaze_jax.errors import UserError

MAX_PSNR = 100.0  # Equal images would score infinity, which breaks means and JSON.
_SSIM_SIGMA, _SSIM_RADIUS = 1.5, 5


def compute_psnr(image: Any, reference: Any) -> Any:
    """Returns the PSNR in dB, for NumPy or JAX arrays [..., height, width, channels]."""
    error = ((image - reference) ** 2).mean(axis=(-3, -2, -1))
    xp = error.__array_namespace__()
    return -10 * xp.log10(xp.maximum(error, 10 ** (-MAX_PSNR / 10)))


def compute_psnr_with_baselines(restored: Any, degraded: Any, reference: Any) -> dict[str, Any]:
    """Returns the PSNR of `restored` and of two baselines: the input and the mean color."""
    return {
        "psnr": compute_psnr(restored, reference),
        "psnr_input": compute_psnr(degraded, reference),
        "psnr_flat": compute_psnr(reference.mean(axis=(-3, -2), keepdims=True), reference),
    }


def compute_ssim(image: np.ndarray, reference: np.ndarray) -> float:
    """Returns Wang et al.'s SSIM of two images [h, w, channels], averaged over the channels."""
    # No runtime dependency has an SSIM. scikit-image's equals this one, as a test checks, but
    # would add that package, imageio, networkx and tifffile to every installation.
    if min(image.shape[:2]) <= 2 * _SSIM_RADIUS:
        height, width = image.shape[:2]
        raise UserError(
            f"SSIM needs at least 11x11 pixels, got {width}x{height}; leave it out of --metrics."
        )

    def compute_local_mean(plane: np.ndarray) -> np.ndarray:
        inner = slice(_SSIM_RADIUS, -_SSIM_RADIUS)
        return ndimage.gaussian_filter(plane, _SSIM_SIGMA, radius=_SSIM_RADIUS)[inner, inner]

    def compute_channel_ssim(channel: int) -> float:
        x, y = image[..., channel].astype(np.float64), reference[..., channel].astype(np.float64)
        mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        covariance, variances = (
            compute_local_mean(x * y) - product,
            compute_local_mean(x * x + y * y) - squares,
        )
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        return np.mean(luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2))

    return float(np.mean([compute_channel_ssim(channel) for channel in range(image.shape[2])]))
