"""The built-in stages by name, and the function that trains one."""

import logging
import math
import os
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from nighthaze_jax.config.loading import has_data, load_config
from nighthaze_jax.config.validation import validate_ranges
from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.stage import FogFeedback, FogGray, FogRgb
from nighthaze_jax.night.prior import Prior
from nighthaze_jax.night.refine import Refine
from nighthaze_jax.runtime.paths import parse_path
from nighthaze_jax.runtime.platforms import describe_devices
from nighthaze_jax.training.loop import run_stage
from nighthaze_jax.training.multihost import run_on_all_hosts, synchronize_hosts
from nighthaze_jax.training.sharding import get_mesh_shape
from nighthaze_jax.training.stage import Stage

STAGE_CLASSES: dict[str, type[Stage]] = {
    "prior": Prior,
    "refine": Refine,
    "fog_gray": FogGray,
    "fog_rgb": FogRgb,
    "fog_feedback": FogFeedback,
}

_log = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None = None,
    stage: type[Stage] | None = None,
    **overrides: Any,
) -> Path:
    """Trains a stage, or resumes it from the latest checkpoint in `workdir`.

    Args:
        config: The result of `load_config`.
        workdir: A local or `gs://` directory. The default is `runs/STAGE-VARIANT`.
        stage: A custom `Stage` subclass to use in place of `config.stage`.
        **overrides: Arguments for the stage's constructor: `module` and `degrade`, and for
            refinement also `metric`.

    Returns:
        The workdir, which contains `model.safetensors`.
    """
    synchronize_hosts()
    path = parse_path(workdir or f"runs/{config.stage}-{config.variant}")
    _log.info("%s:%s on %s, in %s", config.stage, config.variant, describe_devices(), path)
    stage = stage or get_stage_class(config.stage)
    validate_ranges(config)
    get_mesh_shape(config, jax.device_count())
    if stage.previous_stage and not config.init_from and "start" not in overrides:
        overrides["start"] = _train_previous_stage(stage.previous_stage, config, path, overrides)
    run_stage(run_on_all_hosts(lambda: stage(config, **overrides)), path)
    return path


def get_stage_class(name: str) -> type[Stage]:
    """Returns the built-in stage with the given `config.stage` name."""
    if name not in STAGE_CLASSES:
        raise UserError(f"stage is {name!r}; use {', '.join(STAGE_CLASSES)}.")
    return STAGE_CLASSES[name]


def _train_previous_stage(
    name: str, config: ConfigDict, workdir: Path, overrides: dict[str, Any]
) -> Path:
    """Trains the stage that a `demo` or `test` run without data starts from, inside its workdir."""
    if config.variant not in ("demo", "test") or has_data(config):
        raise UserError(
            f"{config.stage} starts from a trained {name}; add --config.init_from=WORKDIR_OR_MODEL."
        )
    _log.info("init_from is not set, so %s:%s is trained first.", name, config.variant)
    previous_config = load_config(f"{name}:{config.variant}")
    previous_config.batch_size = math.lcm(previous_config.batch_size, jax.device_count())
    return train(previous_config, workdir / name, module=overrides.get("module"))
