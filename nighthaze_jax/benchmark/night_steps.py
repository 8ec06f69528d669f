"""Benchmark cases for the NightHaze training steps, on random weights and procedural scenes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from nighthaze_jax.benchmark import harness, timing
from nighthaze_jax.benchmark.baselines import augmentation as torch_augmentation
from nighthaze_jax.benchmark.baselines import steps
from nighthaze_jax.benchmark.baselines.augmentation import BatchedParams
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Options, Row
from nighthaze_jax.config.loading import load_config
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes
from nighthaze_jax.metrics.clip_iqa import compute_clip_iqa, init_random_clip_iqa
from nighthaze_jax.night.augmentation import (
    AugmentationConfig,
    AugmentationParams,
    degrade_image,
    sample_params,
)
from nighthaze_jax.night.light_maps import generate_light_maps
from nighthaze_jax.night.prior import Prior, split_pair_key
from nighthaze_jax.night.refine import FrozenInputs, Refine
from nighthaze_jax.runtime.platforms import detect_platform
from nighthaze_jax.training.compiled_stage import get_step_key
from nighthaze_jax.weights.model_file import Model

_WINDOW_SIZE = 224
_PAPER_IMAGE_COUNT = 440  # The size of RealNightHaze.
_SCENE_COUNT = 8


def time_prior_step(options: Options) -> Iterator[Row]:
    """Times one step of the prior stage."""
    batch_size, light_maps = _get_prior_batch_size(options), generate_light_maps()
    stage, model, pixels = _create_prior_inputs(options, batch_size)
    jax_runner = harness.JaxStepRunner(stage, model.params, light_maps)

    def build_baseline(mode: TorchMode) -> Callable[..., dict[str, float]]:
        trainer = steps.TorchPriorTrainer(stage, model, light_maps, mode)

        def run_step(checked_step: int | None = None) -> dict[str, float]:
            """Uses the random values of the JAX step `checked_step`, if given."""
            if checked_step is None:
                return _fetch_metrics(trainer.run_step(pixels))
            example_keys = _get_example_keys(stage, checked_step)
            keys = jax.vmap(split_pair_key)(example_keys).degrade
            params = _sample_torch_params(keys, light_maps, trainer.augmentation_config, mode)
            return _fetch_metrics(trainer.run_step(pixels, params))

        return run_step

    systems: dict[str, Callable[..., dict[str, Any]]] = {
        JAX_SYSTEM: lambda *_: jax_runner({"clear": pixels}),
        **harness.build_baselines(options, build_baseline),
    }
    warmup_seconds = harness.check_steps(systems, ["loss"], options)
    details = {"images": batch_size, "model": options.model, "flops": jax_runner.count_step_flops()}
    yield from timing.time_systems("prior_step", systems, options, warmup_seconds, **details)


def time_scaling(options: Options) -> Iterator[Row]:
    """Times the weak scaling of the prior step over 1, 2, 4, ... devices."""
    if jax.device_count() == 1:
        return
    single_device_seconds = 0.0
    for device_count in sorted({min(2**power, jax.device_count()) for power in range(16)}):
        batch_size = device_count * _get_prior_batch_size(options)
        stage, model, pixels = _create_prior_inputs(options, batch_size)
        jax_runner = harness.JaxStepRunner(stage, model.params, generate_light_maps(), device_count)
        run_step = functools.partial(jax_runner, {"clear": pixels})
        warmup_seconds = harness.check_steps(
            {JAX_SYSTEM: lambda _, run_step=run_step: run_step()}, [], options
        )
        (row,) = timing.time_systems(
            f"scaling_{device_count}",
            {JAX_SYSTEM: run_step},
            options,
            warmup_seconds,
            images=batch_size,
        )
        single_device_seconds = single_device_seconds or row["seconds"]
        yield row | {"note": f"{single_device_seconds / row['seconds']:.0%} of perfect scaling"}


def time_refine_step(options: Options) -> Iterator[Row]:
    """Times a refinement step with relabeling, with cached labels, and at the default mix."""
    batch_size = options.batch_size or (16 if detect_platform().is_accelerator else 1)
    overrides = {
        "labels.refresh_every": 1,
        "labels.stride": 4 if options.paper_sizes else 16,
        # Random weights give a high variance at every pixel, which would mask the whole loss.
        "labels.max_variance": 1e9,
        "gate.threshold": -1.0,
    }
    config = harness.load_paper_config("refine", options, batch_size, overrides)
    model, clip_params = (
        harness.make_random_model(options.model, _WINDOW_SIZE),
        init_random_clip_iqa(),
    )
    stage, light_maps = Refine(config, model), generate_light_maps()
    pixels = _make_scene_batch(batch_size, stage.image_size)
    frozen = FrozenInputs(light_maps, jax.tree_util.Partial(compute_clip_iqa, clip_params))
    jax_runner = harness.JaxStepRunner(stage, model.params, frozen)

    def build_baseline(mode: TorchMode) -> Callable[..., dict[str, float]]:
        trainer = steps.TorchRefineTrainer(stage, model, light_maps, mode, clip_params)

        def run_step(checked_step: int | None, relabel: bool = False) -> dict[str, float]:
            """Uses the random values of the JAX step `checked_step`, if given."""
            if checked_step is None:
                return _fetch_metrics(trainer.run_step(pixels, relabel))
            example_keys = _get_example_keys(stage, checked_step)
            offsets, keys = jax.vmap(stage.sample_crop_offset)(example_keys)
            params = _sample_torch_params(keys, light_maps, trainer.augmentation_config, mode)
            metrics = trainer.run_step(pixels, checked_step == 0, params, offsets.tolist())
            return _fetch_metrics(metrics)

        return run_step

    systems: dict[str, Callable[..., dict[str, Any]]] = {
        JAX_SYSTEM: lambda _, relabel=False: jax_runner({"hazy": pixels}, relabel),
        **harness.build_baselines(options, build_baseline),
    }
    warmup_seconds = harness.check_steps(systems, ["loss", "score_old", "score_new"], options)
    window_count = (config.labels.margin // config.labels.stride + 1) ** 2
    windows_shape = batch_size * window_count, _WINDOW_SIZE, _WINDOW_SIZE, 3
    windows = jax.ShapeDtypeStruct(windows_shape, np.float32)
    labeling_flops = harness.count_function_flops(stage.predict, model.params, windows)

    def time_case(case: str, relabel: bool) -> list[Row]:
        details = {
            "windows": relabel * window_count,
            "images": batch_size,
            "model": options.model,
            "flops": jax_runner.count_step_flops() + relabel * labeling_flops,
        }
        runs = harness.bind_arguments(systems, None, relabel)
        return timing.time_systems(case, runs, options, warmup_seconds, **details)

    yield from (literal_rows := time_case("refine_step", relabel=True))
    yield from (cached_rows := time_case("refine_step_cached", relabel=False))
    if options.paper_sizes:
        for literal_row, cached_row in zip(literal_rows, cached_rows, strict=True):
            yield _estimate_default_step(model, literal_row, cached_row)


def time_augmentation(options: Options) -> Iterator[Row]:
    """Times Eq. 1, including its random sampling, on a batch that is already on the device."""
    batch_size, config = options.batch_size or 128, AugmentationConfig()
    pixels, light_maps = _make_scene_batch(batch_size, _WINDOW_SIZE), generate_light_maps()
    keys = jax.random.split(jax.random.key(0), batch_size)
    jax_inputs = jax.device_put((keys, pixels, light_maps))

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def degrade_batch(key: jax.Array, image: jax.Array, light_maps: jax.Array) -> jax.Array:
        return degrade_image(key, image / 255, light_maps, config).image

    def build_baseline(mode: TorchMode) -> Callable[..., Any]:
        images, torch_light_maps = mode.to_image_tensor(pixels), mode.to_tensor(light_maps)
        sample_random_params = mode.compile_random(torch_augmentation.sample_params)

        @mode.compile_function
        def degrade_images(params: BatchedParams) -> torch.Tensor:
            return torch_augmentation.apply_degradation(images / 255, params, config.region_size)

        def run_augmentation(use_jax_params: bool) -> Any:
            if use_jax_params:
                params = _sample_torch_params(keys, light_maps, config, mode)
                return degrade_images(params).permute(0, 2, 3, 1).cpu().numpy()
            params = sample_random_params(batch_size, _WINDOW_SIZE, torch_light_maps, config)
            return degrade_images(params)[0, 0, 0, 0].item()  # Synchronizes with the device.

        return run_augmentation

    systems = {
        JAX_SYSTEM: lambda _: degrade_batch(*jax_inputs).block_until_ready(),
        **harness.build_baselines(options, build_baseline),
    }

    def warm_up_system(system: Callable[[bool], Any]) -> dict[str, Any]:
        system(False)
        return {"the degraded batch": system(True)}

    checks = {name: functools.partial(warm_up_system, system) for name, system in systems.items()}
    warmup_seconds = timing.check_outputs_match(checks, harness.get_tolerance(options))
    runs = harness.bind_arguments(systems, False)
    yield from timing.time_systems("augmentation", runs, options, warmup_seconds, images=batch_size)


def _get_prior_batch_size(options: Options) -> int:
    return options.batch_size or (128 if detect_platform().is_accelerator else 4)


def _create_prior_inputs(options: Options, batch_size: int) -> tuple[Prior, Model, np.ndarray]:
    """Returns the stage, a model with random weights, and a uint8 batch."""
    config = harness.load_paper_config("prior", options, batch_size, {"model.name": options.model})
    model = harness.make_random_model(options.model, _WINDOW_SIZE)
    return Prior(config), model, _make_scene_batch(batch_size, _WINDOW_SIZE)


def _estimate_default_step(model: Model, literal_row: Row, cached_row: Row) -> Row:
    """Averages the two step times, weighted by the cache miss rate of the paper's schedule."""
    stage = Refine(load_config("refine:paper"), model)
    miss_rate = _PAPER_IMAGE_COUNT / (stage.config.batch_size * stage.refresh_every)
    seconds = miss_rate * literal_row["seconds"] + (1 - miss_rate) * cached_row["seconds"]
    return {key: cached_row[key] for key in ("system", "images", "model")} | {
        "case": "refine_step_default",
        "seconds": seconds,
        "note": f"{miss_rate:.1%} literal steps and the rest cached, as with {_PAPER_IMAGE_COUNT} "
        f"images: {literal_row['seconds'] / seconds:.1f}x the literal step",
    }


