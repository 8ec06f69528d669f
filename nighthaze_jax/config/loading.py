"""Resolves `STAGE[:VARIANT]` to a config."""

import pkgutil
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from nighthaze_jax import configs
from nighthaze_jax.config.overrides import apply_overrides
from nighthaze_jax.errors import UserError

_CONFIG_DIRECTORY = Path(configs.__file__).parent
_DATA_PATH_FIELDS = ("clear", "hazy", "val", "light_maps", "daytime", "pairs", "depth")


def load_config(
    name: str, overrides: Mapping[str, Any] | None = None, default_variant: str = ""
) -> ConfigDict:
    """Returns a locked config, to which no field can be added.

    Args:
        name: A stage name or the path of a config file, with an optional `:VARIANT`.
        overrides: Values, or their command-line text, by dotted field name.
        default_variant: Applies if `name` has no variant. If it is empty, the variant is `demo`
            unless `overrides` sets a data path, and then `paper` on an accelerator and `compact`
            on a CPU.

    Raises:
        UserError: The stage, the variant or a field is unknown, or a value has the wrong type.
    """
    overrides = overrides or {}
    source, variant = _split_variant(name)
    path = _find_config_file(source)
    variant = variant or default_variant or _select_default_variant(overrides)
    if variant not in configs.VARIANTS:
        raise UserError(f"unknown variant {variant!r}; use {', '.join(configs.VARIANTS)}.")

    # `config_flags.DEFINE_config_file` would split a Windows path at its drive letter, and would
    # defer an OSError in the file until the first access to a field.
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"config file {path} must define get_config(variant).")
    config = get_config(variant).lock()
    apply_overrides(config, overrides)
    return config


def list_stage_names() -> list[str]:
    """Returns the sorted names of the stages that have a built-in config."""
    module_names = {module.name for module in pkgutil.iter_modules([_CONFIG_DIRECTORY])}
    return sorted(module_names - {"common", "shipped"})


def has_data(config: ConfigDict) -> bool:
    """Returns whether any path in `config.data` is set."""
    return any(config.data.get(field) for field in _DATA_PATH_FIELDS)


def _split_variant(name: str) -> tuple[str, str]:
    """Returns the source and the variant, which is empty if the last colon is inside a path."""
    source, colon, variant = name.rpartition(":")
    if not colon or "\\" in variant or "/" in variant:
        return name, ""
    return source, variant


def _find_config_file(source: str) -> Path:
    path = Path(source).expanduser()
    if path.suffix == ".py" and path.is_file():
        return path
    # `configs/prior.py` also resolves outside a checkout.
    stage_names = list_stage_names()
    if path.stem in stage_names and path.parent in (Path(), Path("configs")):
        return _CONFIG_DIRECTORY / f"{path.stem}.py"
    raise UserError(f"unknown config {source!r}; use a .py file or {', '.join(stage_names)}.")


def _select_default_variant(overrides: Mapping[str, Any]) -> str:
    if not any(f"data.{field}" in overrides for field in _DATA_PATH_FIELDS):
        return "demo"
    # Imported here, because `--help` loads configs and otherwise needs no JAX.
    from nighthaze_jax.runtime.platforms import detect_platform

    return "paper" if detect_platform().is_accelerator else "compact"
