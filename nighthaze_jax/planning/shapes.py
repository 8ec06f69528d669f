"""A built-in stage with the shapes of its step's arguments, without data, weights or downloads."""

from typing import NamedTuple

from ml_collections import ConfigDict

from nighthaze_jax.input_pipeline.loader import Batch
from nighthaze_jax.run import get_stage_class
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.training.stage import PyTree, Stage


class StageShapes(NamedTuple):
    """A stage, and the `frozen` and `batch` arguments of its step as `jax.ShapeDtypeStruct`s."""

    stage: Stage
    frozen: PyTree
    batch: Batch


def build_stage_shapes(config: ConfigDict, platform: Platform | None = None) -> StageShapes:
    """Returns `config.stage` with the execution settings of `platform`, and its input shapes."""
    stage = get_stage_class(config.stage).create_abstract(config, platform)
    return StageShapes(stage, *stage.get_input_shapes())
