"""The augmentations of single images and pairs. test_step.py covers them inside a step."""

import jax
import numpy as np
from helpers import make_image

from nighthaze_jax.fog.augmentation import (
    augment_pair,
    desaturate_image,
    reduce_contrast,
    swap_scene,
)

CLEAR = make_image(24, 32) / np.float32(255)


def test_reduce_contrast_raises_black_level_and_is_monotonic():
    ramp = np.linspace(0, 1, 48, dtype=np.float32).reshape(1, 48, 1).repeat(3, axis=2)
    tone_curve = np.asarray(reduce_contrast(jax.random.key(0), ramp, 1.0))[0, :, 0]
    assert 0.02 < tone_curve[0] < tone_curve[-1] < 1
    assert (np.diff(tone_curve) > 0).all()


def test_desaturate_image_lowers_saturation_and_brightness():
    def compute_saturation(image):
        return np.ptp(image, axis=-1).mean() / image.mean()

    desaturated = np.asarray(desaturate_image(jax.random.key(0), CLEAR, 1.0))
    assert compute_saturation(desaturated) < 0.9 * compute_saturation(CLEAR)
    assert 0.6 * CLEAR.mean() < desaturated.mean() < 0.9 * CLEAR.mean()


def test_augment_pair_preserves_alignment_and_reduces_fog():
    clear = CLEAR[:, :24] / 4
    pair, keys = np.dstack([clear + 0.2, clear]), jax.random.split(jax.random.key(0), 32)
    augmented = jax.jit(jax.vmap(lambda key: augment_pair(key, pair, 0.7)))(keys)
    foggy, targets = np.split(np.asarray(augmented), 2, axis=-1)
    assert np.ptp(foggy - targets, axis=(1, 2)).max() < 1e-6
    gains = targets.mean(axis=(1, 2)) / clear.mean(axis=(0, 1))
    fog_fraction = (foggy - targets)[:, 0, 0] / gains / 0.2
    assert 0.3 <= fog_fraction.min() < 0.6 < 0.9 < fog_fraction.max() < 1.001
    orientation_count = len({target[..., 0].argmax() for target in targets})
    assert orientation_count == 4


def test_swap_scene_applies_fog_of_pair_to_new_scene():
    scene = CLEAR[::-1, ::-1]
    swapped = swap_scene(np.dstack([0.3 * CLEAR + 0.5, CLEAR]), scene)
    np.testing.assert_allclose(swapped, np.dstack([0.3 * scene + 0.5, scene]), atol=2e-3)
