import json
import shutil

import pytest
from helpers import assert_trees_equal, make_image_directory, read_metrics
from PIL import Image

from nighthaze_jax import load_config, train
from nighthaze_jax.errors import UserError
from nighthaze_jax.training.locking import lock_workdir
from nighthaze_jax.weights.model_file import load_model


def test_training_lowers_loss_and_writes_documented_files(prior_run):
    first, last = read_metrics(prior_run, timing=True)
    assert (first["step"], last["step"]) == (10, 20)
    assert last["loss"] < first["loss"]
    assert last["val/psnr_input"] + 3 < last["val/psnr"]
    assert min(last["images_per_second"], last["val/psnr_flat"]) > 0
    assert json.loads((prior_run / "config.json").read_text())["variant"] == "test"
    assert b"val/psnr" in next(prior_run.glob("events.out.tfevents.*")).read_bytes()
    assert Image.open(prior_run / "samples/000020.png").size == (8 * 34, 3 * 52)


def test_workdir_accepts_more_steps_but_rejects_other_config_and_second_process(
    prior_run, tmp_path
):
    copy = shutil.copytree(prior_run, tmp_path / "run")
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        train(load_config("prior:test", {"seed": 1}), copy)
    with lock_workdir(copy), pytest.raises(UserError, match="another run is using"):
        train(load_config("prior:test"), copy)
    train(load_config("prior:test", {"steps": 30}), copy)
    assert read_metrics(copy)[:2] == read_metrics(prior_run)
    assert read_metrics(copy)[2]["step"] == 30


def test_train_refuses_directory_with_foreign_model(tmp_path):
    (tmp_path / "model.safetensors").write_text("foreign")
    with pytest.raises(UserError, match="not written by nighthaze-jax"):
        train(load_config("prior:test"), tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "foreign"


def test_train_refuses_finished_workdir_without_checkpoints(prior_run, tmp_path):
    workdir = shutil.copytree(
        prior_run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")
    )
    with pytest.raises(UserError, match="has a trained model but no checkpoint"):
        train(load_config("prior:test"), workdir)
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (workdir / name).read_bytes() == (prior_run / name).read_bytes()


def test_init_from_sets_architecture_and_parameters(prior_run, tmp_path):
    fields = {"init_from": prior_run, "model.name": "vit_l", "optimizer.learning_rate": 0}
    fields |= {"data.clear": make_image_directory(tmp_path / "clear"), "steps": 2}
    result = train(load_config("prior:test", fields), tmp_path / "run")
    assert_trees_equal(load_model(result).params, load_model(prior_run).params)
