"""Dehazes image files. Decoding and encoding run on threads, concurrently with the model."""

import collections
import concurrent.futures
import dataclasses
import importlib.metadata
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyvips
import tqdm

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.decode import DecodedImage, read_image
from nighthaze_jax.image_io.encode import encode_image
from nighthaze_jax.inference import dehazer
from nighthaze_jax.inference.manifest import (
    OutputManifest,
    Provenance,
    compute_provenance,
    hash_file,
)
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.weights.model_file import locate_model

_THREADS_PER_POOL = 2  # One pool reads and one writes. Each thread holds a full-size image.
_LOG_INTERVAL = 25  # Images between progress lines, if there is no progress bar.

_log = logging.getLogger(__name__)


class _Job(NamedTuple):
    destination: Path
    provenance: Provenance
    image: DecodedImage


class BatchRunner:
    """Applies one model to image files, and skips those whose output is up to date.

    Args:
        model: A shipped model's name, a model file or a workdir.
        manifest: Records the provenance of the outputs.
        overwrite: Whether to replace files that are not an earlier output of the same input.
        **options: Keyword arguments of `dehazer.load`.
    """

    def __init__(
        self, model: str | Path, manifest: OutputManifest, overwrite: bool = False, **options: Any
    ) -> None:
        self._dehazer = dehazer.load(model, **options)
        self._manifest, self._overwrite = manifest, overwrite
        model_digest = hash_file(locate_model(model))
        self._settings = f"{importlib.metadata.version('nighthaze-jax')} {model_digest} {options}"

    def process_files(self, sources: dict[Path, Path]) -> collections.Counter[str]:
        """Processes a result of `resolve_output_paths`, and logs each failure.

        Returns:
            The numbers of images that are `written`, `unchanged` and `failed`.
        """
        counts: collections.Counter[str] = collections.Counter()
        progress_bar = tqdm.tqdm(total=len(sources), unit="image", disable=None, delay=1)

        def record_outcome(outcome: str | UserError) -> None:
            if isinstance(outcome, UserError):
                with progress_bar.external_write_mode():
                    _log.error("Failed: %s", outcome)
                outcome = "failed"
            counts[outcome] += 1
            progress_bar.update()
            if progress_bar.disable and counts.total() % _LOG_INTERVAL == 0:
                _log.info("%d/%d images", counts.total(), len(sources))

        def generate_jobs() -> Iterator[tuple[_Job, np.ndarray]]:
            for result in _map_with_prefetch(self._read_input, sources.items()):
                if isinstance(result, _Job):
                    yield result, result.image.pixels
                else:
                    record_outcome(result)

        with progress_bar:
            predictions = self._dehazer.restore_stream(generate_jobs())
            for outcome in _map_with_prefetch(self._write_output, predictions):
                record_outcome(outcome)
        return counts

    def _read_input(self, paths: tuple[Path, Path]) -> _Job | str | UserError:
        """Returns a job, or the outcome if there is nothing to compute."""
        destination, source = paths
        try:
            provenance = compute_provenance(source, self._settings)
            if self._check_destination(destination, provenance):
                return "unchanged"
            return _Job(destination, provenance, read_image(source))
        except OSError as error:
            return UserError(f"cannot read {source}: {error}")
        except UserError as error:
            return error

    def _write_output(self, prediction: tuple[_Job, Callable[[], np.ndarray]]) -> str | UserError:
        (destination, provenance, image), compute_pixels = prediction
        try:
            content = encode_image(dataclasses.replace(image, pixels=compute_pixels()))
            # Another process may have created the file since `_read_input`.
            self._check_destination(destination, provenance)
            self._manifest.record_output(destination, content, provenance)
            write_atomically(destination, content)
        except (OSError, ValueError, RuntimeError, pyvips.Error) as error:
            return UserError(f"cannot write {destination}: {' '.join(str(error).split())}")
        return "written"

    def _check_destination(self, destination: Path, provenance: Provenance) -> bool:
        """Returns whether `destination` is up to date. Raises if it must not be replaced."""
        if not destination.exists():
            return False
        recorded = self._manifest.get_provenance(destination)
        if recorded and recorded.source_content == provenance.source_content:
            return recorded.settings == provenance.settings
        if self._overwrite:  # The same path can hold another image, as on a camera's memory card.
            return False
        reason = (
            "is the output of another image"
            if recorded
            else "exists and is not an unmodified output of `nighthaze dehaze`"
        )
        raise UserError(f"{destination} {reason}; add --overwrite to replace it.")


def _map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    with concurrent.futures.ThreadPoolExecutor(_THREADS_PER_POOL) as pool:
        # `buffersize` excludes the result that the caller is waiting for.
        yield from pool.map(function, items, buffersize=_THREADS_PER_POOL - 1)
