import os
import tempfile

import pytest

# Set before JAX is imported. Workers and commands inherit it, and share what one has compiled.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _compiled = tempfile.TemporaryDirectory(prefix="nighthaze-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Tiny models spend their time compiling, and this more than halves it.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import helpers
import hypothesis

import nighthaze_jax
from nighthaze_jax.weights.model_file import save_model

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def prior_run(tmp_path_factory):
    config = nighthaze_jax.load_config("prior:test")
    return nighthaze_jax.train(config, tmp_path_factory.mktemp("prior"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The file of a small model that changes every image visibly."""
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    save_model(helpers.make_random_model("compact_tiny", window=32, photo_size=48), path)
    return path


@pytest.fixture(scope="session")
def clip_weights():
    from nighthaze_jax.metrics.clip_iqa import load_clip_iqa

    return helpers.fetch_or_skip(load_clip_iqa)
