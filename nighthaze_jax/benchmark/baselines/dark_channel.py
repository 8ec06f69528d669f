"""He, Sun and Tang's dark channel prior with their guided filter, in OpenCV."""

import cv2
import numpy as np

_PATCH_SIZE = 15
_FILTER_RADIUS = 60
_FILTER_EPSILON = 1e-4
_OMEGA = 0.95  # The fraction of the haze to remove.
_MIN_TRANSMISSION = 0.1


def dehaze_image(image: np.ndarray) -> np.ndarray:
    """Dehazes a uint8 RGB image [h, w, 3]. Per-pixel work runs in OpenCV, in 8 bits if possible."""
    channels = cv2.split(image)
    dark = _compute_dark_channel(list(channels))
    cumulative_counts = cv2.calcHist([dark], [0], None, [256], [0, 256]).ravel().cumsum()
    dark_threshold = int(np.searchsorted(cumulative_counts, 0.999 * dark.size))
    _, mask = cv2.threshold(dark, dark_threshold - 1, 1, cv2.THRESH_BINARY)
    atmospheric_light = np.maximum(cv2.mean(image, mask)[:3], 1)

    normalized = [
        cv2.convertScaleAbs(x, alpha=255 / a)
        for x, a in zip(channels, atmospheric_light, strict=True)
    ]
    coarse_transmission = _apply_affine(_compute_dark_channel(normalized), -_OMEGA / 255, 1)
    grayscale = _apply_affine(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 1 / 255, 0)
    transmission = _apply_guided_filter(grayscale, coarse_transmission)
    # THRESH_TRUNC only caps from above, so this is -max(transmission, _MIN_TRANSMISSION).
    _, negated_transmission = cv2.threshold(-transmission, -_MIN_TRANSMISSION, 0, cv2.THRESH_TRUNC)
    restored = [
        cv2.add(cv2.divide(_apply_affine(x, -1, a), negated_transmission), a, dtype=cv2.CV_8U)
        for x, a in zip(channels, atmospheric_light, strict=True)
    ]
    return cv2.merge(restored)


def _compute_dark_channel(channels: list[np.ndarray]) -> np.ndarray:
    channel_minimum = cv2.min(cv2.min(channels[0], channels[1]), channels[2])
    return cv2.erode(channel_minimum, np.ones((_PATCH_SIZE, _PATCH_SIZE), np.uint8))


def _apply_affine(plane: np.ndarray, gain: float, offset: float) -> np.ndarray:
    return cv2.LUT(plane, (gain * np.arange(256) + offset).astype(np.float32))


def _apply_guided_filter(guide: np.ndarray, source: np.ndarray) -> np.ndarray:
    def apply_box_filter(plane: np.ndarray) -> np.ndarray:
        return cv2.blur(plane, (2 * _FILTER_RADIUS + 1,) * 2)

    guide_mean, source_mean = apply_box_filter(guide), apply_box_filter(source)
    covariance = apply_box_filter(guide * source) - guide_mean * source_mean
    variance = apply_box_filter(guide * guide) - guide_mean * guide_mean
    gain = covariance / (variance + _FILTER_EPSILON)
    return apply_box_filter(gain) * guide + apply_box_filter(source_mean - gain * guide_mean)
