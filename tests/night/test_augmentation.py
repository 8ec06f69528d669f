import dataclasses
import functools

import jax
import numpy as np
import pytest
from helpers import make_image
from scipy import stats
from skimage import transform

from nighthaze_jax import load_config
from nighthaze_jax.night.augmentation import (
    AugmentationConfig,
    apply_degradation,
    compute_light_source_halos,
    degrade_image,
    sample_params,
)
from nighthaze_jax.night.light_maps import generate_light_maps

LIGHT_MAPS = generate_light_maps(4)


@functools.cache
def sample_param_batch(count, size, **overrides):
    config = AugmentationConfig(**overrides)
    sample_batch = jax.vmap(lambda key, maps: sample_params(key, size, maps, config), (0, None))
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(sample_batch)(keys, LIGHT_MAPS))


def assert_uniform(values, low, high):
    assert low <= values.min() <= values.max() <= high
    assert stats.kstest(values.ravel(), stats.uniform(low, high - low).cdf).pvalue > 1e-3


def test_config_defaults_equal_paper_variant():
    assert dataclasses.asdict(AugmentationConfig()) == load_config("prior:paper").augment.to_dict()


def test_apply_degradation_matches_numpy_equation_1():
    clear, (y, x) = make_image(224, 224) / np.float32(255), np.indices((224, 224))
    degrade = jax.jit(lambda params: apply_degradation(clear, params, AugmentationConfig()))
    for index in range(4):
        params = jax.tree.map(lambda field, i=index: field[i], sample_param_batch(4, 224))
        light = transform.resize(params.light_map, (224, 224), order=1, mode="edge")
        glows = zip(params.glow_centers, params.glow_sigmas, params.glow_colors, strict=True)
        for (row, column), sigma, color in glows:
            squared_distance = (y - row) ** 2 + (x - column) ** 2
            light += np.exp(-squared_distance / (2 * sigma**2))[..., None] * color
        weight = np.full((224, 224, 1), params.t)
        for (top, left), change in zip(params.region_corners, params.region_changes, strict=True):
            assert 0 <= min(top, left) <= max(top, left) <= 224 - 64
            weight[top : top + 64, left : left + 64] += change
        image = np.clip(weight * clear + (1 - weight) * light + params.noise, 0, 1)
        for actual, expected in zip(degrade(params), (image, light, weight), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_degrade_image_requests_highest_precision_for_every_matmul():
    degrade = jax.jit(degrade_image, static_argnums=3)
    clear, config = np.zeros((96, 96, 3), np.float32), AugmentationConfig(mild_lamp_glow=1.0)
    with jax.default_matmul_precision("bfloat16"):
        stablehlo = degrade.lower(jax.random.key(0), clear, LIGHT_MAPS, config).as_text()
    matmuls = [line for line in stablehlo.splitlines() if "dot_general" in line]
    assert matmuls
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in matmuls)


def test_blend_weight_params_are_uniform_in_paper_ranges():
    params = sample_param_batch(2000, 8)
    assert_uniform(params.t, 0.001, 0.1)
    assert params.region_changes.shape[1] == 8
    assert_uniform(params.region_changes, 0, 0.04)


def test_glow_params_are_uniform_in_paper_ranges():
    params = sample_param_batch(2000, 8)
    histogram = np.bincount(params.glow_colors.any(axis=2).sum(axis=1))
    assert len(histogram) == 11
    assert not histogram[:2].any()
    assert stats.chisquare(histogram[2:]).pvalue > 1e-3
    assert_uniform(params.glow_sigmas / 0.425, 15, 80)
    assert_uniform(params.glow_centers, 0, 8)


def test_noise_is_scaled_truncated_normal():
    noise = sample_param_batch(2000, 8).noise.ravel()
    assert 0 < noise.min() < noise.max() < 0.03
    assert stats.kstest(noise, stats.truncnorm(0, 3, scale=0.01).cdf).pvalue > 1e-3


def test_noise_is_uncorrelated_across_examples_pixels_and_channels():
    noise = sample_param_batch(4, 224).noise
    for axis in range(4):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, 1, axis).ravel())[0, 1]) < 0.005
    spectrum = abs(np.fft.rfft(noise[0].ravel() - noise[0].mean())) ** 2
    assert spectrum.max() < 18 * spectrum.mean()


def test_sample_params_selects_every_light_map_and_its_flip():
    actual = {light_map.tobytes() for light_map in sample_param_batch(2000, 8).light_map}
    assert actual == {light_map.tobytes() for light_map in (*LIGHT_MAPS, *LIGHT_MAPS[:, :, ::-1])}


def test_mild_samples_have_higher_weight_less_noise_and_halos():
    params = sample_param_batch(2000, 8, severe_fraction=0.25, mild_lamp_glow=2.0)
    is_severe = params.t <= 0.1
    assert is_severe.mean() == pytest.approx(0.25, abs=0.03)
    assert_uniform(np.log(params.t[~is_severe]), np.log(0.2), 0)
    severe_noise = params.noise[is_severe].mean()
    assert params.noise[~is_severe].mean() == pytest.approx(severe_noise / 5, rel=0.02)
    assert not params.halo_strengths[is_severe].any()
    assert_uniform(params.halo_strengths[~is_severe], 0, 2)


def test_light_source_halos_saturate_source_and_decay_with_distance():
    clear = np.zeros((64, 64, 3), np.float32)
    clear[28:36, 28:36] = 1
    profile = compute_light_source_halos(clear, np.array([1.0, 1.0]))[32, :, 0]
    assert profile[32] > 1 > profile[38] > profile[50] > 0
    assert not compute_light_source_halos(clear, np.zeros(2)).any()
