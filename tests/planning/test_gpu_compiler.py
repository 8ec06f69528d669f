"""XLA's GPU compiler on the programs that a GPU runs, and their lowering for a TPU."""

import functools
import importlib.util
import json

import jax
import numpy as np
import pytest
from helpers import lower_for, run_cli

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.inference.dehazer import Dehazer
from nighthaze_jax.planning import gpu_compiler, hlo_statistics
from nighthaze_jax.planning.plan import check_compiled_step_fits, compile_step
from nighthaze_jax.planning.shapes import build_stage_shapes
from nighthaze_jax.planning.targets import parse_target
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_abstract_mesh, make_mesh
from nighthaze_jax.weights.model_file import load_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the cuda extra"
    ),
]

H100 = parse_target("H100")[0]
TPU = Platform("tpu")
# By stage, the transformer blocks that are differentiated.
BLOCK_COUNTS = {"prior": 32, "refine": 32, "fog_gray": 0, "fog_rgb": 11, "fog_feedback": 11}
# About 5% above the counts in docs/pods.md, to catch a layout that adds transposes.
MAX_FUSION_GB = {"prior": 132, "refine": 75, "fog_gray": 74, "fog_rgb": 143, "fog_feedback": 306}
FORWARD_ATTENTION, BACKWARD_ATTENTION = "__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"


@functools.cache
def get_h100_devices(device_count):
    return gpu_compiler.create_devices(H100, device_count)


def compile_and_count(jitted, *arguments):
    return hlo_statistics.compute_statistics(gpu_compiler.compile_function(jitted, *arguments))


def build_program(stage_name, platform):
    config = load_config(f"{stage_name}:paper")
    stage, frozen, batch = build_stage_shapes(config, platform)
    mesh = make_mesh(config, get_h100_devices(1))
    program = CompiledStage(stage, make_abstract_mesh(config, 1) if platform == TPU else mesh)
    return program, (program.state_shapes, frozen, batch)


def build_predictor(source, platform, device_sharding=None):
    """Returns `Dehazer`'s jitted function and its arguments, for a stage's or a shipped model."""
    if source in BLOCK_COUNTS:
        program, (state, _, _) = build_program(source, platform)
        model = program._stage.export(state.learner)["model"]
    else:
        model = load_model(source)
    dehazer = Dehazer(model, platform=platform)
    windows = np.empty((dehazer.batch_size, model.window, model.window, 3), np.float32)
    return dehazer.predict_windows, *jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device_sharding),
        (model.params, windows),
    )


@pytest.mark.parametrize(("variant", "target"), [("paper", "1xH100"), ("pod", "8xH100")])
@pytest.mark.parametrize("stage_name", BLOCK_COUNTS)
def test_plan_compiles_step_and_estimates_its_memory(stage_name, variant, target, tmp_path, capsys):
    flags = f"--config={stage_name}:{variant}", f"--target={target}", "--compile"
    run_cli("plan", *flags, "--json", tmp_path / "plan.json")
    record = json.loads((tmp_path / "plan.json").read_text())
    compiled = record["compiled"]

    assert "attention plan is not built" in capsys.readouterr().out
    assert compiled["kernel_count"] > sum(compiled["custom_calls"].values())
    if record["accumulate"] == 1:  # Otherwise the blocks are in a loop, outside the counts.
        assert compiled["fusion_bytes"] > compiled["temp_bytes"]
    if variant == "paper":
        assert compiled["fusion_bytes"] < 1e9 * MAX_FUSION_GB[stage_name]
        assert compiled["custom_calls"].get(BACKWARD_ATTENTION, 0) == BLOCK_COUNTS[stage_name]
    compiled_bytes = compiled["argument_bytes"] + compiled["temp_bytes"]
    assert record["estimate"]["memory_bytes"] == pytest.approx(compiled_bytes, rel=0.2)


@pytest.mark.parametrize("stage_name", BLOCK_COUNTS)
def test_paper_validation_compiles_for_h100(stage_name):
    program, arguments = build_program(stage_name, H100.platform)
    assert (
        compile_and_count(program.validate, *arguments, 0).memory_bytes < 0.25 * H100.memory_bytes
    )


@pytest.mark.parametrize("stage_name", BLOCK_COUNTS)
def test_paper_step_and_validation_lower_for_tpu(stage_name):
    program, arguments = build_program(stage_name, TPU)
    step = lower_for("tpu", program.step, *arguments)
    assert "xbf16>" in step
    assert "cudnn" not in step + lower_for("tpu", program.validate, *arguments, 0)
    assert step.count("tf.aliasing_output") + step.count("jax.buffer_donor") == len(
        jax.tree.leaves(program.state_shapes)
    )


# Refinement exports the prior's architecture.
@pytest.mark.parametrize(
    ("source", "attention_count"),
    [("prior", 32), ("fog_gray", 0), ("fog_rgb", 0), ("fog_feedback", 0), ("night", 3), ("fog", 3)],
)
def test_inference_compiles_for_h100_and_lowers_for_tpu(source, attention_count):
    on_gpu = jax.sharding.make_single_device_sharding(get_h100_devices(1)[0])
    statistics = compile_and_count(*build_predictor(source, H100.platform, on_gpu))
    assert statistics.custom_calls.get(FORWARD_ATTENTION, 0) == attention_count
    assert "xbf16>" in lower_for("tpu", *build_predictor(source, TPU))


@pytest.mark.parametrize("target", ["2xA100", "16xH200"])
def test_odd_token_count_compiles_with_remat_on_other_gpus(target):
    overrides = {"data.crop": 48, "remat": True, "batch_size": 16}
    spec, device_count = parse_target(target)
    devices = gpu_compiler.create_devices(spec, device_count)
    statistics = compile_step(load_config("prior:test", overrides), spec, devices)
    assert statistics.custom_calls[BACKWARD_ATTENTION] == 1
    with pytest.raises(UserError, match=r"raise --config\.accumulate"):
        check_compiled_step_fits(statistics, spec._replace(memory_bytes=statistics.memory_bytes))


def test_fusion_bytes_are_operands_plus_result_without_library_calls():
    on_gpu = jax.sharding.make_single_device_sharding(get_h100_devices(1)[0])
    matrix = jax.ShapeDtypeStruct((512, 512), np.float32, sharding=on_gpu)
    statistics = compile_and_count(jax.jit(lambda a, b: jax.numpy.sin(a @ b) * b), matrix, matrix)
    assert statistics.fusion_bytes == 3 * 4 * 512**2
    assert (statistics.kernel_count, statistics.custom_calls) == (2, {"__cublas$lt$matmul": 1})
