"""The execution modes of the PyTorch baselines: `published` and `tuned`."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class TorchMode:
    """How a PyTorch baseline executes.

    Attributes:
        tuned: Whether to use `torch.compile`, fused kernels and the channels-last layout.
            Otherwise the baseline runs eagerly in float32.
        device: `cpu` or `cuda`.
        bfloat16: Whether the tuned mode autocasts to bfloat16.
    """

    tuned: bool
    device: str
    bfloat16: bool

    def apply_global_settings(self) -> contextlib.ExitStack:
        """Applies process-wide flags until the returned context exits, since modes alternate."""
        stack, cudnn = contextlib.ExitStack(), torch.backends.cudnn
        stack.callback(torch.set_float32_matmul_precision, "highest")
        stack.callback(setattr, cudnn, "benchmark", False)
        cudnn.benchmark = self.tuned
        if self.tuned and self.device == "cuda":
            torch.set_float32_matmul_precision("high")
        # Beyond recompile_limit input shapes, Dynamo silently falls back to eager execution.
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        return stack

    def compile_function[Function: Callable[..., Any]](
        self, function: Function, frozen: bool = False
    ) -> Function:
        """Compiles `function` if tuned. `frozen` lets Inductor fold and repack its weights."""
        if not self.tuned:
            return function
        return torch.compile(function, dynamic=False, options={"freezing": frozen})  # type: ignore[return-value]

    def compile_random[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Like `compile`, except on a CPU, where compiled RNG kernels are slower than eager."""
        return function if self.device == "cpu" else self.compile_function(function)

    def compile_model[Module: nn.Module](
        self, model: Module, *block_types: type[nn.Module]
    ) -> Module:
        """If tuned, compiles the submodules of `block_types` in place (regional compilation)."""
        for submodule in model.modules():
            if self.tuned and isinstance(submodule, block_types):
                submodule.compile(dynamic=False)
        return model

    def autocast(self) -> torch.autocast:
        """Returns a bfloat16 autocast context, enabled only if `tuned` and `bfloat16`."""
        return torch.autocast(self.device, torch.bfloat16, enabled=self.tuned and self.bfloat16)

    def move_to_device[Module: nn.Module](self, module: Module) -> Module:
        """Moves `module` to the device, with channels-last convolution weights if tuned."""
        layout = torch.channels_last if self.tuned else torch.contiguous_format
        return nn.utils.convert_conv2d_weight_memory_format(module.to(self.device), layout)

    def make_adam(self, weights: list[Tensor], config: ConfigDict) -> torch.optim.Adam:
        """Returns Adam with `learning_rate`, `b1` and `b2` from `config`, fused if tuned."""
        betas = config.b1, config.b2
        return torch.optim.Adam(weights, config.learning_rate, betas, fused=self.tuned or None)

    def clip_gradients(self, weights: list[Tensor], max_norm: float) -> None:
        """Clips the gradients of `weights` in place to a global L2 norm of `max_norm`."""
        nn.utils.clip_grad_norm_(weights, max_norm, foreach=self.tuned or None)

    def to_tensor(self, array: Any) -> Tensor:
        """Copies a NumPy or JAX array to the device."""
        return torch.tensor(np.asarray(array), device=self.device)

    def to_image_tensor(self, array: np.ndarray) -> Tensor:
        """Copies images [n, h, w, c] to the device as [n, c, h, w], channels-last if tuned."""
        images = self.to_tensor(array).permute(0, 3, 1, 2)
        return images if self.tuned else images.contiguous()
