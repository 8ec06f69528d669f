"""Range checks on config fields."""

import math
from collections.abc import Mapping

from ml_collections import ConfigDict

from nighthaze_jax.config.overrides import flatten_config
from nighthaze_jax.errors import UserError

_AT_LEAST_ONE = (1, math.inf)
_NON_NEGATIVE = (0, math.inf)
_UNIT_INTERVAL = (0, 1)
_MAX_CROP_SIZE = 4096

_COMMON_RANGES = {
    "steps": _AT_LEAST_ONE,
    "batch_size": _AT_LEAST_ONE,
    "accumulate": _AT_LEAST_ONE,
    "val_examples": _AT_LEAST_ONE,
    "log_every": _AT_LEAST_ONE,
    "val_every": _AT_LEAST_ONE,
    "checkpoint_every": _AT_LEAST_ONE,
    "optimizer.warmup_fraction": _UNIT_INTERVAL,
    "optimizer.b1": _UNIT_INTERVAL,
    "optimizer.b2": _UNIT_INTERVAL,
    "optimizer.learning_rate": _NON_NEGATIVE,
    "optimizer.clip_norm": _NON_NEGATIVE,
    "mesh.fsdp": _NON_NEGATIVE,
    "loader.threads": _NON_NEGATIVE,
    "loader.cache_gb": _NON_NEGATIVE,
    "seed": (0, 2**31 - 1),
}


def validate_ranges(
    config: ConfigDict, ranges: Mapping[str, tuple[float, float]] = _COMMON_RANGES
) -> None:
    """Raises `UserError` if a number or a (low, high) interval in `config` is out of range.

    Args:
        config: The config to check.
        ranges: Inclusive bounds by dotted field name. The default covers every stage's fields.
    """
    fields = flatten_config(config)
    for name, (low, high) in ranges.items():
        values = list(fields[name]) if isinstance(fields[name], tuple | list) else [fields[name]]
        if values != sorted(values) or not all(low <= value <= high for value in values):
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            order = ", in ascending order" if len(values) > 1 else ""
            raise UserError(f"{name} is {fields[name]}; it must be {bounds}{order}.")


def validate_crop_size(config: ConfigDict, module: object, min_size: int) -> None:
    """Checks `data.crop` against `min_size`, `data.photo_size` and `module.size_multiple`."""
    crop_size, multiple = config.data.crop, getattr(module, "size_multiple", 1)
    validate_ranges(
        config, {"data.crop": (min_size, _MAX_CROP_SIZE), "data.photo_size": (crop_size, math.inf)}
    )
    if crop_size % multiple:
        raise UserError(f"data.crop is {crop_size}; this model needs a multiple of {multiple}.")
