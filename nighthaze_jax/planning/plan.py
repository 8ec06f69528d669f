"""The memory, FLOPs, communication and time of a step, and a layout under which it fits."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from nighthaze_jax.config.validation import validate_ranges
from nighthaze_jax.errors import UserError
from nighthaze_jax.planning import gpu_compiler
from nighthaze_jax.planning.costs import count_bytes, count_flops, estimate_temp_bytes
from nighthaze_jax.planning.hlo_statistics import HloStatistics, compute_statistics
from nighthaze_jax.planning.shapes import build_stage_shapes
from nighthaze_jax.planning.targets import AcceleratorSpec
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_abstract_mesh, make_mesh

_ALLOCATED_FRACTION = 0.75  # JAX's default limit on a GPU.
_USABLE_FRACTION = 0.7  # Lower, since the estimate is not exact.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The cost of one step on one device.

    Attributes:
        config: The config with the layout that was estimated.
        mesh_shape: The sizes of the `data` and `fsdp` axes.
        state_bytes: This device's shard of the state.
        input_bytes: The frozen networks and this device's shard of the batch.
        temp_bytes: The peak of intermediate arrays and gathered parameters.
        flops: Of matmuls and convolutions.
        collective_bytes: Sent to other devices.
    """

    config: ConfigDict
    mesh_shape: tuple[int, int]
    state_bytes: int
    input_bytes: int
    temp_bytes: int
    flops: int
    collective_bytes: int

    @property
    def memory_bytes(self) -> int:
        """The total memory that the step needs."""
        return self.state_bytes + self.input_bytes + self.temp_bytes


def estimate_step(config: ConfigDict, device_count: int, platform: Platform) -> Estimate:
    """Traces one device's part of the step, and counts its bytes and FLOPs."""
    mesh = make_abstract_mesh(config, device_count)
    data, fsdp = mesh.axis_sizes
    execution = ExecutionSettings(platform, config.precision)
    per_device_config = _replace_fields(
        config, batch_size=config.batch_size // device_count, precision=execution.dtype.name
    )
    # Tracing cuDNN attention needs the `cuda` extra, so plain attention is traced and discounted.
    stage, frozen, batch = build_stage_shapes(per_device_config, Platform(platform.backend))
    state = CompiledStage(stage, mesh).state_shapes
    jaxpr = jax.make_jaxpr(stage.step)(state.learner, frozen, batch, jax.random.key(0), 0).jaxpr

    params = stage.export(state.learner)["model"].params
    param_bytes = sum(leaf.size for leaf in jax.tree.leaves(params)) * execution.dtype.itemsize
    # An all-gather per microbatch, a reduce-scatter over `fsdp`, and an all-reduce over `data`.
    sent_copies = (config.accumulate + 1) * (fsdp - 1) / fsdp + 2 * (data - 1) / data / fsdp
    # Gathered parameters stay live for the backward pass. Under accumulation, the unsharded
    # gradient accumulator in the traced step already accounts for that much.
    gathered_bytes = param_bytes * (fsdp - 1) // fsdp if config.accumulate == 1 else 0
    return Estimate(
        config,
        (data, fsdp),
        state_bytes=sum(
            math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf in jax.tree.leaves(state)
        ),
        input_bytes=count_bytes((frozen, batch)),
        temp_bytes=estimate_temp_bytes(jaxpr, execution.fused_attention) + gathered_bytes,
        flops=count_flops(jaxpr),
        collective_bytes=round(sent_copies * param_bytes),
    )


def find_layout(config: ConfigDict, spec: AcceleratorSpec, device_count: int) -> Estimate:
    """Raises `mesh.fsdp` or `accumulate`, and last sets `remat`, until the step fits in memory."""
    validate_ranges(config)
    while True:
        estimate = estimate_step(config, device_count, spec.platform)
        if estimate.memory_bytes <= _USABLE_FRACTION * spec.memory_bytes:
            return estimate
        data, fsdp = estimate.mesh_shape
        microbatch_size = config.batch_size // device_count // config.accumulate
        if data > 1 and (microbatch_size == 1 or 2 * estimate.state_bytes > estimate.temp_bytes):
            config = _replace_fields(config, **{"mesh.fsdp": fsdp * _find_smallest_factor(data)})
        elif microbatch_size > 1:
            accumulate = config.accumulate * _find_smallest_factor(microbatch_size)
            config = _replace_fields(config, accumulate=accumulate)
        elif not config.remat:
            config = _replace_fields(config, remat=True)
        else:
            raise UserError(
                f"the smallest layout needs {estimate.memory_bytes / 1e9:.1f} GB per device, over "
                f"{_USABLE_FRACTION:.0%} of {spec.memory_bytes / 1e9:.0f} GB; change --target."
            )


