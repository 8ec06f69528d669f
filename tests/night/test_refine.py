import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_trees_equal,
    make_image,
    make_image_directory,
    make_random_model,
    read_metrics,
)
from PIL import Image

from nighthaze_jax import load, load_config, train
from nighthaze_jax.errors import UserError
from nighthaze_jax.metrics.haze import compute_contrast
from nighthaze_jax.night.refine import Refine
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh
from nighthaze_jax.weights.model_file import load_model


def run_refinement(prior, workdir, overrides=(), **stage_arguments):
    return train(
        load_config("refine:test", {"init_from": prior, **dict(overrides)}),
        workdir,
        **stage_arguments,
    )


def load_params(path):
    return load_model(path).params


@pytest.fixture(scope="module")
def refine_run(prior_run, tmp_path_factory):
    return run_refinement(prior_run, tmp_path_factory.mktemp("refine_run"))


@pytest.mark.slow
def test_refinement_logs_accepted_and_rejected_updates(refine_run, prior_run):
    log = read_metrics(refine_run)
    assert log[-1]["step"] == 40
    assert 0 < np.mean([line["accepted"] for line in log]) < 1
    assert all(0 < line["confident"] < 1 and line["score_old"] != line["score_new"] for line in log)
    assert Image.open(refine_run / "samples/000040.png").height == 4 * 52

    prior, teacher, student = (
        load(path)(make_image() / 255)
        for path in (prior_run, refine_run, refine_run / "student.safetensors")
    )
    assert 0 < abs(teacher - prior).mean() < abs(student - prior).mean()


@pytest.mark.slow
def test_resume_between_snapshots_is_bitwise_exact(refine_run, prior_run, tmp_path):
    class InterruptedRefine(Refine):
        def prepare(self, state, batch, step):
            if step == 17:
                raise KeyboardInterrupt
            return super().prepare(state, batch, step)

    with pytest.raises(KeyboardInterrupt):
        run_refinement(prior_run, tmp_path, {"checkpoint_every": 15}, stage=InterruptedRefine)
    run_refinement(prior_run, tmp_path, {"loader.cache_gb": 0})
    assert read_metrics(tmp_path) == read_metrics(refine_run)
    assert_trees_equal(load_params(tmp_path), load_params(refine_run))


def test_nan_metric_rejects_every_update_and_logs_warning(prior_run, tmp_path, caplog):
    run_refinement(prior_run, tmp_path, {"steps": 10}, metric=lambda x: jnp.full(len(x), jnp.nan))
    assert read_metrics(tmp_path)[0]["accepted"] == 0
    assert read_metrics(tmp_path)[0]["score_new"] is None
    assert "rejected the last 10 steps" in caplog.text
    for name in ("model", "student"):
        assert_trees_equal(load_params(tmp_path / f"{name}.safetensors"), load_params(prior_run))


def run_steps(model, overrides, step_count, **stage_arguments):
    stage = Refine(load_config("refine:test", overrides), model, **stage_arguments)
    compiled, frozen = CompiledStage(stage, make_mesh(stage.config)), stage.load_frozen()
    state, batch = compiled.init(model.params), {"hazy": np.stack([make_image(40, 40)] * 8)}
    history = []
    for step in range(step_count):
        prepared = stage.prepare(state.learner, batch, step)
        state, metrics = compiled.step(state, frozen, prepared)
        history.append(jax.tree.map(np.array, (state.learner, metrics, prepared)))
    return history


def test_bfloat16_vit_accepts_updates_during_warmup_and_keeps_float32_teacher():
    model = make_random_model("vit_tiny")
    overrides = {"precision": "bfloat16", "steps": 10_000, "labels.max_variance": 1e9}
    overrides |= {"labels.refresh_every": 1, "optimizer.learning_rate": 0.01}
    history = run_steps(model, overrides, 12, metric=lambda images: -compute_contrast(images))
    assert any(metrics["accepted"] for _, metrics, _ in history)
    for state, _, _ in history:  # The literal procedure labels with the newest teacher.
        assert_trees_equal(state.snapshot, state.learners.teacher)
    teacher_bias = history[-1][0].learners.teacher["decoder_pred"]["bias"]
    assert teacher_bias.dtype == np.float32
    assert 0 < abs(teacher_bias - model.params["decoder_pred"]["bias"]).max() < 1e-6


def test_empty_mask_gives_zero_loss_and_disabled_gate_accepts_update():
    overrides = {"labels.max_variance": 0.0, "gate.enabled": False}
    ((state, metrics, _),) = run_steps(make_random_model("vit_tiny"), overrides, 1)
    assert (metrics["loss"], metrics["confident"], metrics["accepted"]) == (0, 0, True)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_total_teacher_decay_is_independent_of_run_length():
    stage = Refine(load_config("refine:paper", {"steps": 250}), make_random_model("vit_tiny"))
    assert stage.decay**250 == pytest.approx(0.9999**10_000)


def test_input_shapes_match_prepared_batch():
    config, model = load_config("refine:test"), make_random_model("compact_tiny")
    stage = Refine(config, model)
    state = CompiledStage(stage, make_mesh(config)).init(model.params)
    batch = stage.prepare(state.learner, {"hazy": np.stack([make_image(40, 40)] * 8)}, 0)
    expected = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in batch.items()}
    assert Refine.create_abstract(config).get_input_shapes().batch == expected


def test_abstract_stage_uses_architecture_of_init_from(prior_run):
    stage = Refine.create_abstract(load_config("refine:paper", {"init_from": prior_run}))
    assert stage.prior.module == load_model(prior_run).module
    assert stage.get_input_shapes().batch["hazy"].shape == (16, 64, 64, 3)


@pytest.mark.parametrize("name", ["refine", "refine:test"])
def test_refinement_on_user_data_requires_init_from(tmp_path, name):
    config = load_config(name, {"data.hazy": make_image_directory(tmp_path / "hazy")})
    with pytest.raises(UserError, match=r"--config\.init_from"):
        train(config, tmp_path / "run")


@pytest.mark.slow
def test_clip_iqa_gate_scores_updates_inside_step(prior_run, clip_weights, tmp_path):
    (line,) = read_metrics(
        run_refinement(prior_run, tmp_path, {"gate.metric": "clipiqa", "steps": 4})
    )
    assert 0 < line["score_old"] < 1
    assert line["score_new"] != line["score_old"]
