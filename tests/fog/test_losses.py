"""Each loss against its equation in NumPy."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial import distance
from scipy.special import expit

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.losses import (
    compute_self_similarity,
    discriminator_loss,
    generator_loss,
    mse_loss,
    multiplier_consistency_loss,
    parse_loss_config,
    structure_consistency_loss,
    uncertainty_loss,
)

CONSISTENCY_LOSSES = [
    functools.partial(loss_fn, reduction=reduction)
    for loss_fn in (multiplier_consistency_loss, structure_consistency_loss)
    for reduction in ("rms", "norm")
]


def sample_array_pair(*shape, seed=0):
    return np.random.default_rng(seed).random((2, *shape), np.float32)


@pytest.mark.parametrize(("reduction", "divisor"), [("norm", 1), ("rms", np.sqrt(4 * 5 * 6))])
def test_multiplier_consistency_loss_matches_eq_2(reduction, divisor):
    rgb, grayscale = sample_array_pair(3, 4, 5, 6)
    expected = np.mean([np.linalg.norm(difference) for difference in rgb - grayscale]) / divisor
    actual = multiplier_consistency_loss(rgb, grayscale, reduction)
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("reduction", "divisor"), [("norm", 1), ("rms", 7)])
def test_structure_consistency_loss_matches_eq_3_and_4(reduction, divisor):
    rgb, grayscale = sample_array_pair(3, 7, 16) - 0.5
    rgb_distances, grayscale_distances = (
        np.stack([distance.cdist(keys, keys, "cosine") for keys in batch])
        for batch in (rgb, grayscale)
    )
    np.testing.assert_allclose(compute_self_similarity(rgb), 1 - rgb_distances, atol=1e-6)
    expected = np.linalg.matrix_norm(rgb_distances - grayscale_distances).mean() / divisor
    actual = structure_consistency_loss(rgb, grayscale, reduction)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_uncertainty_loss_is_laplace_negative_log_likelihood_with_shifted_logarithm():
    restored, clear = sample_array_pair(2, 4, 4, 3)
    theta = sample_array_pair(2, 4, 4, 1, seed=1)[0] + 0.05
    likelihood = np.exp(-abs(restored - clear) / theta) / (2 * theta)
    expected = np.mean(-np.log(likelihood) - np.log(2 * theta) + np.log(theta + 1))
    assert uncertainty_loss(restored, clear, theta) == pytest.approx(expected, rel=1e-5)


def test_mse_loss_matches_numpy():
    restored, clear = sample_array_pair(2, 4, 4, 3)
    assert mse_loss(restored, clear) == pytest.approx(np.var(restored - clear, mean=0), rel=1e-5)


def test_adversarial_losses_are_binary_cross_entropies():
    real, fake = 8 * sample_array_pair(2, 3, 3, 1) - 4
    assert generator_loss(fake) == pytest.approx(-np.log(expit(fake)).mean(), rel=1e-5)
    expected = -(np.log(expit(real)).mean() + np.log(1 - expit(fake)).mean()) / 2
    assert discriminator_loss(real, fake) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize(
    "loss_fn",
    [mse_loss, functools.partial(uncertainty_loss, theta=np.float32(0.01)), *CONSISTENCY_LOSSES],
)
def test_loss_gradient_is_finite_when_prediction_equals_target(loss_fn, scale):
    target = scale * sample_array_pair(2, 5, 3)[0]
    assert np.isfinite(jax.jit(jax.grad(loss_fn))(target, target)).all()


@pytest.mark.parametrize("loss_fn", CONSISTENCY_LOSSES)
def test_consistency_loss_has_no_gradient_for_grayscale_input(loss_fn):
    rgb_grad, grayscale_grad = jax.jit(jax.grad(loss_fn, (0, 1)))(*sample_array_pair(2, 5, 3))
    assert rgb_grad.any()
    assert not grayscale_grad.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss.consistency_reduction": "mean"}, "must be 'rms' or 'norm', got 'mean'"),
        ({"loss.structure": -1}, r"loss\.structure"),
        ({"loss.mse_only": True, "loss.mse": 0}, r"must be > 0, got 0 for loss\.mse\."),
    ],
)
def test_parse_loss_config_rejects_invalid_fields(overrides, message):
    with pytest.raises(UserError, match=message):
        parse_loss_config(load_config("fog_rgb:test", overrides), has_multiplier=True)
