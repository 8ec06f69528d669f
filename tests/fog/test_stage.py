"""The fog stages: chaining, gradient flow, ablations, shapes and previews."""

import functools

import jax
import numpy as np
import pytest
from helpers import (
    OFFLINE_ENVIRONMENT,
    TRAIN_COMMAND,
    assert_trees_equal,
    make_image,
    make_random_model,
    read_metrics,
    run_cli,
    run_process,
    save_image,
)
from PIL import Image

from nighthaze_jax import load, load_config, train
from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.batches import Examples
from nighthaze_jax.fog.networks import Networks
from nighthaze_jax.fog.stage import FogFeedback, FogGray, FogRgb, GanParams
from nighthaze_jax.models.architectures import get_architecture, make_apply_fn
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh
from nighthaze_jax.weights.model_file import load_model, save_model

LOSS_TERMS = {"mse", "uncertainty", "multiplier", "structure", "adversarial"}
ENCODER_SUBMODULES = {"encoder", "multiplier_block"}
FEEDBACK_SUBMODULES = {"feedback_encoder", "feedback_head"}


@pytest.fixture(scope="module")
def workdirs(tmp_path_factory):
    """The workdirs of all three stages: without `init_from`, the last trains the other two."""
    workdir = train(load_config("fog_feedback:test"), tmp_path_factory.mktemp("fog"))
    return workdir / "fog_rgb/fog_gray", workdir / "fog_rgb", workdir


def make_grayscale_model():
    return make_random_model(get_architecture("fog_tiny").clone(grey=True))


def make_feedback_stage(overrides):
    model = make_grayscale_model()
    return FogFeedback(load_config("fog_feedback:test", overrides), Networks(model, model))


def make_examples():
    foggy, hazy, clear, unrelated = np.random.default_rng(0).random((4, 1, 32, 32, 3), np.float32)
    return Examples([foggy, hazy], [clear], [unrelated])


