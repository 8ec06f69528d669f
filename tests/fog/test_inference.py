"""Fog models in `load`, `nighthaze dehaze` and `nighthaze evaluate`."""

import functools
import json

import jax
import numpy as np
import pytest
from helpers import make_image, make_random_model, run_cli, save_image
from PIL import Image
from skimage import metrics

from nighthaze_jax import load
from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import get_architecture
from nighthaze_jax.weights.model_file import load_model, save_model


def save_random_fog_model(path, **module_fields):
    save_model(make_random_model(get_architecture("fog_tiny").clone(**module_fields)), path)
    return path


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_random_fog_model(tmp_path_factory.mktemp("fog") / "model.safetensors", rounds=2)


def test_load_returns_prediction_of_requested_round(model_path):
    model, image = load_model(model_path), make_image(32, 32) / np.float32(255)
    compute_outputs = jax.jit(functools.partial(model.module.apply, method="compute_outputs"))
    predictions = compute_outputs({"params": model.params}, image[None]).predictions
    for rounds, expected in zip((0, 1, None), predictions, strict=True):
        restored = load(model_path, rounds=rounds)(image)
        np.testing.assert_allclose(restored, expected.image[0], atol=1e-5)
    theta = load(model_path, uncertainty=True)(image)
    np.testing.assert_allclose(theta[..., :1], predictions[2].uncertainty[0], atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (33, 70), (201, 150)])
def test_dehaze_writes_image_and_uncertainty_at_input_size(model_path, tmp_path, size):
    input_path = save_image(tmp_path / "in/image.png", make_image(*size))
    flags = ("-o", tmp_path / "out", "--model", model_path, "--uncertainty", tmp_path / "maps")
    run_cli("dehaze", input_path, *flags)
    restored = np.asarray(Image.open(tmp_path / "out/image.png"))
    theta = np.asarray(Image.open(tmp_path / "maps/image.png"))
    np.testing.assert_array_equal(restored, load(model_path)(make_image(*size)))
    assert theta.shape == restored.shape == (*size, 3)
    assert theta.min() > 0
    assert np.ptp(theta, axis=2).max() == 0


def test_grayscale_model_returns_grayscale_image_above_its_working_size(tmp_path):
    restored = load(save_random_fog_model(tmp_path / "gray", grey=True))(make_image(200, 150))
    assert np.ptp(restored, axis=2).max() == 0
    assert np.ptp(restored) > 0


def test_load_rejects_options_that_model_does_not_support(model_path, tiny_model, tmp_path):
    for source, options, message in (
        (tiny_model, {"uncertainty": True}, "no fog model"),
        (save_random_fog_model(tmp_path / "rgb"), {"rounds": 1}, "trained without feedback"),
        (model_path, {"rounds": -1}, "give 0 to 8"),
    ):
        with pytest.raises(UserError, match=message):
            load(source, **options)


def test_dehaze_rejects_uncertainty_directory_equal_to_output_directory(tmp_path):
    with pytest.raises(SystemExit, match="--uncertainty must differ from --output"):
        run_cli("dehaze", save_image(tmp_path / "a.png"), "-o", "x", "--uncertainty", "./x")


def test_evaluate_scores_model_on_test_split_at_full_size(model_path, tmp_path, capsys):
    clear, report_path = make_image(90, 120), tmp_path / "scores.json"
    foggy = clear // 2 + 100
    for scene_id in (1, 46, 51):
        save_image(tmp_path / f"set/{scene_id:02}_GT.png", clear)
        save_image(tmp_path / f"set/{scene_id:02}_hazy.png", foggy)
    command = ("evaluate", tmp_path / "set", "--model", model_path, "--json", report_path)
    run_cli(*command, "--html", tmp_path / "page.html")
    scores = json.loads(report_path.read_text())["images"]
    expected_psnr = metrics.peak_signal_noise_ratio(clear, load(model_path)(foggy))
    assert scores.keys() == {"51_hazy.png"}
    assert scores["51_hazy.png"]["psnr"] == pytest.approx(expected_psnr)
    assert "pairs: 1, test of" in capsys.readouterr().out

    save_image(tmp_path / "set/52_hazy.png")
    with pytest.raises(SystemExit, match="1 images failed"):
        run_cli(*command)