def compile_step(
    config: ConfigDict, spec: AcceleratorSpec, devices: Sequence[jax.Device]
) -> HloStatistics:
    """Compiles the training step for the result of `gpu_compiler.create_devices`."""
    mesh = make_mesh(config, devices)
    stage, frozen, batch = build_stage_shapes(config, spec.platform)
    program = CompiledStage(stage, mesh)
    compiled = gpu_compiler.compile_function(program.step, program.state_shapes, frozen, batch)
    return compute_statistics(compiled)


def describe_estimate(estimate: Estimate, spec: AcceleratorSpec) -> Iterator[str]:
    """Yields the lines that `plan` prints, with a roofline bound on the step time."""
    config, (data, fsdp) = estimate.config, estimate.mesh_shape
    seconds = {
        "compute": estimate.flops / spec.peak_flops,
        "communication": estimate.collective_bytes / spec.link_bandwidth,
        "memory bandwidth": 2 * estimate.state_bytes / spec.memory_bandwidth,
    }
    bottleneck = max(seconds, key=seconds.__getitem__)
    yield f"Mesh: data {data} x fsdp {fsdp}, for a batch of {config.batch_size}"
    yield (
        f"Flags: --config.mesh.fsdp={fsdp} --config.accumulate={config.accumulate} "
        f"--config.remat={str(config.remat).lower()}"
    )
    yield (
        f"Memory per device: {estimate.memory_bytes / 1e9:.2f} of {spec.memory_bytes / 1e9:.0f} GB "
        f"(state {estimate.state_bytes / 1e9:.2f}, temporaries {estimate.temp_bytes / 1e9:.2f}, "
        f"frozen networks and batch {estimate.input_bytes / 1e9:.2f})"
    )
    yield f"Work per step: {data * fsdp * estimate.flops / 1e12:.4g} TFLOP over all devices"
    yield f"Traffic per step: {estimate.collective_bytes / 1e9:.3g} GB sent by each device"
    yield (
        f"Time per step: at least {1e3 * seconds[bottleneck]:.3g} ms, bound by {bottleneck}; at "
        f"most {config.batch_size / seconds[bottleneck]:,.0f} images/s"
    )
    yield "Work outside the step, such as refinement's pseudo labels, is not included."


def describe_compiled_step(statistics: HloStatistics, spec: AcceleratorSpec) -> Iterator[str]:
    """Yields the lines that `plan --compile` adds."""
    yield (
        f"Compiled memory per device: {statistics.memory_bytes / 1e9:.2f} of "
        f"{spec.memory_bytes / 1e9:.0f} GB (arguments {statistics.argument_bytes / 1e9:.2f}, "
        f"temporaries {statistics.temp_bytes / 1e9:.2f})"
    )
    yield (
        f"Compiled kernels outside loops: {statistics.kernel_count:,}, with "
        f"{statistics.fusion_bytes / 1e9:.1f} GB through fusions; this is a count, not a time"
    )
    calls = (f"{count} x {name}" for name, count in statistics.custom_calls.items())
    yield f"Custom calls: {', '.join(calls) or 'none'}"
    yield "cuDNN's own attention plan is not built and nothing is autotuned: both need a GPU."


def check_compiled_step_fits(statistics: HloStatistics, spec: AcceleratorSpec) -> None:
    """Raises `UserError` if the step needs more memory than JAX allocates by default."""
    if statistics.memory_bytes > (limit := _ALLOCATED_FRACTION * spec.memory_bytes):
        raise UserError(
            f"the compiled step needs {statistics.memory_bytes / 1e9:.1f} GB per device, and JAX "
            f"allocates {limit / 1e9:.1f} GB; raise --config.accumulate or --config.mesh.fsdp."
        )


def serialize_plan(estimate: Estimate, statistics: HloStatistics | None) -> dict[str, Any]:
    """Returns the content of `plan --json`. Bytes and FLOPs are per device and step."""
    record = {
        name: estimate.config[name]
        for name in ("stage", "variant", "batch_size", "accumulate", "remat")
    }
    record["mesh"] = dict(zip(("data", "fsdp"), estimate.mesh_shape, strict=True))
    figures = (
        "memory_bytes",
        "state_bytes",
        "input_bytes",
        "temp_bytes",
        "flops",
        "collective_bytes",
    )
    record["estimate"] = {name: getattr(estimate, name) for name in figures}
    return record | ({"compiled": dataclasses.asdict(statistics)} if statistics else {})


def _replace_fields(config: ConfigDict, **fields: object) -> ConfigDict:
    result = copy.deepcopy(config)
    result.update_from_flattened_dict(fields)
    return result


def _find_smallest_factor(value: int) -> int:
    return next(factor for factor in range(2, value + 1) if value % factor == 0)
