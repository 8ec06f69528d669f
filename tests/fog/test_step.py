"""Config fields inside the jitted training step, against NumPy."""

import functools
import operator

import jax
import numpy as np
import pytest
from helpers import make_image, make_random_model
from scipy.spatial import distance

from nighthaze_jax import load_config
from nighthaze_jax.fog.networks import Networks
from nighthaze_jax.fog.stage import FogFeedback, FogRgb
from nighthaze_jax.models.architectures import get_architecture
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh


class IdentityNetwork(FogNetwork):
    """Returns its input, so the MSE measures the difference between inputs and targets."""

    def parts(self):
        return super().parts()._replace(image_decoder=lambda features, images: images)


def make_step_fn(stage):
    """Returns a function from (initial_params, frozen, batch) to the first step's metrics."""
    compiled_stage = CompiledStage(stage, make_mesh(stage.config))

    def compute_step_metrics(initial_params, frozen, batch):
        state = compiled_stage.init(initial_params)
        return jax.device_get(compiled_stage.step(state, frozen, batch)[1])

    return compute_step_metrics


def compute_cosine_distances(keys):
    return np.stack([distance.cdist(tokens, tokens, "cosine") for tokens in np.asarray(keys)])


def compute_mean_distance(difference, reduction):
    difference = np.asarray(difference).reshape(len(difference), -1)
    divisor = np.sqrt(difference.shape[1]) if reduction == "rms" else 1
    return np.linalg.norm(difference, axis=1).mean() / divisor


@pytest.mark.parametrize(
    ("on_real", "reduction"),
    [
        (False, "norm"),
        pytest.param(False, "rms", marks=pytest.mark.slow),
        pytest.param(True, "norm", marks=pytest.mark.slow),
        pytest.param(True, "rms", marks=pytest.mark.slow),
    ],
)
def test_step_applies_consistency_options(on_real, reduction):
    overrides = {"batch_size": 2, "model.rounds": 1, "loss.adversarial": 0}
    overrides |= {"loss.consistency_on_real": on_real, "loss.consistency_reduction": reduction}
    architecture = get_architecture("fog_tiny")
    rgb_model = make_random_model(architecture.clone(rounds=1))
    grayscale_model = make_random_model(architecture.clone(grey=True), seed=1)
    stage = FogFeedback(
        load_config("fog_feedback:test", overrides),
        Networks(rgb_model, grayscale_model),
        degrade=lambda key, clear, depth: clear / 2,
    )
    images = np.stack([make_image(32, 32, seed) for seed in range(6)]).reshape(3, 2, 32, 32, 3)
    paired, scenes, unpaired = images[0], images[1], 255 - images[2] * np.uint8([1, 0, 1])
    batch = {"pairs": np.concat([paired, scenes], axis=-1), "synthetic": scenes, "hazy": unpaired}
    compute_step_metrics = make_step_fn(stage)
    initial_params, frozen = stage.load_start(), stage.load_frozen()
    metrics = compute_step_metrics(initial_params, frozen, batch)

    foggy = np.concat([paired, scenes / 2, unpaired]).astype(np.float32) / 255
    rgb, grayscale = (
        jax.jit(functools.partial(model.module.apply, method="compute_outputs"))(
            {"params": model.params}, foggy
        )
        for model in (rgb_model, grayscale_model)
    )
    extract_keys = functools.partial(jax.jit(operator.call), frozen.key_extractor)
    target_distances = compute_cosine_distances(extract_keys(grayscale.predictions[-1].image))
    differences = {
        "multiplier": [rgb.multiplier - grayscale.multiplier],
        "structure": [
            compute_cosine_distances(extract_keys(image)) - target_distances
            for image, _ in rgb.predictions
        ],
    }
    for name, per_round in differences.items():
        on_all, on_paired = (
            np.mean([compute_mean_distance(values[:count], reduction) for values in per_round])
            for count in (6, 4)
        )
        assert on_all != pytest.approx(on_paired, rel=5e-3)
        assert metrics[name] == pytest.approx(on_all if on_real else on_paired, rel=5e-4)

    # With all parameters zero, both differences are exactly zero.
    zero_params = jax.tree.map(np.zeros_like, (initial_params, frozen))
    metrics_at_zero = compute_step_metrics(*zero_params, batch)
    assert max(metrics_at_zero["multiplier"], metrics_at_zero["structure"]) < 2e-6
    assert np.isfinite(metrics_at_zero["grad_norm"])


@pytest.mark.parametrize(
    ("probability", "min_count", "max_count"), [(0.0, 0, 0), (0.75, 9, 15), (1.0, 16, 16)]
)
def test_step_swaps_scenes_with_pair_swap_probability(probability, min_count, max_count):
    batch_size = 16
    overrides = {"batch_size": batch_size, "loss.mse_only": True, "data.pair_swap": probability}
    stage = FogRgb(
        load_config("fog_rgb:test", overrides),
        module=IdentityNetwork(width=2, depth=0),
        degrade=lambda key, clear, depth: clear,
    )
    # Even values keep t = 0.5 exact in uint8.
    clear, scene = make_image(32, 32) // 2 * 2, make_image(32, 32, seed=1) // 4
    examples = {"pairs": np.dstack([clear // 2 + 100, clear]), "synthetic": scene}
    batch = {name: np.stack([example] * batch_size) for name, example in examples.items()}

    # The synthetic half of the batch has no error, because `degrade` is the identity.
    mean_pair_error = 2 * make_step_fn(stage)(None, stage.load_frozen(), batch)["mse"]
    original_error, swapped_error = (
        np.square((100 - target / 2) / 255).mean() for target in (clear, scene)
    )
    swap_count = batch_size * (mean_pair_error - original_error) / (swapped_error - original_error)
    assert swap_count == pytest.approx(round(swap_count), abs=0.1)
    assert min_count <= round(swap_count) <= max_count


def test_step_consumes_each_random_key_once(monkeypatch):
    fields = ("data.flattening", "data.muting", "data.pair_swap", "data.pair_variety")
    overrides = dict.fromkeys((*fields, "fog.smoke", "fog.outdoors"), 0.5)
    config = load_config("fog_rgb:test", overrides | {"batch_size": 2, "loss.mse_only": True})
    stage = FogRgb(config, module=IdentityNetwork(width=2, depth=0))
    state_shapes = jax.eval_shape(stage.init, jax.random.key(0), None)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state_shapes)
    batch = {"pairs": np.zeros((2, 32, 32, 6), np.uint8)}
    batch["synthetic"] = np.zeros((2, 32, 32, 3), np.uint8)
    consumed_keys = []

    def record_key(random_fn, key, *args, **kwargs):
        key_data = jax.random.key_data(key)
        jax.debug.callback(lambda data: consumed_keys.append(tuple(data.tolist())), key_data)
        return random_fn(key, *args, **kwargs)

    for name in ("split", "uniform", "normal", "bernoulli"):
        recording_fn = functools.partial(record_key, getattr(jax.random, name))
        monkeypatch.setattr(jax.random, name, recording_fn)
    jax.jit(lambda key: stage.step(state, stage.load_frozen(), batch, key, 0)[1]["mse"])(
        jax.random.key(0)
    )
    jax.effects_barrier()
    # Each example has four augmentations, and at least five samples for its fog and smoke.
    assert len(set(consumed_keys)) == len(consumed_keys) > 9 * config.batch_size
