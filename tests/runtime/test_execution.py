"""Execution settings by platform, and the matmul precision of the lowered programs."""

import re

import jax
import numpy as np
import pytest
from helpers import lower_for, make_random_model

from nighthaze_jax import load_config
from nighthaze_jax.inference.dehazer import Dehazer
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.planning.shapes import build_stage_shapes
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_abstract_mesh

TPU = Platform("tpu")


def find_matmuls(text):
    """Returns the dots and convolutions of StableHLO text: at the highest precision, and others."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    highest = [line for line in lines if line.count("HIGHEST") == 2]
    return highest, [line for line in lines if line not in highest]


def build_program(stage_name, platform, overrides):
    config = load_config(f"{stage_name}:test", overrides)
    stage, frozen, batch = build_stage_shapes(config, platform)
    program = CompiledStage(stage, make_abstract_mesh(config, 1))
    return program, (program.state_shapes, frozen, batch)


@pytest.mark.parametrize(
    ("platform", "precision", "expected"),
    [
        (Platform("cpu"), "auto", ("float32", False, 1)),
        (Platform("cpu"), "bfloat16", ("bfloat16", False, 2)),
        (Platform("gpu", 7.5), "auto", ("float32", False, 1)),
        (Platform("gpu", 8.0), "auto", ("bfloat16", True, 2)),
        (Platform("gpu", 9.0), "float32", ("float32", False, 1)),
        (TPU, "auto", ("bfloat16", False, 2)),
    ],
)
def test_module_settings_derive_from_platform(platform, precision, expected):
    module = ExecutionSettings(platform, precision).configure_module(Mae())
    assert (module.dtype, module.fused_attention, module.token_multiple) == expected


def test_cpu_compiler_options_apply_only_to_cpu():
    assert ExecutionSettings(Platform("cpu"), "float32").get_compiler_options(Mae())
    assert not ExecutionSettings(TPU, "float32").get_compiler_options(Mae())


@pytest.mark.parametrize(
    ("stage_name", "platform_name", "platform"),
    [("prior", "cuda", Platform("gpu", 9.0)), ("refine", "tpu", TPU), ("fog_rgb", "tpu", TPU)],
)
def test_float32_stage_uses_highest_precision_everywhere(stage_name, platform_name, platform):
    overrides = {"precision": "float32", "optimizer.name": "muon"}
    program, arguments = build_program(stage_name, platform, overrides)
    for function, extra in ((program.step, ()), (program.validate, (0,))):
        highest, others = find_matmuls(lower_for(platform_name, function, *arguments, *extra))
        assert highest
        assert not others


def test_gate_adds_only_highest_precision_matmuls_to_bfloat16_step():
    def count_matmuls(enabled):
        overrides = {"gate.enabled": enabled, "gate.metric": "clipiqa"}
        program, arguments = build_program("refine", TPU, overrides)
        return [len(lines) for lines in find_matmuls(lower_for("tpu", program.step, *arguments))]

    (gated_highest, gated_others), (highest, others) = map(count_matmuls, (True, False))
    assert gated_highest > highest
    assert gated_others == others > 0


def lower_inference(model_name, **options):
    model = make_random_model(model_name)
    function = Dehazer(model, platform=TPU, **options).predict_windows
    windows = jax.ShapeDtypeStruct((1, 32, 32, 3), np.float32)
    return find_matmuls(lower_for("tpu", function, model.params, windows))


@pytest.mark.parametrize("options", [{"preset": "reference"}, {"precision": "float32"}])
def test_float32_inference_uses_highest_precision_everywhere(options):
    highest, others = lower_inference("vit_tiny", **options)
    assert highest
    assert not others


@pytest.mark.parametrize(
    ("model_name", "kernel_type"), [("fog_tiny", "7x7x3x4xf32"), ("vit_tiny", "<192x32xf32")]
)
def test_stem_uses_highest_precision_under_bfloat16(model_name, kernel_type):
    (stem,), others = lower_inference(model_name)
    assert kernel_type in stem
    assert others
