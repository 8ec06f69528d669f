"""A source of hazy images with their clear references."""

import numpy as np

from nighthaze_jax.image_io.decode import ImageDecodeError, read_image
from nighthaze_jax.input_pipeline.records import File, Files
from nighthaze_jax.input_pipeline.sources.images import ImageSource


def read_pair(hazy_file: File, clear_file: File) -> tuple[np.ndarray, np.ndarray]:
    """Returns both images as RGB [h, w, 3]. Raises `ImageDecodeError` if their sizes differ."""
    hazy, clear = read_image(hazy_file).rgb, read_image(clear_file).rgb
    if hazy.shape != clear.shape:
        hazy_size, clear_size = (f"{image.shape[1]}x{image.shape[0]}" for image in (hazy, clear))
        raise ImageDecodeError(
            f"{hazy_file} is {hazy_size}, but its reference {clear_file} is {clear_size}"
        )
    return hazy, clear


class PairedImageSource(ImageSource):
    """An `ImageSource` of uint8 [h, w, 6]: hazy RGB, then clear RGB, so one crop serves both."""

    def __init__(self, hazy: Files, clear: Files, size: int, cache_bytes: int = 0) -> None:
        super().__init__(hazy, size, cache_bytes=cache_bytes)
        self._clear_files = clear

    def _decode_example(self, index: int) -> np.ndarray:
        images = read_pair(self.paths[index], self._clear_files[index])
        return np.concatenate([self._preprocess_image(image) for image in images], axis=2)
