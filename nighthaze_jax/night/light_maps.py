"""The bank of light maps, L in Eq. 1: float32 [map_count, 64, 64, 3] in [0, 1]."""

import concurrent.futures
import logging
import math
from pathlib import Path

import jax
import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import normalize_to_float, quantize_to_dtype, resize_array
from nighthaze_jax.image_io.decode import DecodedImage, read_image
from nighthaze_jax.image_io.encode import encode_image
from nighthaze_jax.input_pipeline.layouts.dataset_detection import list_unpaired_files
from nighthaze_jax.input_pipeline.records import Files
from nighthaze_jax.input_pipeline.sources.images import ImageSource
from nighthaze_jax.input_pipeline.splits import select_files
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.runtime.paths import parse_path

LIGHT_MAP_SIZE = 64
MAX_LIGHT_MAPS = 2048  # The bank is replicated on every device.
LARGEST_BANK_SHAPE = jax.ShapeDtypeStruct(
    (MAX_LIGHT_MAPS, LIGHT_MAP_SIZE, LIGHT_MAP_SIZE, 3), np.float32
)

_SEARCH_IMAGE_SIZE = 4 * LIGHT_MAP_SIZE  # A region spans a quarter of the image's short side.
_MAX_MAPS_PER_IMAGE = 4
_CELL_SIZE = 4  # In pixels.
_CELLS_PER_REGION = LIGHT_MAP_SIZE // _CELL_SIZE  # Along each axis.
_REGION_STRIDE = 2  # In cells.
_NOISE_FLOOR = 1.5 / 255  # Smaller deviations are 8-bit quantization error.
_MAX_NOISE = 0.025  # Larger deviations are fine texture, such as foliage.
_MIN_BRIGHTNESS = 0.15  # A darker smooth region is night sky instead of illuminated haze.
_SATURATION_LEVEL = 0.95
# Sodium vapor, warm white, neutral white and cool white.
_ILLUMINANTS = np.array([[1, 0.62, 0.3], [1, 0.85, 0.65], [1, 1, 1], [0.65, 0.82, 1]])

_log = logging.getLogger(__name__)


def load_light_maps(map_directory: str = "", hazy_directory: str = "") -> np.ndarray:
    """Returns the bank from the first source that is set, or else procedural light maps.

    Args:
        map_directory: `data.light_maps`, a directory with one image per light map.
        hazy_directory: `data.hazy`, a directory of hazy images to extract light maps from.
    """
    if map_directory:
        paths = list_unpaired_files(parse_path(map_directory), "data.light_maps")
        light_maps, origin = read_light_maps(paths), f"read from {map_directory}"
    elif hazy_directory:
        paths = list_unpaired_files(parse_path(hazy_directory), "data.hazy")
        light_maps, origin = find_light_maps(paths), f"extracted from {hazy_directory}"
    else:
        light_maps, origin = generate_light_maps(), "generated procedurally"
    _log.info("Light maps: %d %s.", len(light_maps), origin)
    return light_maps


def read_light_maps(paths: Files) -> np.ndarray:
    """Returns a bank with each image of `paths`, resized to `LIGHT_MAP_SIZE`."""
    if len(paths) > MAX_LIGHT_MAPS:
        raise UserError(
            f"data.light_maps must contain at most {MAX_LIGHT_MAPS} images, got {len(paths)}."
        )
    images = (normalize_to_float(read_image(path, LIGHT_MAP_SIZE).rgb) for path in paths)
    return np.stack([resize_array(image, LIGHT_MAP_SIZE, LIGHT_MAP_SIZE) for image in images])


def write_light_maps(light_maps: np.ndarray, output_directory: Path) -> None:
    """Writes each light map as a 16-bit PNG.

    With 8 bits, the quantization error would be as large as the scene in a severe sample.
    """
    for index, light_map in enumerate(light_maps):
        image = DecodedImage(quantize_to_dtype(light_map * 65535, np.uint16))
        write_atomically(output_directory / f"{index:04d}.png", encode_image(image))


def find_light_maps(paths: Files) -> np.ndarray:
    """Returns a bank extracted from hazy images. A large data set is subsampled evenly."""
    stride = math.ceil(len(paths) * _MAX_MAPS_PER_IMAGE / MAX_LIGHT_MAPS)
    images = ImageSource(select_files(paths, np.arange(0, len(paths), stride)), _SEARCH_IMAGE_SIZE)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        maps_by_image = pool.map(
            lambda index: extract_light_maps(normalize_to_float(images[index])), range(len(images))
        )
        light_maps = [light_map for maps in maps_by_image for light_map in maps]
    if not light_maps:
        raise UserError(
            f"data.hazy: none of {len(images)} images has a smooth, bright region of dense haze. "
            "Add images with denser haze, or unset data.hazy to generate light maps procedurally."
        )
    return np.stack(light_maps)


