"""Applying a model to images of any size, dtype and channel count."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import (
    compute_luma,
    convert_to_rgb,
    downscale_to_float,
    drop_alpha,
    get_downscaled_size,
    get_white_level,
    normalize_to_float,
    quantize_to_dtype,
    resize_array,
)
from nighthaze_jax.inference.guided_upsampling import upsample_guided
from nighthaze_jax.inference.input_validation import validate_image_array
from nighthaze_jax.inference.presets import PRESET_NAMES, QUARTER_SHIFTS, REFERENCE_PRESET
from nighthaze_jax.inference.tiling import Predict, TileLayout, predict_tiled
from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.models.inference_defaults import get_inference_defaults
from nighthaze_jax.runtime.compile_cache import enable_compile_cache
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform, detect_platform
from nighthaze_jax.weights.model_file import Model, load_model

_REFERENCE_SIZE, _REFERENCE_STRIDE = 512, 4


def load(
    model: str | os.PathLike[str] = "night",
    *,
    strength: float = 1.0,
    preset: str | None = None,
    working_size: int | None = None,
    precision: str = "auto",
    module: nn.Module | None = None,
    rounds: int | None = None,
    uncertainty: bool = False,
) -> Dehazer:
    """Loads a model as a function of images.

    Args:
        model: A shipped model's name, a model file or a workdir.
        strength: From 0, which returns the input, to 1 for the model's full effect.
        preset: `fast`, `balanced`, `fine` or `dense` tiling, or the authors' `reference`
            procedure. The module declares the default.
        working_size: The short side that larger images are downscaled to for the model. It
            defaults to that of the training images, and 0 disables downscaling.
        precision: `auto`, `float32` or `bfloat16`.
        module: The custom Linen module, if the model was trained with one.
        rounds: The number of feedback rounds of a fog model. It defaults to that of training.
        uncertainty: Whether to return a fog model's uncertainty as a grayscale image, instead of
            the restored image.
    """
    enable_compile_cache()
    loaded = load_model(model, module)
    defaults = get_inference_defaults(loaded.module)
    if not defaults.can_dehaze:
        raise UserError(
            f"{model} holds a {type(loaded.module).__name__}, which does not restore images; "
            "give the model.safetensors of its workdir."
        )
    if uncertainty and not defaults.has_uncertainty:
        raise UserError(f"uncertainty=True is unsupported: {model} contains no fog model.")
    if rounds is not None:
        _validate_rounds(rounds, defaults.max_rounds, str(model))
        loaded = dataclasses.replace(loaded, module=loaded.module.clone(rounds=rounds))
    return Dehazer(loaded, preset, working_size, precision, uncertainty, strength)


class Dehazer:
    """Downscales images, predicts them in tiles, and applies the change at full resolution.

    `load` describes the arguments. `platform` defaults to that of JAX's default device.

    Attributes:
        working_size: The short side that larger images are downscaled to, or 0.
        layout: The windows that cover a downscaled image.
        batch_size: The number of windows per call of the model.
        predict_windows: The jitted model, of (params, windows [batch_size, window, window, 3]).
    """

    def __init__(
        self,
        model: Model,
        preset: str | None = None,
        working_size: int | None = None,
        precision: str = "auto",
        uncertainty: bool = False,
        strength: float = 1.0,
        platform: Platform | None = None,
    ) -> None:
        _validate_options(preset, working_size, strength)
        defaults = get_inference_defaults(model.module)
        self._params = model.params
        self._strength = np.float32(strength)
        self._is_reference = preset == REFERENCE_PRESET
        self._is_grayscale = defaults.grayscale_output
        self._returns_uncertainty = uncertainty

        self.working_size = model.photo_size if working_size is None else working_size
        single_row = defaults.single_row_suffices and 0 < self.working_size <= model.window
        preset = preset or ("fast" if single_row else defaults.preset)
        self.layout = _make_layout(preset, model, single_row)

        if self._is_reference and precision == "auto":
            precision = "float32"
        execution = ExecutionSettings(platform or detect_platform(), precision)
        # These sizes divide the window count of most images, which minimizes batch padding.
        cpu_batch_size = 3 if single_row or model.photo_size >= 2 * model.window else 4
        self.batch_size = 36 if execution.platform.is_accelerator else cpu_batch_size
        module = execution.configure_module(model.module)
        apply_fn = make_apply_fn(module, "predict_uncertainty" if uncertainty else "__call__")
        self.predict_windows = jax.jit(
            execution.with_matmul_precision(apply_fn),
            compiler_options=execution.get_compiler_options(module),
        )

    @functools.cached_property
    def predict(self) -> Predict:
        """`predict_windows` bound to the parameters, which are transferred on first use."""
        return functools.partial(self.predict_windows, jax.device_put(self._params))

    def __call__(self, images: Any) -> Any:
        """Restores an image [h, w] or [h, w, channels], a batch [n, h, w, channels], or a list.

        Pixels are uint8, uint16 or floats in [0, 1]. The result has the same shape and dtype, and
        an alpha channel is unchanged.
        """
        is_list = isinstance(images, list | tuple)
        is_batch = getattr(images, "ndim", None) == 4
        inputs = list(images) if is_list or is_batch else [images]
        arrays = [validate_image_array(image) for image in inputs]
        tagged = zip((image.ndim for image in inputs), arrays, strict=True)
        results = [
            get_result()[..., 0] if ndim == 2 else get_result()
            for ndim, get_result in self.restore_stream(tagged)
        ]
        if is_batch:
            return np.stack(results) if results else np.array(images)
        return results if is_list else results[0]

    def restore_stream[Tag](
        self, images: Iterable[tuple[Tag, np.ndarray]]
    ) -> Iterator[tuple[Tag, Callable[[], np.ndarray]]]:
        """Restores tagged images [h, w, channels] in order, with only a few in memory at a time.

        Yields:
            Each tag, and a function that returns the result. The function does the work at full
            resolution, and any thread may call it.
        """
        pending: collections.deque[tuple[Tag, np.ndarray, np.ndarray]] = collections.deque()

        def generate_model_inputs() -> Iterator[np.ndarray]:
            for tag, image in images:
                model_input = self._preprocess_image(image)
                pending.append((tag, image, model_input))
                yield model_input

        model_inputs = generate_model_inputs()
        for accumulator in predict_tiled(self.predict, model_inputs, self.layout, self.batch_size):
            tag, image, model_input = pending.popleft()
            output = accumulator.mean
            yield tag, functools.partial(self._postprocess_output, image, model_input, output)

    def _preprocess_image(self, image: np.ndarray) -> np.ndarray:
        if self._is_reference:
            return normalize_to_float(convert_to_rgb(_resize_nearest(image, _REFERENCE_SIZE)))
        size = get_downscaled_size(image, self.working_size)
        return convert_to_rgb(downscale_to_float(drop_alpha(image), *size))

    def _postprocess_output(
        self, image: np.ndarray, model_input: np.ndarray, output: np.ndarray
    ) -> np.ndarray:
        if self._is_reference:
            image = _resize_nearest(image, _REFERENCE_SIZE)
        elif (model_input[..., 1:] == model_input[..., :1]).all():  # Grayscale stays grayscale.
            output = convert_to_rgb(compute_luma(output))
        if self._strength < 1 and not self._returns_uncertainty:
            output = model_input + self._strength * (output - model_input)

        if self._returns_uncertainty:
            theta = quantize_to_dtype(output[..., :1] * get_white_level(image.dtype), image.dtype)
            result = convert_to_rgb(resize_array(theta, *image.shape[:2]))
        elif self._is_grayscale:
            input_luma = convert_to_rgb(compute_luma(model_input))
            result = upsample_guided(_convert_to_grayscale(image), input_luma, output)
        else:
            result = upsample_guided(convert_to_rgb(image), model_input, output)

        if image.shape[2] == 3:
            return result
        color_count = drop_alpha(image).shape[2]
        return np.concatenate([result[..., :color_count], image[..., color_count:]], axis=2)


def _validate_rounds(rounds: int, max_rounds: int | None, model_name: str) -> None:
    if max_rounds is None:
        raise UserError(f"rounds={rounds} is unsupported: {model_name} contains no fog model.")
    if rounds in range(max_rounds + 1):
        return
    if max_rounds:
        raise UserError(f"rounds={rounds} is out of range; give 0 to {max_rounds}.")
    raise UserError(f"rounds must be 0, got {rounds}: {model_name} was trained without feedback.")


def _validate_options(preset: str | None, working_size: int | None, strength: float) -> None:
    if not 0 <= strength <= 1:
        raise UserError(f"strength must be from 0 to 1, got {strength}.")
    if working_size is not None and working_size < 0:
        raise UserError(f"working_size must be >= 0, got {working_size}.")
    if working_size is not None and preset == REFERENCE_PRESET:
        raise UserError(
            f"working_size={working_size} cannot be combined with preset={preset!r}, which always "
            f"uses {_REFERENCE_SIZE}x{_REFERENCE_SIZE}."
        )


def _make_layout(preset: str, model: Model, single_row: bool) -> TileLayout:
    if preset not in PRESET_NAMES:
        raise UserError(f"preset must be one of {', '.join(PRESET_NAMES)}, got {preset!r}.")
    if preset not in QUARTER_SHIFTS:
        return TileLayout(
            model.window,
            _REFERENCE_STRIDE,
            feather=False,
            repeat_last=preset == REFERENCE_PRESET,
            grid=_REFERENCE_STRIDE,
        )
    patch_size = min(getattr(model.module, "size_multiple", 16), model.window // 2)
    shifts = tuple((y * patch_size // 4, x * patch_size // 4) for y, x in QUARTER_SHIFTS[preset])
    stride = max(model.window // 4, patch_size) if single_row else model.window * 5 // 7
    return TileLayout(model.window, stride, grid=patch_size, shifts=shifts)


def _convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    return convert_to_rgb(quantize_to_dtype(compute_luma(convert_to_rgb(image)), image.dtype))


def _resize_nearest(image: np.ndarray, size: int) -> np.ndarray:
    """Resizes to `size` x `size` by sampling at pixel centers, as the authors' script does."""
    rows, columns = ((2 * np.arange(size) + 1) * side // (2 * size) for side in image.shape[:2])
    return image[np.ix_(rows, columns)]