def _make_scene_batch(batch_size: int, size: int) -> np.ndarray:
    """Returns uint8 [batch_size, size, size, 3], cycling through `_SCENE_COUNT` scenes."""
    scenes = NightScenes(_SCENE_COUNT, size, seed=0)
    return np.stack([scenes[index % _SCENE_COUNT][:, :size] for index in range(batch_size)])


def _fetch_metrics(metrics: dict[str, torch.Tensor]) -> dict[str, float]:
    """Copies `metrics` to the host, which waits for all queued device work."""
    return {name: float(value) for name, value in metrics.items()}


def _get_example_keys(stage: Prior | Refine, step: int) -> jax.Array:
    """Returns the per-example keys [batch_size] that `stage.step` derives at `step`."""
    return jax.random.split(get_step_key(stage.config.seed, step), stage.config.batch_size)


def _sample_torch_params(
    keys: jax.Array, light_maps: np.ndarray, config: AugmentationConfig, mode: TorchMode
) -> BatchedParams:
    """Returns the values that the JAX augmentation samples from `keys`, as float32 tensors."""
    params = _sample_jax_params(keys, light_maps, config)
    return {name: mode.to_tensor(value).float() for name, value in params._asdict().items()}


@functools.partial(jax.jit, static_argnames="config")
def _sample_jax_params(
    keys: jax.Array, light_maps: jax.Array, config: AugmentationConfig
) -> AugmentationParams:
    return jax.vmap(lambda key: sample_params(key, _WINDOW_SIZE, light_maps, config))(keys)
