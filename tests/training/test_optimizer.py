import jax
import numpy as np
import pytest
from helpers import make_image

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.training.optimizer import Optimizer, average_over_microbatches


def test_optimizer_matches_clipped_adam_with_warmup_and_cosine_decay():
    config = load_config("prior:paper", {"optimizer.warmup_fraction": 0.2}).optimizer
    optimizer, rng = Optimizer(config, steps=10), np.random.default_rng(0)
    params, expected, mean, square = np.zeros(5, np.float32), np.zeros(5), 0, 0
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for step in range(10):
        grads = rng.standard_normal(5, "f") * 0.5
        params, state, _ = update(params, state, grads, step)

        grads = grads / max(np.linalg.norm(grads), 1)
        mean, square = 0.9 * mean + 0.1 * grads, 0.95 * square + 0.05 * grads**2
        rate = (step + 1) / 3 if step < 2 else (1 + np.cos(np.pi * (step - 2) / 8)) / 2
        direction = mean / (1 - 0.9 ** (step + 1)) / np.sqrt(square / (1 - 0.95 ** (step + 1)))
        expected -= 1.5e-4 * rate * direction
        np.testing.assert_allclose(params, expected, atol=1e-8)


def test_muon_update_descends_and_is_nearly_orthogonal():
    config = load_config("prior:compact", {"optimizer.warmup_fraction": 0.0}).optimizer
    optimizer, params = Optimizer(config, steps=10), {"kernel": np.zeros((32, 16), np.float32)}
    grads = {
        "kernel": np.random.default_rng(0).standard_normal((32, 16), "f")
        * np.arange(1, 17, dtype="f")
    }
    step = optimizer.update(params, optimizer.init(params), grads, 0)[0]["kernel"]
    assert np.vdot(step, grads["kernel"]) < 0
    assert np.linalg.cond(step) < 2 < 10 < np.linalg.cond(grads["kernel"])


def test_microbatch_average_equals_full_batch_mean():
    batch = make_image(12, 5).astype(np.float32)
    mean = average_over_microbatches(lambda microbatch: (microbatch**2).mean(axis=0), batch, 3)
    np.testing.assert_allclose(mean, (batch**2).mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize("field", ["optimizer.b1", "optimizer.b2"])
def test_optimizer_rejects_moment_decay_of_one(field):
    with pytest.raises(UserError, match=f"{field} is 1.0; it must be less than 1"):
        Optimizer(load_config("prior:test", {field: 1}).optimizer, steps=10)
