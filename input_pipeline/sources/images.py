"""A source of image files, decoded and resized to a common short side."""

import logging
import threading

import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import get_white_level, quantize_to_uint8, resize_array
from nighthaze_jax.image_io.decode import ImageDecodeError, read_image
from nighthaze_jax.input_pipeline.records import Files
from nighthaze_jax.input_pipeline.splits import hash_file_list

MAX_ASPECT = 4  # Bounds the memory of one resized image.

_log = logging.getLogger(__name__)


def crop_to_max_aspect(pixels: np.ndarray) -> np.ndarray:
    """Center-crops `pixels` [h, w, ...] to an aspect ratio of at most `MAX_ASPECT`."""
    max_side = MAX_ASPECT * min(pixels.shape[:2])
    top, left = (max(side - max_side, 0) // 2 for side in pixels.shape[:2])
    return pixels[top : top + max_side, left : left + max_side]


class ImageSource:
    """A thread-safe source of uint8 RGB images [h, w, 3].

    A corrupt image is logged once and replaced by the next valid one. If more than half are
    corrupt, indexing raises a `UserError`.

    Args:
        paths: The image files.
        size: The short side of the returned images.
        min_max: Whether to stretch the values of each image to [0, 255].
        cache_bytes: The capacity of the cache of decoded images. It never evicts, because no
            eviction policy has a higher hit rate under shuffling.
    """

    def __init__(
        self, paths: Files, size: int, min_max: bool = False, cache_bytes: int = 0
    ) -> None:
        self.paths = paths
        self._size = size
        self._min_max = min_max
        self._free_bytes = cache_bytes
        self._cache: dict[int, np.ndarray] = {}
        self._decode_errors: dict[int, str] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        # Workdirs store this text, and a resumed run compares it.
        return f"{len(self)} photos, list {hash_file_list(self.paths)}"

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        while 2 * len(self._decode_errors) <= len(self):
            if index in self._cache:
                return self._cache[index]
            if index not in self._decode_errors:
                try:
                    example = self._decode_example(index)
                except ImageDecodeError as error:
                    self._record_error(index, str(error))
                else:
                    self._cache_example(index, example)
                    return example
            index = (index + 1) % len(self)
        first_error = self._decode_errors[min(self._decode_errors)]
        raise UserError(
            f"most of the {len(self)} images are corrupt; replace them ({first_error})."
        )

    def _decode_example(self, index: int) -> np.ndarray:
        return self._preprocess_image(read_image(self.paths[index], self._size).rgb)

    def _preprocess_image(self, pixels: np.ndarray) -> np.ndarray:
        """Crops, resizes and converts uint8 or uint16 `pixels` [h, w, 3] to uint8."""
        pixels = crop_to_max_aspect(pixels)
        short_side = min(pixels.shape[:2])
        height, width = (round(side * self._size / short_side) for side in pixels.shape[:2])
        pixels = resize_array(pixels, height, width)

        low, high = 0, get_white_level(pixels.dtype)
        if self._min_max and (minimum := int(pixels.min())) < (maximum := int(pixels.max())):
            low, high = minimum, maximum
        if pixels.dtype == np.uint8 and (low, high) == (0, 255):
            return np.ascontiguousarray(pixels)
        return quantize_to_uint8(np.divide(pixels - low, high - low, dtype=np.float32))

    def _cache_example(self, index: int, example: np.ndarray) -> None:
        with self._lock:
            if index not in self._cache and example.nbytes <= self._free_bytes:
                self._cache[index] = example
                self._free_bytes -= example.nbytes

    def _record_error(self, index: int, message: str) -> None:
        with self._lock:
            if index not in self._decode_errors:
                self._decode_errors[index] = message
                _log.warning("%s. Using the next valid image instead.", message.rstrip("."))
