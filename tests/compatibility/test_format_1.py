"""Files of format version 1 must open in every later release.

`format_1.tar.xz` was written by commit 522e39a, and must never be regenerated. It contains:

- `models/`: one file per family, and in `outputs.npz` that commit's output of each module.
- `images/`: four procedural pairs, and in `prepared/` their two TFDS data sets.
- `workdirs/`: the `test` variant of each stage with `OVERRIDES`, stopped by SIGTERM at step 11.
"""

import logging
import shutil
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest
from helpers import read_metrics

import nighthaze_jax
from nighthaze_jax.input_pipeline.layouts.dataset_detection import detect_dataset
from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.weights.model_file import load_model

OVERRIDES = {
    "prior": {"data.clear": "prepared/photos"},
    "refine": {"data.hazy": "images/hazy", "init_from": "models/compact.safetensors"},
    "fog_gray": {"data.pairs": "prepared/pairs"},
    "fog_rgb": {"data.pairs": "images", "init_from": "workdirs/fog_gray"},
    "fog_feedback": {"init_from": "workdirs/fog_rgb", "steps": 20},
}


class CustomNetwork(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, images):
        return images + nn.Conv(3, (3, 3))(nn.relu(nn.Conv(self.width, (3, 3))(images)))


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("family", ["mae", "compact", "fog", "compact_fog", "patchgan", "custom"])
def test_model_file_reproduces_stored_output(family):
    module = CustomNetwork() if family == "custom" else None
    model = load_model(f"models/{family}.safetensors", module)
    with np.load("models/outputs.npz") as arrays:
        images, expected = arrays["input"][None] / np.float32(255), arrays[family]
    actual = make_apply_fn(model.module)(model.params, images)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_prepared_datasets_contain_original_file_bytes():
    unpaired, paired = (detect_dataset(Path("prepared", name), "") for name in ("photos", "pairs"))
    for records, directory in (
        (unpaired.images["train"], "GT"),
        (paired.images["train"], "hazy"),
        (paired.clear["train"], "GT"),
    ):
        expected = [path.read_bytes() for path in sorted(Path("images", directory).iterdir())]
        assert [record.read_bytes() for record in records] == expected


@pytest.mark.parametrize("stage", OVERRIDES)
def test_stopped_workdir_dehazes_and_resumes(stage, caplog):
    workdir, image = Path("workdirs", stage), np.load("models/outputs.npz")["input"] / 255
    stored_metrics, stopped_output = read_metrics(workdir), nighthaze_jax.load(workdir)(image)
    config = nighthaze_jax.load_config(f"{stage}:test", OVERRIDES[stage])
    with caplog.at_level(logging.INFO, "nighthaze_jax"):
        nighthaze_jax.train(config, workdir)

    assert f"Resuming from step 11 of {config.steps}." in caplog.messages
    assert read_metrics(workdir)[:1] == stored_metrics
    assert [line["step"] for line in read_metrics(workdir)] == list(range(10, config.steps + 1, 10))
    # Refinement's gate may reject every update.
    was_updated = any(line.get("accepted", 1) for line in read_metrics(workdir)[1:])
    assert (nighthaze_jax.load(workdir)(image) != stopped_output).any() == was_updated
