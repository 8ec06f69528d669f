"""Synthetic fog: Eq. 1 and the distributions of its parameters."""

import dataclasses

import jax
import numpy as np
from helpers import make_image

from nighthaze_jax import load_config
from nighthaze_jax.fog.synthesis import FogConfig, add_fog

PAPER_CONFIG = FogConfig(**load_config("fog_gray:paper").fog)
CLEAR = make_image(24, 32) / np.float32(255)
DEPTH = np.linspace(1, 80, 24 * 32, dtype=np.float32).reshape(24, 32, 1)


def sample_fog(depth, sample_count=64, **overrides):
    config = dataclasses.replace(PAPER_CONFIG, **overrides)
    keys = jax.random.split(jax.random.key(0), sample_count)
    return jax.device_get(jax.jit(jax.vmap(lambda key: add_fog(key, CLEAR, depth, config)))(keys))


def test_homogeneous_fog_follows_koschmieder_law():
    disabled = dict.fromkeys(("patchiness", "tint", "light_variation", "noise"), (0.0, 0.0))
    image = sample_fog(DEPTH, 1, beta=(0.03, 0.03), light=(0.8, 0.8), **disabled).image[0]
    transmission = np.exp(-0.03 * DEPTH)
    expected = CLEAR * transmission + 0.8 * (1 - transmission)
    np.testing.assert_allclose(image, expected, atol=0.51 / 255)


def test_default_fog_varies_in_density_tint_and_noise():
    image, transmission, atmospheric_light, _ = sample_fog(np.full_like(DEPTH, 10))
    log_beta = np.log(-np.log(transmission) / 10)
    assert 0.15 < log_beta.std(axis=(1, 2)).mean() < 0.4
    assert abs(log_beta.mean() - np.log(PAPER_CONFIG.beta).mean()) < 0.25
    assert 0.03 < np.ptp(atmospheric_light, axis=3).mean() < 0.1
    noise = image - (CLEAR * transmission + atmospheric_light * (1 - transmission))
    assert 0.002 < noise.std() < 0.004


def test_unknown_depth_yields_smooth_random_transmission():
    transmission = sample_fog(np.zeros_like(DEPTH), patchiness=(0.0, 0.0)).transmission
    assert 0 < transmission.min() < 0.05 < 0.7 < transmission.max() < 1
    assert 3 * np.diff(transmission, axis=2).std() < transmission.std(axis=(1, 2)).mean()


def test_smoke_has_higher_frequency_density_than_fog_and_no_sky():
    def compute_roughness(transmission):
        return abs(np.diff(np.log(-np.log(transmission)), n=2, axis=2)).mean()

    depth = np.full_like(DEPTH, 3)
    smoke, fog = sample_fog(depth, smoke=1.0, outdoors=1.0), sample_fog(depth)
    assert compute_roughness(smoke.transmission) > 3 * compute_roughness(fog.transmission)
    assert (smoke.target == CLEAR).all()


def test_outdoors_adds_sky_to_target_and_increases_depth_upward():
    image, transmission, atmospheric_light, target = sample_fog(np.zeros_like(DEPTH), outdoors=1.0)
    sky_difference = abs(target - atmospheric_light)
    assert sky_difference[:, 0].mean() < 0.5 * sky_difference[:, -1].mean()
    assert transmission[:, 0].mean() < 0.5 * transmission[:, -1].mean()
    expected = target * transmission + atmospheric_light * (1 - transmission)
    np.testing.assert_allclose(image, expected, atol=0.03)
