"""The validation pass and its sample grid."""

import logging

import jax
import numpy as np

from nighthaze_jax.errors import StorageError
from nighthaze_jax.input_pipeline.loader import make_batch_dataset
from nighthaze_jax.training.compiled_stage import GRID_EXAMPLE_COUNT, VALIDATION_SEED, TrainState
from nighthaze_jax.training.image_grid import write_image_grid
from nighthaze_jax.training.multihost import is_primary_host
from nighthaze_jax.training.run_context import RunContext
from nighthaze_jax.training.stage import PyTree

_log = logging.getLogger(__name__)


def run_validation(context: RunContext, state: TrainState, step: int) -> dict[str, float]:
    """Returns each metric's mean over `val_examples`, and writes `samples/STEP.png`."""
    config, compiled = context.stage.config, context.compiled
    batches = make_batch_dataset(
        context.streams.val, config.batch_size, VALIDATION_SEED, context.batch_indices
    )
    metrics, images = [], []
    for batch_index, offset in enumerate(range(0, config.val_examples, config.batch_size)):
        batch = compiled.shard_batch(state, batches[batch_index], step)
        result = compiled.validate(state, context.frozen, batch, offset)
        metrics.append(result.metrics)
        if offset < GRID_EXAMPLE_COUNT:
            images.append(result.images)

    if is_primary_host():
        _write_samples(context, _concatenate_batches(images, GRID_EXAMPLE_COUNT), step)
    per_example = _concatenate_batches(metrics, config.val_examples)
    return {name: float(values.mean()) for name, values in per_example.items()}


def _concatenate_batches(batches: list[PyTree], example_count: int) -> PyTree:
    return jax.tree.map(lambda *xs: np.concatenate(xs)[:example_count], *jax.device_get(batches))


def _write_samples(context: RunContext, rows: list[np.ndarray], step: int) -> None:
    captions = context.stage.image_names or [f"row {index}" for index in range(len(rows))]
    path = context.workdir / "samples" / f"{step:06d}.png"
    try:
        write_image_grid(path, dict(zip(captions, rows, strict=True)))
    except StorageError as error:
        _log.warning("Cannot upload %s (%s).", path, error.reason)
