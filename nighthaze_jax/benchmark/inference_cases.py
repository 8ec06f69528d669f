"""Inference and CLIP-IQA on full images, timed from the host input to the host output."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from nighthaze_jax.benchmark import harness, timing
from nighthaze_jax.benchmark.baselines import dark_channel, fog_networks, vit
from nighthaze_jax.benchmark.baselines.clip_iqa import ClipIqa
from nighthaze_jax.benchmark.baselines.torch_mode import TorchMode
from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Options, Row
from nighthaze_jax.image_io.arrays import get_downscaled_size, normalize_to_float
from nighthaze_jax.inference import dehazer
from nighthaze_jax.inference.tiling import TileAccumulator
from nighthaze_jax.metrics.clip_iqa import (
    compute_clip_iqa,
    init_random_clip_iqa,
    make_clip_iqa_scorer,
)
from nighthaze_jax.metrics.haze import compute_dark_channel
from nighthaze_jax.models.architectures import get_architecture, make_apply_fn
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.runtime.platforms import detect_platform
from nighthaze_jax.weights.model_file import Model

_SIZES_BY_SUFFIX = {"": (512, 512), "_12mp": (3000, 4000)}

_TorchNetwork = Callable[[torch.Tensor], torch.Tensor]


def time_vit_inference(options: Options) -> Iterator[Row]:
    """Times tiled inference with the ViT, and on an accelerator also the `dense` preset."""
    model = dataclasses.replace(harness.make_random_model(options.model, 224), photo_size=512)

    def build_network(mode: TorchMode) -> _TorchNetwork:
        assert isinstance(model.module, Mae)
        network = vit.convert_from_jax(model.module, model.params, model.window, mode.tuned)
        return mode.compile_function(network.to(mode.device).eval(), frozen=True)

    is_accelerator = detect_platform().is_accelerator
    preset = "fine" if is_accelerator else "fast"
    yield from _time_tiled_inference("vit_inference", model, preset, build_network, options)
    if is_accelerator:  # A separate case, because a sparser preset does less work.
        dense = dehazer.Dehazer(model, "dense", precision=options.precision)
        runs = harness.bind_arguments({JAX_SYSTEM: dense}, harness.make_hazy_image(512, 512))
        note = "stride 4, as in the authors' code"
        yield from timing.time_systems(
            "vit_inference_dense", runs, options, None, images=1, note=note
        )


def time_fog_inference(options: Options) -> Iterator[Row]:
    """Times tiled inference with the fog network and two feedback rounds."""
    module = get_architecture(options.fog_model).clone(rounds=2)
    window = 256 if options.paper_sizes else 128
    model = dataclasses.replace(harness.make_random_model(module, window), photo_size=2 * window)

    def build_network(mode: TorchMode) -> _TorchNetwork:
        assert isinstance(module, FogNetwork)
        network = fog_networks.load_flax_params(fog_networks.FogNetwork(module), model.params)
        forward = mode.compile_function(mode.move_to_device(network).eval(), frozen=True)
        return lambda images: forward(images)[1][0]

    yield from _time_tiled_inference("fog_inference", model, "fast", build_network, options)


def time_compact_inference(options: Options) -> Iterator[Row]:
    """Times the shipped `night` model against the dark channel prior in OpenCV."""
    baselines = {"opencv": dark_channel.dehaze_image} if options.baselines else {}
    for case, size, preset in (
        ("compact_small", (600, 800), None),
        ("compact_12mp", (3000, 4000), None),
        ("compact_12mp_balanced", (3000, 4000), "balanced"),
    ):
        jax_dehazer = dehazer.load(preset=preset, precision=options.precision)
        systems: dict[str, Callable[..., Any]] = {JAX_SYSTEM: jax_dehazer, **baselines}
        image = harness.make_hazy_image(*size)
        checks = {
            name: functools.partial(_check_haze_is_reduced, name, system, image)
            for name, system in systems.items()
        }
        warmup_seconds = timing.check_outputs_match(checks, 0)
        runs = harness.bind_arguments(systems, image)
        yield from timing.time_systems(case, runs, options, warmup_seconds, images=1)


def time_clip_iqa(options: Options) -> Iterator[Row]:
    """Times CLIP-IQA on a 512x768 image, always in float32, as the gate and `evaluate` run it."""
    params, image = init_random_clip_iqa(), normalize_to_float(harness.make_hazy_image(512, 768))

    def build_baseline(mode: TorchMode) -> Callable[[np.ndarray], float]:
        metric = mode.compile_function(mode.move_to_device(ClipIqa(params)).eval(), frozen=True)
        return torch.no_grad()(lambda image: float(metric(mode.to_image_tensor(image[None]))))

    systems = {JAX_SYSTEM: make_clip_iqa_scorer(params)} | harness.build_baselines(
        options, build_baseline
    )
    runs = harness.bind_arguments(systems, image)
    warmup_seconds = timing.check_outputs_match(
        _label_outputs("the score", runs), harness.get_tolerance(options)
    )
    flop_count = harness.count_function_flops(compute_clip_iqa, params, image[None])
    yield from timing.time_systems(
        "clipiqa", runs, options, warmup_seconds, images=1, flops=flop_count
    )


def _time_tiled_inference(
    case: str,
    model: Model,
    preset: str,
    build_network: Callable[[TorchMode], _TorchNetwork],
    options: Options,
) -> Iterator[Row]:
    """All systems use the same tiling and blending, and differ only in the network."""

    def build_baseline(mode: TorchMode) -> dehazer.Dehazer:
        torch_dehazer, network = dehazer.Dehazer(model, preset), build_network(mode)

        @torch.no_grad()
        def predict_windows(windows: np.ndarray) -> Any:
            with mode.autocast():
                restored = network(mode.to_image_tensor(windows))
            return restored.float().permute(0, 2, 3, 1).cpu().numpy()

        torch_dehazer.predict = predict_windows
        return torch_dehazer

    jax_dehazer = dehazer.Dehazer(model, preset, precision=options.precision)
    systems = {JAX_SYSTEM: jax_dehazer} | harness.build_baselines(options, build_baseline)
    apply_fn = make_apply_fn(model.module)
    for suffix, size in _SIZES_BY_SUFFIX.items():
        image = harness.make_hazy_image(*size)
        if not suffix:  # One check suffices, because both sizes run the same network.
            float_runs = harness.bind_arguments(systems, normalize_to_float(image))
            checks = _label_outputs("the output image", float_runs)
            warmup_seconds = timing.check_outputs_match(checks, 2 * harness.get_tolerance(options))
        working_image = np.empty((*get_downscaled_size(image, model.photo_size), 1))
        accumulator = TileAccumulator(working_image, jax_dehazer.layout, with_variance=False)
        window_count = accumulator.remaining_count
        windows = jax.ShapeDtypeStruct((window_count, model.window, model.window, 3), np.float32)
        flop_count = harness.count_function_flops(apply_fn, model.params, windows)
        details = {"images": 1, "windows": window_count, "flops": flop_count}
        runs = harness.bind_arguments(systems, image)
        yield from timing.time_systems(case + suffix, runs, options, warmup_seconds, **details)


def _check_haze_is_reduced(
    name: str, system: Callable[..., Any], image: np.ndarray
) -> dict[str, Any]:
    """Returns no outputs to compare, because different methods do not produce the same image."""
    before, after = (
        compute_dark_channel(normalize_to_float(pixels[::8, ::8]))
        for pixels in (image, system(image))
    )
    if not after < before:
        raise timing.MismatchError(
            f"{name} must lower the mean dark channel from {before:.2f}, got {after:.2f}."
        )
    return {}


def _label_outputs(label: str, runs: timing.Runs) -> dict[str, Callable[[], dict[str, Any]]]:
    """Wraps each run to return `{label: output}`."""
    return {name: functools.partial(lambda run: {label: run()}, run) for name, run in runs.items()}
