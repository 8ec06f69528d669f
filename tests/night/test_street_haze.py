import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
from helpers import make_image
from PIL import Image

from nighthaze_jax import load_config
from nighthaze_jax.metrics.full_reference import compute_psnr
from nighthaze_jax.metrics.haze import compute_dark_channel
from nighthaze_jax.night.light_maps import generate_light_maps
from nighthaze_jax.night.street_haze import (
    StreetHazeConfig,
    make_street_haze_pair,
    subtract_airlight,
)
from nighthaze_jax.ops.camera import simulate_jpeg

CONFIG = StreetHazeConfig(**load_config("prior:compact").street)
CLEAR = np.clip(make_image(64, 64) / np.float32(127) - np.float32(0.5), 0, 1)


def sample_pairs(**overrides):
    config = dataclasses.replace(CONFIG, **overrides)
    light_maps = jnp.asarray(generate_light_maps(4))
    make_pairs = jax.vmap(lambda key: make_street_haze_pair(key, CLEAR, light_maps, config))
    return jax.device_get(jax.jit(make_pairs)(jax.random.split(jax.random.key(0), 64)))


def test_street_haze_targets_remove_haze_and_preserve_light_sources():
    hazy, targets = sample_pairs(clear_share=0.25)
    is_haze_free = abs(hazy - targets).max(axis=(1, 2, 3)) < 1e-6
    assert 8 < is_haze_free.sum() < 25
    hazy, targets = hazy[~is_haze_free], targets[~is_haze_free]
    assert 0 <= targets.min() <= targets.max() <= 1.001
    assert sum(map(compute_dark_channel, targets)) < 0.5 * sum(map(compute_dark_channel, hazy))
    assert targets[(hazy > 0.98).all(axis=3)].max(axis=1).mean() > 0.9


def test_subtract_airlight_darkens_gray_and_preserves_colors_shadows_and_light_sources():
    scene = np.full((64, 64, 3), 0.3, np.float32)
    scene[:, 32:] = 0, 0.1, 0.5
    scene[8, 8], scene[50:, :8] = 1, np.linspace(0.01, 0.05, 8)[:, None]
    result = np.asarray(subtract_airlight(scene, 0.8))
    assert result[20, 4].max() < 0.6 * 0.3
    np.testing.assert_allclose(result[:, 58:], scene[:, 58:], atol=1e-3)
    np.testing.assert_allclose(result[8, 8], 1, atol=1e-5)
    assert (np.diff(result[60, :8, 0], prepend=0) > 0).all()


def test_simulate_jpeg_psnr_is_within_2_db_of_libjpeg():
    image = make_image(96, 96)
    Image.fromarray(image).save(file := io.BytesIO(), "jpeg", quality=75, subsampling=0)
    expected_psnr = compute_psnr(np.asarray(Image.open(file)) / 255, image / 255)
    lossless, lossy = (simulate_jpeg(image / np.float32(255), step) for step in (0.0, 8.0))
    np.testing.assert_allclose(lossless, image / 255, atol=1e-3)
    assert abs(compute_psnr(lossy, image / 255) - expected_psnr) < 2
