"""Image grids with one captioned row per kind of image, and one column per example."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from nighthaze_jax.image_io.arrays import quantize_to_uint8
from nighthaze_jax.runtime.file_writes import atomic_write_path

_CAPTION_HEIGHT = 20
_GAP = 2


def write_image_grid(path: Path, rows: Mapping[str, ArrayLike]) -> None:
    """Writes a PNG. `rows` maps each caption to images [n, h, w, 1 or 3] in [0, 1]."""
    strips = []
    for images in map(np.asarray, rows.values()):
        rgb = np.broadcast_to(quantize_to_uint8(images), (*images.shape[:3], 3))
        padded = np.pad(rgb, ((0, 0), (_CAPTION_HEIGHT, 0), (0, _GAP), (0, 0)), constant_values=32)
        strips.append(np.concatenate(padded, axis=1))
    grid = Image.fromarray(np.concatenate(strips))
    draw, font = ImageDraw.Draw(grid), ImageFont.load_default(14)
    for index, name in enumerate(rows):
        draw.text((4, index * len(strips[0]) + 2), name, "white", font)
    with atomic_write_path(path) as temporary_path:
        grid.save(temporary_path, "png", compress_level=1)
