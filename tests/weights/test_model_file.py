import json
import os

import flax.linen as nn
import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_trees_equal, make_random_model

from nighthaze_jax.errors import UserError
from nighthaze_jax.weights.model_file import load_model, locate_model, save_model
from nighthaze_jax.weights.tensor_files import read_safetensors


class CustomNetwork(nn.Module):
    width: int

    @nn.compact
    def __call__(self, images):
        return nn.Dense(3)(nn.Dense(self.width)(images))


@pytest.mark.parametrize("name", ["vit_tiny", "compact_tiny"])
def test_model_file_round_trips_module_and_params(tmp_path, name):
    model = make_random_model(name, window=64, photo_size=100)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path)
    assert (loaded.module, loaded.window, loaded.photo_size) == (model.module, 64, 100)
    assert_trees_equal(loaded.params, model.params)


def test_load_model_rejects_newer_format_version(tiny_model, tmp_path):
    tensors, metadata = read_safetensors(tiny_model)
    header = json.loads(metadata["nighthaze_jax"])
    assert header["format_version"] == 1
    newer = {"nighthaze_jax": json.dumps(header | {"format_version": 2})}
    safetensors.numpy.save_file(tensors, tmp_path / "newer", newer)
    with pytest.raises(UserError, match="upgrade"):
        load_model(tmp_path / "newer")


def test_load_model_rejects_truncated_and_foreign_files(tiny_model, tmp_path):
    (tmp_path / "truncated").write_bytes(tiny_model.read_bytes()[:-9])
    safetensors.numpy.save_file({"w": np.zeros(1)}, tmp_path / "foreign")
    for name, message in (
        ("truncated", "is truncated"),
        ("foreign", "no 'nighthaze_jax' metadata"),
    ):
        with pytest.raises(UserError, match=message):
            load_model(tmp_path / name)


def test_load_model_rejects_file_whose_second_half_is_zeros(tiny_model, tmp_path):
    content = tiny_model.read_bytes()
    (tmp_path / "zeroed").write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match="checksum does not match"):
        load_model(tmp_path / "zeroed")


def test_save_model_rejects_non_finite_weights_and_keeps_existing_file(tmp_path):
    model, path = make_random_model(CustomNetwork(4)), tmp_path / "model.safetensors"
    save_model(model, path)
    expected = path.read_bytes()
    model.params["Dense_0"]["bias"][0] = np.inf
    with pytest.raises(UserError, match="NaN or infinite weights"):
        save_model(model, path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_save_model_follows_umask(tmp_path, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        save_model(make_random_model(CustomNetwork(4)), tmp_path / "model")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "model").stat().st_mode & 0o777 == expected_mode


def test_load_model_requires_matching_custom_module(tmp_path):
    save_model(make_random_model(CustomNetwork(4)), tmp_path / "custom")
    assert load_model(tmp_path / "custom", CustomNetwork(4)).module == CustomNetwork(4)
    with pytest.raises(UserError, match="module=CustomNetwork"):
        load_model(tmp_path / "custom")
    with pytest.raises(UserError, match="pass the module that it was trained with"):
        load_model(tmp_path / "custom", CustomNetwork(5))


def test_shipped_night_model_is_under_5_mb():
    assert locate_model("night").stat().st_size < 5e6