@pytest.mark.slow
def test_chained_stages_reduce_losses_and_log_terms_of_eq_7(workdirs):
    gray, rgb, feedback = map(read_metrics, workdirs)
    assert gray[-1]["loss"] < gray[0]["loss"]
    assert rgb[-1]["multiplier"] < rgb[0]["multiplier"]
    assert gray[-1].keys() & LOSS_TERMS == {"mse", "uncertainty", "adversarial"}
    for line in (*rgb, *feedback):
        expected = line["mse"] + line["uncertainty"] + line["multiplier"]
        expected += 0.1 * line["structure"] + 0.005 * line["adversarial"]
        assert line["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_later_stages_freeze_grayscale_network_and_fine_tune_other_networks(workdirs):
    gray, rgb, feedback = workdirs
    for workdir in (rgb, feedback):
        assert_trees_equal(load_model(workdir / "grey.safetensors").params, load_model(gray).params)
    for name, submodule in (("model", "image_decoder"), ("discriminator", "conv_0")):
        before, after = (
            jax.tree.leaves(load_model(workdir / f"{name}.safetensors").params[submodule])[1]
            for workdir in (rgb, feedback)
        )
        assert 0 < abs(after - before).max() < 0.1


@pytest.mark.parametrize(("base_class", "is_grayscale"), [(FogGray, True), (FogRgb, False)])
@pytest.mark.parametrize("previous", ["", "fog_gray"])
def test_color_mode_does_not_depend_on_previous_stage(base_class, is_grayscale, previous):
    class ReorderedStage(base_class):
        previous_stage = previous

    assert ReorderedStage(load_config("fog_gray:test")).module.grey == is_grayscale


def test_each_loss_depends_only_on_expected_submodules():
    stage = make_feedback_stage({"model.rounds": 1})
    frozen, examples = stage.load_frozen(), make_examples()
    params = GanParams(
        make_random_model(stage.module, seed=1).params,
        make_random_model(stage.discriminator, seed=1).params,
    )

    @jax.jit
    def compute_derivatives(tangent):
        return jax.jvp(lambda p: stage.compute_losses(p, frozen, examples), [params], [tangent])[1]

    def mask_params(submodule):
        return jax.tree.map_with_path(
            lambda path, value: value * (submodule in (path[0].name, path[1].key)), params
        )

    dependencies = {name: set() for name in (*LOSS_TERMS, "discriminator")}
    for submodule in (*params.generator, "discriminator"):
        for name, derivative in compute_derivatives(mask_params(submodule)).items():
            if derivative:
                dependencies[name].add(submodule)
    image_submodules = ENCODER_SUBMODULES | FEEDBACK_SUBMODULES | {"image_decoder"}
    assert dependencies == {
        **dict.fromkeys(("mse", "structure", "adversarial"), image_submodules),
        "uncertainty": image_submodules | {"uncertainty_decoder"},
        "multiplier": ENCODER_SUBMODULES,
        "discriminator": {"discriminator"},
    }


@pytest.mark.parametrize(
    ("field", "value", "removed_terms", "removed_submodules"),
    [
        ("loss.multiplier", 0, {"multiplier"}, set()),
        ("model.multiplier", False, {"multiplier"}, {"multiplier_block"}),
        ("loss.structure", 0, {"structure"}, set()),
        ("model.rounds", 0, set(), FEEDBACK_SUBMODULES),
        ("loss.mse_only", True, LOSS_TERMS - {"mse"}, set()),
    ],
)
def test_ablation_removes_loss_terms_and_submodules(
    field, value, removed_terms, removed_submodules
):
    stage = make_feedback_stage({field: value})
    params = jax.eval_shape(stage.init, jax.random.key(0), stage.load_start()).params
    terms = jax.eval_shape(stage.compute_losses, params, stage.load_frozen(), make_examples())
    assert LOSS_TERMS - terms.keys() == removed_terms
    submodules = ENCODER_SUBMODULES | FEEDBACK_SUBMODULES
    assert submodules - params.generator.keys() == removed_submodules


@pytest.mark.parametrize("architecture", ["fog_tiny", "fog_compact"])
def test_feedback_is_identity_when_its_head_is_zero(architecture):
    model = make_random_model(get_architecture(architecture).clone(depth=1, rounds=1))
    compute_outputs = jax.jit(functools.partial(model.module.apply, method="compute_outputs"))
    images = make_examples().foggy[0]
    first, second = compute_outputs({"params": model.params}, images).predictions
    assert not np.allclose(first.image, second.image)

    zero_head = {"feedback_head": jax.tree.map(np.zeros_like, model.params["feedback_head"])}
    assert_trees_equal(*compute_outputs({"params": model.params | zero_head}, images).predictions)


def test_network_output_is_independent_of_other_examples_and_distant_pixels():
    model, images = make_random_model("fog_tiny"), np.random.default_rng(0).random((2, 32, 160, 3))
    apply_model = jax.jit(functools.partial(make_apply_fn(model.module), model.params))
    modified = images.copy()
    modified[1], modified[0, :, 80:] = 1, 0
    np.testing.assert_array_equal(apply_model(images)[0, :, :32], apply_model(modified)[0, :, :32])


def test_train_rejects_missing_or_incompatible_initial_networks(tiny_model, tmp_path):
    save_model(make_random_model("fog_tiny"), tmp_path / "model.safetensors")
    for init_from, message in (
        (tiny_model, "must contain a FogNetwork"),
        (tmp_path, r"grey\.safetensors not found"),
    ):
        with pytest.raises(UserError, match=message):
            train(load_config("fog_feedback:test", {"init_from": init_from}), tmp_path / "run")
    with pytest.raises(UserError, match="starts from a trained fog_gray"):
        train(load_config("fog_rgb:compact", {"data.clear": tmp_path}), tmp_path / "run")


def test_train_suggests_alternatives_when_dino_weights_are_missing(tmp_path):
    save_model(make_grayscale_model(), tmp_path / "model.safetensors")
    (tmp_path / "empty").mkdir()
    overrides = {"init_from": tmp_path, "structure.weights": tmp_path / "empty"}
    with pytest.raises(UserError, match=r"cannot get the weights.*dinov2-small.*loss\.structure=0"):
        train(load_config("fog_rgb:test", overrides), tmp_path / "run")


def test_input_shapes_match_loaded_frozen_networks():
    stage = make_feedback_stage({})
    abstract_stage = FogFeedback.create_abstract(stage.config)
    expected = jax.tree.leaves(jax.eval_shape(stage.load_frozen))
    actual = jax.tree.leaves(abstract_stage.get_input_shapes().frozen)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    assert abstract_stage.module == stage.module


def test_input_shapes_reject_unknown_dino_architecture():
    stage = FogRgb.create_abstract(load_config("fog_rgb:test", {"structure.weights": "dino.pth"}))
    with pytest.raises(UserError, match=r"structure\.weights='dino\.pth' is unknown"):
        stage.get_input_shapes()


def test_preview_writes_four_rows_with_fog_in_last(tmp_path):
    run_cli("preview", "--config=fog_rgb:test", "-o", tmp_path / "fog.png")
    rows = np.asarray(Image.open(tmp_path / "fog.png")).reshape(4, 52, -1, 3)[:, 20:]
    assert rows[3].min(axis=-1).mean() > rows[0].min(axis=-1).mean() + 20


def test_preview_rejects_config_with_only_real_pairs(tmp_path):
    for name in ("hazy/a", "hazy/b", "clear/a", "clear/b"):
        save_image(tmp_path / f"{name}.png")
    with pytest.raises(UserError, match=r"add --config\.data\.clear"):
        FogGray.make_preview(load_config("fog_gray:test", {"data.pairs": tmp_path}))


@pytest.mark.slow
def test_paper_variant_lowers_from_shapes():
    stage = FogFeedback.create_abstract(load_config("fog_feedback:paper"))
    compiled_stage = CompiledStage(stage, make_mesh(stage.config))
    channel_counts = {"pairs": 6, "synthetic": 4, "hazy": 3, "unrelated": 3}
    batch = {
        name: jax.ShapeDtypeStruct((16, 256, 256, count), np.uint16)
        for name, count in channel_counts.items()
    }
    frozen = stage.get_input_shapes().frozen
    _, metrics = compiled_stage.step.lower(compiled_stage.state_shapes, frozen, batch).out_info
    assert metrics.keys() > LOSS_TERMS


@pytest.mark.slow
def test_eight_devices_with_accumulation_match_single_device(workdirs, tmp_path):
    for seed in range(4):
        save_image(tmp_path / f"set/{seed}_GT.png", make_image(seed=seed))
        save_image(tmp_path / f"set/{seed}_hazy.png", make_image(seed=seed) // 2 + 100)
        save_image(tmp_path / f"clear/{seed}.png", make_image(seed=9 + seed))
    overrides = {"init_from": workdirs[1], "steps": 2, "log_every": 1, "batch_size": 16}
    overrides |= {"data.pairs": tmp_path / "set", "data.clear": tmp_path / "clear"}
    overrides |= {"data.pair_swap": 0.5, "model.rounds": 1}
    expected_lines = read_metrics(
        train(load_config("fog_feedback:test", overrides), tmp_path / "1")
    )

    overrides |= {"accumulate": 2, "mesh.fsdp": 2}
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    flags.append(f"--workdir={tmp_path / '8'}")
    run_process(*TRAIN_COMMAND, "--config=fog_feedback:test", *flags, JAX_NUM_CPU_DEVICES="8")
    for actual, expected in zip(read_metrics(tmp_path / "8"), expected_lines, strict=True):
        assert actual == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_demos_exceed_psnr_of_input_and_constant_color_by_3_db(tmp_path):
    output = run_process(
        *TRAIN_COMMAND, "--config=configs/fog_feedback.py", cwd=tmp_path, **OFFLINE_ENVIRONMENT
    )
    assert "randomly initialized ViT instead of DINO" in output
    for subdirectory in ("", "fog_rgb", "fog_rgb/fog_gray"):
        metrics = read_metrics(tmp_path / "runs/fog_feedback-demo" / subdirectory)[-1]
        assert metrics["val/psnr"] > max(metrics["val/psnr_input"], metrics["val/psnr_flat"]) + 3


@pytest.mark.slow
def test_train_accepts_custom_module_and_degradation(tmp_path):
    class CustomNetwork(FogNetwork):
        def parts(self):
            return super().parts()._replace(multiplier=jax.nn.sigmoid)

    def degrade_to_black(key, clear, depth):
        return 0 * clear

    config = load_config("fog_gray:test", {"steps": 1, "loss.mse_only": True})
    module = CustomNetwork(width=2, depth=0)
    default_metrics, custom_metrics = (
        read_metrics(train(config, tmp_path / name, module=module, degrade=degrade))[0]
        for name, degrade in (("default", None), ("custom", degrade_to_black))
    )
    assert custom_metrics["val/psnr_input"] == default_metrics["val/psnr_input"]
    assert custom_metrics["loss"] != default_metrics["loss"]
    assert "multiplier_block" not in load_model(tmp_path / "custom", module).params
    assert load(tmp_path / "custom", module=module)(make_image()).shape == make_image().shape
