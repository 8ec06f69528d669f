"""Runs XLA's GPU compiler for NVIDIA GPUs that are not present. It needs the `cuda` extra.

The executables cannot run. Their errors, memory analysis, fusions and collectives are the
compiler's own, except that nothing is autotuned and cuDNN's attention plan is not built.
"""

import importlib.util
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

from nighthaze_jax.errors import UserError
from nighthaze_jax.planning.targets import AcceleratorSpec

MOCK_PREFIX = "__mock_"
_GPUS_PER_HOST = 8
_OPTIONS: dict[str, Any] = {
    "xla_gpu_autotune_level": 0,  # Autotuning needs a device.
    "xla_gpu_enable_triton_gemm": False,  # Without autotuning, Triton would take every matmul.
    "xla_gpu_mock_custom_calls": True,
}
# By compute capability, the fields of XLA's GpuDeviceInfoProto in which the generations differ.
_GENERATIONS = {
    8.0: """cuda_compute_capability { major: 8 }
        core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41 l2_cache_size: 41943040
        shared_memory_per_block_optin: 166912 shared_memory_per_core: 167936""",
    9.0: """cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
        shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472""",
}
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA GPU"
dnn_version_info {{ major: 9 minor: 30 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  {generation}
  device_memory_size: {memory} memory_bandwidth: {bandwidth}
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.30.0"
  compile_time_toolkit_version: "13.0.0" cub_version: "3.1.2"
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}}
"""


def create_devices(spec: AcceleratorSpec, device_count: int) -> list[jax.Device]:
    """Returns compile-only devices, in hosts of at most eight."""
    if spec.platform.backend != "gpu":
        raise UserError("--compile needs an NVIDIA --target, such as 8xH100; got a TPU.")
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        raise UserError("--compile needs XLA's GPU compiler; install the `cuda` extra.")
    target_config = _TARGET_CONFIG.format(
        generation=_GENERATIONS[spec.platform.compute_capability],
        memory=int(spec.memory_bytes),
        bandwidth=int(spec.memory_bandwidth),
    )
    jax.devices()  # Registers the CUDA plugin.
    per_host = max(count for count in range(1, _GPUS_PER_HOST + 1) if device_count % count == 0)
    topology = f"1x{device_count // per_host}x{per_host}"
    return topologies.get_topology_desc(
        "", "cuda", target_config=target_config, topology=topology
    ).devices


def compile_function(jitted: jax.stages.Wrapped, *arguments: object) -> jax.stages.Compiled:
    """Compiles `jitted`, whose shardings or `arguments` must be on `create_devices`' devices."""
    # cuDNN builds attention plans through the driver, so those calls get a name that XLA does not
    # know. JAX's checks of their shapes and shardings still run. There is no public API for this.
    targets = fused_attention_stablehlo._custom_name_maps
    renamed = {key: name.replace("__cudnn$", MOCK_PREFIX) for key, name in targets.items()}
    with mock.patch.dict(targets, renamed):
        return jitted.lower(*arguments).compile(_OPTIONS)
