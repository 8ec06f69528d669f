"""Builds the JAX system and the PyTorch baselines from the same configs, weights and inputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from nighthaze_jax.benchmark import timing
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.benchmark.timing import Options
from nighthaze_jax.config.loading import load_config
from nighthaze_jax.image_io.arrays import quantize_to_dtype, resize_array
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes
from nighthaze_jax.models.architectures import get_architecture, init_params
from nighthaze_jax.planning.costs import count_flops
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import detect_platform
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh, shard_tree
from nighthaze_jax.training.stage import PyTree, Stage
from nighthaze_jax.weights.model_file import Model

_CHECKED_STEP_COUNT = 2  # The second step's loss also verifies the optimizer's update.


class JaxStepRunner:
    """Runs a stage's compiled step as the training loop does, including the batch transfer.

    Attributes:
        state: The current `TrainState`.
    """

    def __init__(
        self, stage: Stage, initial_params: PyTree, frozen: PyTree, device_count: int = 1
    ) -> None:
        """`device_count` defaults to 1, because the PyTorch baselines use one device."""
        self._compiled = CompiledStage(stage, make_mesh(stage.config, jax.devices()[:device_count]))
        self._frozen = shard_tree(frozen, self._compiled.replicated_sharding)
        self._snapshot_index = 0
        self.state = self._compiled.init(initial_params)

    def __call__(self, batch: dict[str, np.ndarray], relabel: bool = False) -> dict[str, Any]:
        """Takes one step and waits for its metrics. `relabel` invalidates cached pseudo labels."""
        self._snapshot_index += relabel
        self._batch = self._compiled.shard_batch(self.state, batch, self._snapshot_index)
        self.state, metrics = self._compiled.step(self.state, self._frozen, self._batch)
        return jax.block_until_ready(metrics)

    def count_step_flops(self) -> int:
        """Returns the FLOPs of the last step, excluding pseudo labeling."""
        traced = self._compiled.step.trace(self.state, self._frozen, self._batch)
        return count_flops(traced.jaxpr.jaxpr)


def count_function_flops(function: Callable[..., object], *arguments: object) -> int:
    """Returns the matmul and convolution FLOPs of `function(*arguments)`, by tracing it."""
    return count_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def load_paper_config(
    stage: str, options: Options, batch_size: int, overrides: dict[str, Any]
) -> ConfigDict:
    """Loads the `paper` variant of `stage` with a constant learning rate, as in the baselines."""
    constant_rate = {"optimizer.warmup_fraction": 0.0, "optimizer.decay": "none"}
    execution = {"batch_size": batch_size, "precision": options.precision}
    return load_config(f"{stage}:paper", constant_rate | execution | overrides)


def build_baselines[Result](
    options: Options, build_baseline: Callable[[TorchMode], Callable[..., Result]]
) -> dict[str, Callable[..., Result]]:
    """Returns `build_baseline(mode)` by system name for each mode in `options.baselines`.

    Each returned function applies its mode's global PyTorch settings during the call.
    """

    def run_in_mode(mode: TorchMode, function: Callable[..., Result], *arguments: object) -> Result:
        with mode.apply_global_settings():
            return function(*arguments)

    platform = detect_platform()
    device = "cuda" if platform.is_accelerator else "cpu"
    bfloat16 = ExecutionSettings(platform, options.precision).dtype == "bfloat16"
    modes = {name: TorchMode(name == "tuned", device, bfloat16) for name in options.baselines}
    return {
        f"pytorch_{name}": functools.partial(run_in_mode, mode, build_baseline(mode))
        for name, mode in modes.items()
    }


def bind_arguments[Result](
    systems: Mapping[str, Callable[..., Result]], *arguments: object
) -> dict[str, Callable[[], Result]]:
    """Binds `arguments` to every system's function."""
    return {name: functools.partial(system, *arguments) for name, system in systems.items()}


def check_steps(
    systems: Mapping[str, Callable[[int], dict[str, Any]]],
    metric_names: list[str],
    options: Options,
) -> dict[str, float]:
    """Checks that the systems agree on `metric_names` over their first two training steps.

    Args:
        systems: By system name, a function from a step index to that step's metrics.
        metric_names: The scalar metrics to compare.
        options: Determines the tolerance.

    Returns:
        Each system's time in seconds, including compilation.
    """

    def run_steps(take_step: Callable[[int], dict[str, Any]]) -> dict[str, float]:
        history = [take_step(step) for step in range(_CHECKED_STEP_COUNT)]
        return {
            f"{name} of step {step}": float(metrics[name])
            for step, metrics in enumerate(history, 1)
            for name in metric_names
        }

    runs = {name: functools.partial(run_steps, system) for name, system in systems.items()}
    return timing.check_outputs_match(runs, get_tolerance(options))


def get_tolerance(options: Options) -> float:
    """Returns the relative tolerance, which is looser where bfloat16 or TF32 may be in use."""
    platform = detect_platform()
    is_float32 = ExecutionSettings(platform, options.precision).dtype == "float32"
    return 1e-4 if is_float32 and not platform.is_accelerator else 2e-2


def make_random_model(module: nn.Module | str, window: int, seed: int = 0) -> Model:
    """Returns `module`, or the architecture of that name, with seeded parameters on the host."""
    module = get_architecture(module) if isinstance(module, str) else module
    init = jax.jit(
        functools.partial(init_params, module, window=window),
        compiler_options={"xla_backend_optimization_level": 0},  # Compile time dominates one call.
    )
    return Model(module, jax.device_get(init(jax.random.key(seed))), window, window)


def make_hazy_image(height: int, width: int) -> np.ndarray:
    """Returns a hazy synthetic night scene, uint8 [height, width, 3]."""
    scene = resize_array(NightScenes(1, 384, seed=0)[0], height, width)
    # Without sensor noise, the image's JPEG would decode unrealistically fast.
    noise = np.random.default_rng(0).standard_normal((height, width, 1), np.float32)
    return quantize_to_dtype(scene * np.float32(0.6) + 80 + 3 * noise, np.uint8)
