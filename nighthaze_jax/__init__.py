"""NightHaze in JAX: `load` returns a dehazer, and `train` runs a config from `load_config`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nighthaze_jax.config.loading import load_config
    from nighthaze_jax.inference.dehazer import load
    from nighthaze_jax.night.gate import Learners, gate
    from nighthaze_jax.run import train

__all__ = ["Learners", "gate", "load", "load_config", "train"]

# Imported on first use, so that `--help` loads no JAX and inference loads no training library.
_MODULE_BY_NAME = {
    "Learners": "night.gate",
    "gate": "night.gate",
    "load": "inference.dehazer",
    "load_config": "config.loading",
    "train": "run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
