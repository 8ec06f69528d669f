"""Image sources for a config's `data.*` fields."""

import logging
from collections.abc import Callable

from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.dataset_detection import list_unpaired_files
from nighthaze_jax.input_pipeline.loader import Source
from nighthaze_jax.input_pipeline.records import Files
from nighthaze_jax.input_pipeline.sources.images import ImageSource
from nighthaze_jax.input_pipeline.splits import (
    get_origin_aliases,
    get_train_indices,
    get_validation_indices,
    select_files,
)
from nighthaze_jax.runtime.paths import parse_path

_log = logging.getLogger(__name__)


def load_train_and_val(
    config: ConfigDict,
    field: str,
    short_side: int,
    make_built_in_sources: Callable[[], tuple[Source, Source]],
) -> tuple[Source, Source]:
    """Returns disjoint training and validation sources for `data.FIELD`.

    Args:
        config: A config with `data.val` and the field.
        field: The name under `data`, such as `clear`.
        short_side: The size in pixels that each image's short side is resized to.
        make_built_in_sources: Called if the field is empty, which only `demo` and `test` allow.
    """
    if config.data[field]:
        train_files, val_files = _split_files(config, field)
        return make_image_source(config, train_files, short_side), make_image_source(
            config, val_files, short_side
        )
    if config.variant not in ("demo", "test"):
        raise UserError(
            f"the {config.variant} variant needs images; add --config.data.{field}=DIRECTORY, or "
            "run the demo variant."
        )
    train, val = make_built_in_sources()
    if config.data.val:
        val = make_image_source(config, list_field_files(config, "val"), short_side)
    return train, val


def list_field_files(config: ConfigDict, field: str) -> Files:
    """Returns the image files or prepared records at `data.FIELD`."""
    return list_unpaired_files(parse_path(config.data[field]), f"data.{field}")


def _split_files(config: ConfigDict, field: str) -> tuple[Files, Files]:
    """Returns the training files of `data.FIELD`, and the validation files."""
    files = list_field_files(config, field)
    if config.data.val:
        val = list_field_files(config, "val")
    else:
        val = select_files(files, get_validation_indices(len(files)))
    train_indices = get_train_indices(files, get_origin_aliases(val), f"data.{field}")
    description = "from data.val" if config.data.val else "held out, as data.val is not set"
    _log.info(
        "Images: %d to train on, %d to validate on (%s).", len(train_indices), len(val), description
    )
    return select_files(files, train_indices), val


def make_image_source(config: ConfigDict, files: Files, short_side: int) -> ImageSource:
    """Returns a source of uint8 [h, w, 3] images, cached up to `loader.cache_gb`."""
    cache_bytes = int(config.loader.cache_gb * 2**30)
    source = ImageSource(files, short_side, config.data.get("min_max", False), cache_bytes)
    source[0]  # Raises before compilation if most files are corrupt.
    return source
