"""Batches as a pure function of the seed and the step, prefetched by grain."""

import dataclasses
import os
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import grain
import numpy as np

Batch = dict[str, Any]
Transform = Callable[[Any, np.random.Generator], np.ndarray]

_MAX_DEFAULT_THREADS = 32


class Source(Protocol):
    """Random access to examples. A resumed run compares its `repr`, which identifies the data."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Stream:
    """A source, and the random transform that maps its examples to arrays of one shape."""

    source: Source
    transform: Transform


def make_center_crop(size: int) -> Transform:
    """Returns a transform from [h, w, c] to the central [size, size, c]."""

    def crop_center(image: np.ndarray, _: np.random.Generator) -> np.ndarray:
        top, left = ((side - size) // 2 for side in image.shape[:2])
        return image[top : top + size, left : left + size]

    return crop_center


def make_random_crop(size: int) -> Transform:
    """Returns a transform from [h, w, c] to a random [size, size, c], flipped with p = 0.5."""

    def crop_and_flip(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        top, left = (rng.integers(side - size + 1) for side in image.shape[:2])
        crop = image[top : top + size, left : left + size]
        if rng.random() < 0.5:
            return crop
        # np.take copies whole pixels, several times faster than a copy of crop[:, ::-1].
        return np.take(crop, np.arange(size)[::-1], axis=1)

    return crop_and_flip


def make_batch_dataset(
    streams: Mapping[str, Stream],
    batch_size: int,
    seed: int,
    batch_indices: Sequence[int] | None = None,
) -> grain.MapDataset[Batch]:
    """Returns an infinite data set whose element `step` is the batch for that step.

    Args:
        streams: The streams by name. A batch has one stacked array under each name.
        batch_size: The global batch size.
        seed: Determines each stream's shuffle order and random transforms.
        batch_indices: The indices in [0, batch_size) that this host reads. The default is all.
    """
    datasets = {
        name: grain.MapDataset.source(stream.source)
        .seed(zlib.crc32(f"{seed} {name}".encode()))
        .shuffle()
        .repeat()
        .random_map(stream.transform)
        for name, stream in streams.items()
    }

    def read_batch(step: int) -> Batch:
        indices = [step * batch_size + index for index in batch_indices or range(batch_size)]
        return {name: np.stack([dataset[i] for i in indices]) for name, dataset in datasets.items()}

    return grain.MapDataset.range(sys.maxsize // batch_size).map(read_batch)


def prefetch_batches(
    dataset: grain.MapDataset[Batch], thread_count: int = 0
) -> grain.DatasetIterator[Batch]:
    """Returns an iterator that prefetches on `thread_count` threads; 0 means one per core."""
    # Threads suffice, because image decoding releases the GIL.
    thread_count = thread_count or min(os.cpu_count() or 1, _MAX_DEFAULT_THREADS)
    options = grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=thread_count + 2)
    return iter(dataset.to_iter_dataset(options))
