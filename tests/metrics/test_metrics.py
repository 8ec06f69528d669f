import jax
import numpy as np
import pytest
from helpers import make_image
from skimage import data, metrics, morphology

from nighthaze_jax.errors import UserError
from nighthaze_jax.metrics.clip_iqa import compute_clip_iqa, make_clip_iqa_scorer
from nighthaze_jax.metrics.full_reference import compute_psnr, compute_ssim
from nighthaze_jax.metrics.haze import (
    compute_contrast,
    compute_dark_channel,
    compute_edge_strength,
    compute_highlight_brightness,
)
from nighthaze_jax.metrics.pyiqa_adapter import make_pyiqa_scorer


def test_psnr_and_ssim_match_scikit_image():
    reference = make_image(50, 70) / 255
    image = np.clip(reference + np.random.default_rng(0).normal(0, 0.05, reference.shape), 0, 1)
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False}
    ssim = metrics.structural_similarity(image, reference, data_range=1, channel_axis=2, **gaussian)
    psnr = metrics.peak_signal_noise_ratio(reference, image, data_range=1)
    assert compute_ssim(image, reference) == pytest.approx(ssim, abs=1e-9)
    assert compute_psnr(image, reference) == pytest.approx(psnr, abs=1e-9)
    with pytest.raises(UserError, match="11x11"):
        compute_ssim(image[:10], reference[:10])


def test_haze_metrics_match_their_definitions():
    image = make_image(50, 70) / 255
    eroded = morphology.erosion(image.min(axis=2), np.ones((15, 15)))
    assert compute_dark_channel(image) == pytest.approx(eroded.mean())
    assert compute_contrast(image) == pytest.approx(np.std(image @ [0.299, 0.587, 0.114]))
    ramp = np.broadcast_to(np.arange(200)[:, None] / 200, (20, 200, 3))
    assert compute_edge_strength(ramp) == pytest.approx(1 / 200, rel=0.01)
    assert compute_highlight_brightness(image, image) is None
    assert compute_highlight_brightness(ramp * [0.1, 0.5, 0.2], ramp) == pytest.approx(
        0.5 * 195 / 200
    )


@pytest.mark.slow
def test_clip_iqa_matches_pyiqa_scores(clip_weights):
    score_image = make_clip_iqa_scorer(clip_weights)
    astronaut, coffee = data.astronaut(), data.coffee()
    images = [astronaut, astronaut[:224, :224], coffee, coffee // 2 + 96, data.chelsea()]
    scores = [score_image(image / np.float32(255)) for image in images]
    assert scores == pytest.approx([0.84065, 0.88293, 0.84085, 0.63004, 0.56370], abs=1e-3)


@pytest.mark.slow
def test_clip_iqa_is_invariant_to_batching_and_padding(clip_weights):
    images = np.stack([make_image(67, 93, seed) for seed in range(2)]) / np.float32(255)
    unbatched_scores = list(map(make_clip_iqa_scorer(clip_weights), images))
    np.testing.assert_allclose(
        jax.jit(compute_clip_iqa)(clip_weights, images), unbatched_scores, atol=1e-4
    )


def test_pyiqa_scorer_passes_rgb_in_unit_range():
    pytest.importorskip("pyiqa", reason="needs the iqa extra")
    score_image, description = make_pyiqa_scorer("entropy")  # This metric downloads no weights.
    red_ramp = np.zeros((16, 256, 3), np.float32)
    red_ramp[..., 0] = np.linspace(0, 1, 256)
    assert score_image(red_ramp) == pytest.approx(np.log2(256 * 0.299), abs=0.1)
    assert "entropy" in description


def test_pyiqa_scorer_rejects_full_reference_metric():
    pytest.importorskip("pyiqa", reason="needs the iqa extra")
    with pytest.raises(UserError, match="does not list 'psnr' as a no-reference metric"):
        make_pyiqa_scorer("psnr")