def extract_light_maps(image: np.ndarray) -> list[np.ndarray]:
    """Returns the light of up to four disjoint dense-haze regions of `image` [h, w, 3].

    Each region is decomposed into light (a low-order polynomial fit to its cell means), texture
    (the residual of that fit) and noise (the deviation within cells). It qualifies if it is bright,
    unsaturated and has no more texture than noise. The smoothest regions are selected first.
    """
    cell_pixels = _group_pixels_by_cell(image)
    cell_means = _extract_regions(cell_pixels.mean(axis=0))
    cell_deviations = _extract_regions(cell_pixels.std(axis=0).mean(axis=0, keepdims=True))

    basis = _make_legendre_basis(_CELLS_PER_REGION)
    pseudoinverse = np.linalg.pinv(basis)
    coefficients = pseudoinverse @ cell_means @ pseudoinverse.T
    light = basis @ coefficients @ basis.T
    texture = np.sqrt(np.mean((cell_means - light) ** 2, axis=(2, 3, 4)))
    noise = np.median(cell_deviations, axis=(2, 3, 4))
    color = cell_means.mean(axis=(3, 4))
    brightness = color.max(axis=2)
    is_haze = (texture <= np.maximum(noise, _NOISE_FLOOR)) & (noise <= _MAX_NOISE)
    is_haze &= (brightness >= _MIN_BRIGHTNESS) & (color.min(axis=2) < _SATURATION_LEVEL)

    # Non-maximum suppression: selecting a region excludes all regions that overlap it.
    light_maps: list[np.ndarray] = []
    roughness = np.where(is_haze, texture / (brightness + 1e-3), np.inf)
    radius = _CELLS_PER_REGION // _REGION_STRIDE - 1
    while len(light_maps) < _MAX_MAPS_PER_IMAGE and np.isfinite(roughness.min()):
        y, x = divmod(int(roughness.argmin()), roughness.shape[1])
        light_maps.append(_render_light_map(coefficients[y, x]))
        roughness[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = np.inf
    return light_maps


def generate_light_maps(count: int = 256, seed: int = 0) -> np.ndarray:
    """Returns a bank of `count` smooth random fields in the colors of street lighting."""
    rng = np.random.default_rng(seed)
    light_maps = []
    for _ in range(count):
        hue = rng.dirichlet([0.3] * len(_ILLUMINANTS)) @ _ILLUMINANTS * rng.uniform(0.85, 1, 3)
        if rng.random() < 0.15:  # Saturated colors, as from neon signs.
            hue *= rng.uniform(0.45, 1, 3)
        shading = rng.normal(0, 0.2, (1, 3, 3)) + rng.normal(0, 0.03, (3, 3, 3))
        shading /= 1 + np.add.outer(np.arange(3), np.arange(3))  # Attenuates the higher orders.
        shading[:, 0, 0] = 1
        color = rng.uniform(0.2, 0.75) * hue / hue.max()
        light_maps.append(_render_light_map(color[:, None, None] * shading))
    return np.stack(light_maps)


def _group_pixels_by_cell(image: np.ndarray) -> np.ndarray:
    """Rearranges [h, w, 3] to [pixels_per_cell, 3, row_count, column_count] of complete cells."""
    row_count, column_count = image.shape[0] // _CELL_SIZE, image.shape[1] // _CELL_SIZE
    cropped = image[: row_count * _CELL_SIZE, : column_count * _CELL_SIZE]
    cells = cropped.reshape(row_count, _CELL_SIZE, column_count, _CELL_SIZE, 3)
    cells = np.ascontiguousarray(cells.transpose(1, 3, 4, 0, 2))
    return cells.reshape(-1, 3, row_count, column_count)


def _extract_regions(planes: np.ndarray) -> np.ndarray:
    """Returns the sliding windows [y, x, channels, side, side] of `planes` [channels, h, w]."""
    window_shape = _CELLS_PER_REGION, _CELLS_PER_REGION
    windows = np.lib.stride_tricks.sliding_window_view(planes, window_shape, axis=(1, 2))
    return np.moveaxis(windows[:, ::_REGION_STRIDE, ::_REGION_STRIDE], 0, 2)


def _make_legendre_basis(length: int, term_count: int = 5) -> np.ndarray:
    """Returns Legendre polynomials [length, term_count] at the pixel centers of [-1, 1]."""
    centers = (np.arange(length) + 0.5) * 2 / length - 1
    return np.polynomial.legendre.legvander(centers, term_count - 1).astype(np.float32)


def _render_light_map(coefficients: np.ndarray) -> np.ndarray:
    """Evaluates Legendre `coefficients` [3, term_count, term_count] as one light map."""
    basis = _make_legendre_basis(LIGHT_MAP_SIZE, coefficients.shape[-1])
    return np.clip(basis @ coefficients @ basis.T, 0, 1).transpose(1, 2, 0).astype(np.float32)
