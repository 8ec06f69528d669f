"""Benchmarks the training steps of the RGB fog stages, with seeded random weights."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from nighthaze_jax.benchmark import harness, timing
from nighthaze_jax.benchmark.baselines.fog_step import TorchFogTrainer
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Options, Row
from nighthaze_jax.fog.networks import Networks
from nighthaze_jax.fog.stage import FogFeedback, FogRgb, FrozenNetworks
from nighthaze_jax.fog.structure import RANDOM_DINO, make_key_extractor
from nighthaze_jax.input_pipeline.synthetic.day_scenes import DayScenes
from nighthaze_jax.models.architectures import get_architecture
from nighthaze_jax.models.dino import DinoKeys
from nighthaze_jax.runtime.platforms import detect_platform

_STAGE_CLASSES = {"fog_rgb": FogRgb, "fog_feedback": FogFeedback}


def time_fog_step(stage_name: str, options: Options) -> Iterator[Row]:
    """Checks that JAX and PyTorch compute the same losses, and yields each one's step time."""
    batch_size = options.batch_size or (4 if detect_platform().is_accelerator else 1)
    crop_size, dino_input_size = (256, 224) if options.paper_sizes else (128, 112)
    overrides = {"data.crop": crop_size, "structure.size": dino_input_size}
    config = harness.load_paper_config(stage_name, options, batch_size, overrides)

    grayscale_module = get_architecture(options.fog_model).clone(grey=True)
    grayscale_model = harness.make_random_model(grayscale_module, crop_size, seed=1)
    dino_module = DinoKeys() if options.fog_model == "fog" else RANDOM_DINO
    dino_model = harness.make_random_model(dino_module, dino_input_size)
    stage = _STAGE_CLASSES[stage_name](config, Networks(grayscale_model, grayscale_model))
    frozen = FrozenNetworks(
        stage.get_grayscale_network(),
        make_key_extractor(dino_module, dino_model.params, dino_input_size, stage.execution),
    )
    jax_runner = harness.JaxStepRunner(stage, None, frozen)
    initial_params = jax.tree.map(np.array, jax_runner.state.learner.params)
    batch = _make_batch(batch_size, crop_size)

    def make_torch_step(mode: TorchMode) -> Callable[..., dict[str, Any]]:
        trainer = TorchFogTrainer(stage, initial_params, grayscale_model, dino_model, mode)
        return lambda *_: {name: float(value) for name, value in trainer(batch).items()}

    systems = {JAX_SYSTEM: lambda *_: jax_runner(batch)} | harness.build_baselines(
        options, make_torch_step
    )
    warmup_seconds = harness.check_steps(systems, ["loss", "discriminator"], options)
    yield from timing.time_systems(
        f"{stage_name}_step",
        systems,
        options,
        warmup_seconds,
        images=2 * batch_size,
        model=options.fog_model,
        crop=crop_size,
        flops=jax_runner.count_step_flops(),
    )


def _make_batch(batch_size: int, crop_size: int) -> dict[str, np.ndarray]:
    """Returns `batch_size` pairs and `batch_size` unpaired foggy images, as uint8."""
    scenes = DayScenes(2 * batch_size, crop_size, seed=0)
    clear = np.stack([scenes[i][:, :crop_size, :3] for i in range(len(scenes))]).astype(np.uint8)
    foggy = clear // 3 + 150
    pairs = np.concatenate([foggy, clear], axis=3)
    return {"pairs": pairs[:batch_size], "hazy": foggy[batch_size:]}
