import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import make_image, make_random_model, run_cli
from PIL import Image
from scipy import optimize

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.loader import make_batch_dataset
from nighthaze_jax.night.light_maps import generate_light_maps
from nighthaze_jax.night.prior import Prior
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh


def add_uniform_haze(key, clear, light_maps):
    return 0.5 * clear + 0.25


def compute_numpy_loss(affine, clear, config):
    """The loss of a per-pixel affine model, given as a flattened [kernel; bias] of shape [4, 3]."""
    kernel, bias = np.split(affine.reshape(4, 3), [3])
    output = add_uniform_haze(None, clear, None) @ kernel + bias
    exponent = {"l1": 1, "mse": 2}[config.loss]
    pixel_loss = np.mean((1 + config.lamp_weight * clear**8) * abs(output - clear) ** exponent)
    vertical = (output[:, 1:] - output[:, :-1]) - (clear[:, 1:] - clear[:, :-1])
    horizontal = (output[:, :, 1:] - output[:, :, :-1]) - (clear[:, :, 1:] - clear[:, :, :-1])
    edge_loss = np.mean(abs(vertical) ** exponent) + np.mean(abs(horizontal) ** exponent)
    return pixel_loss + config.edge_weight * edge_loss


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"loss": "mse"},
        {"edge_weight": 0.7},
        {"lamp_weight": 2.0},
        {"loss": "mse", "edge_weight": 0.7, "lamp_weight": 2.0, "accumulate": 2},
    ],
    ids=lambda overrides: "-".join(overrides) or "default",
)
def test_jitted_step_matches_numpy_loss_and_gradient_norm(overrides):
    config, model = load_config("prior:test", overrides), make_random_model(nn.Dense(3))
    stage = Prior(config, module=model.module, degrade=add_uniform_haze)
    compiled = CompiledStage(stage, make_mesh(config))
    pixels = np.random.default_rng(0).integers(0, 256, (8, 32, 32, 3), np.uint8)
    state = compiled.init(model.params)
    _, metrics = compiled.step(state, generate_light_maps(1), {"clear": pixels})

    affine = np.vstack([model.params["kernel"], model.params["bias"]]).ravel().astype(float)
    expected_loss = compute_numpy_loss(affine, pixels / 255, config)
    gradient = optimize.approx_fprime(affine, compute_numpy_loss, 1e-7, pixels / 255, config)
    np.testing.assert_allclose(metrics["loss"], expected_loss, rtol=1e-5)
    np.testing.assert_allclose(metrics["grad_norm"], np.linalg.norm(gradient), rtol=1e-4)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("loss", "huber"),
        ("edge_weight", -1.0),
        ("augment.region_change", (0.04, 0.0)),
        ("augment.glow_amplitude", (0.5, 0.1)),
    ],
)
def test_prior_rejects_invalid_config_value(field, value):
    with pytest.raises(UserError, match=field):
        Prior(load_config("prior:test", {field: value}))


def test_make_pair_returns_identity_pairs_for_daytime_images():
    stage = Prior(load_config("prior:test", {"data.daytime_share": 0.25}))
    example = {"clear": make_image(32, 32), "daytime": np.full((32, 32, 3), 200, np.uint8)}
    make_pairs = jax.jit(jax.vmap(stage.make_pair, (0, None, None)))
    keys = jax.random.split(jax.random.key(0), 200)
    inputs, targets = make_pairs(keys, example, generate_light_maps(4))
    is_daytime = np.ptp(targets, axis=(1, 2, 3)) == 0
    assert 35 < is_daytime.sum() < 65
    np.testing.assert_array_equal((inputs == targets).all(axis=(1, 2, 3)), is_daytime)
    assert targets[is_daytime].max() == 1


def test_input_shapes_match_loaded_inputs():
    stage = Prior(load_config("prior:test"))
    shapes, light_maps = stage.get_input_shapes(), stage.load_frozen()
    batch = make_batch_dataset(stage.load_streams().train, stage.config.batch_size, 0)[0]
    assert shapes.batch == {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in batch.items()}
    assert shapes.frozen.shape[1:] == light_maps.shape[1:]
    assert shapes.frozen.dtype == light_maps.dtype


def test_preview_command_writes_four_rows_and_refuses_to_overwrite(tmp_path):
    command = ("preview", "--config=prior:test", "--config.seed=3", "-o", tmp_path / "grid.png")
    run_cli(*command)
    assert Image.open(tmp_path / "grid.png").size == (8 * 34, 4 * 52)
    with pytest.raises(SystemExit, match="--overwrite"):
        run_cli(*command)
