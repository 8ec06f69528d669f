import math
import re
import sys
import types

import jax
import numpy as np
import pytest
from helpers import lower_for, run_process

from nighthaze_jax import load_config
from nighthaze_jax.planning.shapes import build_stage_shapes
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import create_device_grid, make_abstract_mesh


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prior", "refine", "fog_gray", "fog_rgb", "fog_feedback"])
def test_pod_step_lowers_for_256_tpus_with_sharded_state(name):
    config = load_config(f"{name}:pod")
    stage, frozen, batch = build_stage_shapes(config, Platform("tpu"))
    program = CompiledStage(stage, make_abstract_mesh(config, 256))
    text = lower_for("tpu", program.step, program.state_shapes, frozen, batch)
    assert "num_partitions = 256" in text
    assert "xbf16>" in text

    leaves = jax.tree.leaves(program.state_shapes)
    per_device_size = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in leaves)
    assert per_device_size < 0.135 * sum(leaf.size for leaf in leaves)


COMPILE_SCRIPT = """
import sys, jax
from nighthaze_jax import load_config
from nighthaze_jax.planning.shapes import build_stage_shapes
from nighthaze_jax.training import compiled_stage, sharding

sharding._MIN_SHARDED_SIZE = 64  # So that tiny models are sharded as large ones are.
config = load_config(sys.argv[1], dict(field.split("=") for field in sys.argv[2:]))
stage, frozen, batch = build_stage_shapes(config)
built = compiled_stage.CompiledStage(stage, sharding.make_mesh(config))
print(built.step.lower(built.state_shapes, frozen, batch).compile().as_text())
"""
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["prior:test model.name=vit_tiny", "refine:test", "fog_feedback:test"]
)
def test_collectives_carry_parameters_and_gradients_but_no_activations(arguments):
    # 13 divides the size of every activation, and of no parameter.
    fields = *arguments.split(), "batch_size=208", "mesh.fsdp=4", "accumulate=2"
    compiled = run_process(sys.executable, "-c", COMPILE_SCRIPT, *fields, JAX_NUM_CPU_DEVICES="8")
    results = " ".join(re.findall(COLLECTIVE, compiled))
    sizes = [math.prod(map(int, sides.split(","))) for sides in re.findall(r"\[([\d,]+)]", results)]
    assert not [size for size in sizes if size % 13 == 0 and size > 4 * 208]

    config = load_config(fields[0], dict(field.split("=") for field in fields[1:]))
    state = CompiledStage(
        build_stage_shapes(config).stage, make_abstract_mesh(config, 8)
    ).state_shapes
    state_size = sum(leaf.size for leaf in jax.tree.leaves(state))
    assert 0.2 * state_size < sum(sizes) < 2 * state_size


@pytest.mark.parametrize(("fsdp", "slices_per_row"), [(4, 1), (8, 1), (16, 2)])
def test_device_grid_keeps_fsdp_axis_within_a_slice_where_possible(fsdp, slices_per_row):
    class Device(types.SimpleNamespace):
        platform = device_kind = "gpu"

    devices = [Device(id=i, slice_index=i % 4, process_index=i) for i in range(32)]
    grid = create_device_grid(devices, 32 // fsdp, fsdp)
    assert sorted(device.id for device in grid.flat) == list(range(32))
    assert {len({device.slice_index for device in row}) for row in grid} == {slices_per_row}


@pytest.mark.parametrize(("batch", "growth", "warmup_fraction"), [(256, 2, 0.1), (4096, 32, 0.2)])
def test_pod_learning_rate_and_warmup_follow_batch_size(batch, growth, warmup_fraction):
    optimizer = load_config("prior:pod", {"batch_size": batch}).optimizer
    np.testing.assert_allclose(optimizer.learning_rate, 1.5e-4 * growth**0.5)
    np.testing.assert_allclose(optimizer.warmup_fraction, warmup_fraction)
