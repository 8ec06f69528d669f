"""Throughput of one loader thread, with and without the decoded-image cache."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nighthaze_jax.benchmark import harness, timing
from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Options, Row
from nighthaze_jax.image_io.decode import DecodedImage
from nighthaze_jax.image_io.encode import encode_image
from nighthaze_jax.input_pipeline.loader import Stream, make_batch_dataset, make_random_crop
from nighthaze_jax.input_pipeline.sources.images import ImageSource

_IMAGE_COUNT = 128
_BATCH_SIZE = 32
# Case: (short side in pixels, cache size in bytes).
_CASES = {"loader_1mp": (900, 0), "loader_12mp": (3000, 0), "loader_cached": (900, 2**30)}


def time_loader(options: Options) -> Iterator[Row]:
    """Times decoding, resizing, cropping and batching of JPEG files."""
    for case in _CASES:
        yield from _time_case(case, options)


def _time_case(case: str, options: Options) -> list[Row]:
    short_side, cache_bytes = _CASES[case]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "image.jpg")
        pixels = harness.make_hazy_image(short_side, short_side * 4 // 3)
        path.write_bytes(encode_image(DecodedImage(pixels, "jpeg")))
        source = ImageSource([path] * _IMAGE_COUNT, 512, True, cache_bytes)
        streams = {"clear": Stream(source, make_random_crop(224))}
        dataset, steps = make_batch_dataset(streams, _BATCH_SIZE, seed=0), itertools.count(1)
        for index in range(_IMAGE_COUNT if cache_bytes else 1):
            source[index]  # Warms up the decoder and fills the cache.
        runs = {JAX_SYSTEM: lambda: dataset[next(steps)]}
        return timing.time_systems(
            case, runs, options, None, images=_BATCH_SIZE, note="one loader thread"
        )
