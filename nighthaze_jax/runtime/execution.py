"""Execution settings: dtype, matmul precision, attention kernel and compiler options."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.platforms import Platform

# Module fields that change how a function is computed. Model files do not store them.
MODULE_FIELDS = ("dtype", "fused_attention", "token_multiple", "remat")
_PRECISIONS = ("auto", "float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class ExecutionSettings:
    """How modules run on `platform`. Nothing here queries a device.

    Attributes:
        platform: The target.
        precision: `auto`, `float32` or `bfloat16`. Parameters are always float32.
        remat: Whether the backward pass recomputes each block's activations.
    """

    platform: Platform
    precision: str = "auto"
    remat: bool = False

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            raise UserError(f"precision is {self.precision!r}; use auto, float32 or bfloat16.")

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of activations and of matmul operands."""
        if self.precision != "auto":
            return jnp.dtype(self.precision)
        return jnp.dtype("bfloat16" if self.platform.has_fast_bfloat16 else "float32")

    @property
    def fused_attention(self) -> bool:
        """Whether attention uses cuDNN, which has no float32 kernel."""
        return self.dtype == jnp.bfloat16 and self.platform.has_cudnn_attention

    def configure_module[Module: nn.Module](self, module: Module) -> Module:
        """Returns a clone with those of `MODULE_FIELDS` set that the module declares."""
        # JAX's cuDNN attention rejects an odd sequence length under `grad`. Every platform pads
        # in bfloat16, so that a CPU exercises the masking that a GPU depends on.
        token_multiple = 2 if self.dtype == jnp.bfloat16 else 1
        values = self.dtype, self.fused_attention, token_multiple, self.remat
        settings: dict[str, Any] = dict(zip(MODULE_FIELDS, values, strict=True))
        declared = settings.keys() & {field.name for field in dataclasses.fields(module)}
        return module.clone(**{name: settings[name] for name in declared})

    def with_matmul_precision[**Args, Result](
        self, function: Callable[Args, Result]
    ) -> Callable[Args, Result]:
        """Returns `function`, traced with true float32 matmuls if `dtype` is float32.

        By default, a TPU rounds float32 operands to bfloat16, and a GPU to TF32.
        """
        if self.dtype != jnp.float32:
            return function

        @functools.wraps(function)
        def call_with_precision(*args: Args.args, **kwargs: Args.kwargs) -> Result:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        return call_with_precision

    def get_compiler_options(self, module: nn.Module) -> dict[str, Any]:
        """Returns XLA options for a program whose time is dominated by `module`."""
        is_dense = getattr(module, "mostly_dense", False)
        if self.platform.is_accelerator or not is_dense or self.dtype != jnp.float32:
            return {}
        # Eigen's kernel is faster than YNNPACK's at large float32 matmuls, and slower at others.
        return {
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }
