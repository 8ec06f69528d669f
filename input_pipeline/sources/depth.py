"""A source of clear images with per-pixel depth, from depth maps or Cityscapes' disparity."""

import json
import logging
from collections.abc import Callable, Mapping

import numpy as np
from scipy import ndimage

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import drop_alpha, resize_array
from nighthaze_jax.image_io.decode import ImageDecodeError, read_image
from nighthaze_jax.input_pipeline.layouts.cityscapes import get_stereo_files
from nighthaze_jax.input_pipeline.layouts.filename_matching import (
    find_matching_files,
    format_truncated_list,
)
from nighthaze_jax.input_pipeline.records import File, Files
from nighthaze_jax.input_pipeline.sources.images import ImageSource, crop_to_max_aspect

DEPTH_LEVELS_PER_METER = 64  # The fixed-point scale of the uint16 depth channel; 0 is unknown.
MAX_DEPTH = 1000.0  # In meters.
TYPICAL_DEPTH = 20.0  # In meters. Depth maps have no unit, so they are scaled to this median.

# Maps an image file to its depth in meters [h, w], with NaN for invalid pixels, or to None.
ReadDepth = Callable[[File], np.ndarray | None]

_log = logging.getLogger(__name__)


def append_depth_channel(image: np.ndarray, depth: np.ndarray | float) -> np.ndarray:
    """Returns uint16 [h, w, 4] from uint8 `image` [h, w, 3] and `depth` in meters [h, w]."""
    levels = np.ceil(np.minimum(depth, MAX_DEPTH) * DEPTH_LEVELS_PER_METER)
    return np.dstack([image, np.broadcast_to(levels, image.shape[:2])]).astype(np.uint16)


class DepthImageSource(ImageSource):
    """An `ImageSource` of uint16 [h, w, 4]: RGB in [0, 255], and fixed-point depth."""

    def __init__(
        self, paths: Files, read_depth: ReadDepth, size: int, cache_bytes: int = 0
    ) -> None:
        super().__init__(paths, size, cache_bytes=cache_bytes)
        self._read_depth = read_depth

    def _decode_example(self, index: int) -> np.ndarray:
        path = self.paths[index]
        image, depth = super()._decode_example(index), self._read_depth(path)
        if depth is None:
            return append_depth_channel(image, 0)
        depth = crop_to_max_aspect(depth)
        (height, width), (depth_height, depth_width) = image.shape[:2], depth.shape
        aspect_error = abs(np.log(height * depth_width / (width * depth_height)))
        if aspect_error > 0.02 + 1 / min(depth.shape):
            raise ImageDecodeError(
                f"{path} and its depth map differ in shape: their aspect ratios are "
                f"{width / height:.2f} and {depth_width / depth_height:.2f}"
            )
        if np.isnan(depth).all():
            raise ImageDecodeError(f"the depth map of {path} has no valid pixel")
        depth = np.minimum(fill_invalid_depth(depth), MAX_DEPTH, dtype=np.float32)
        # Resize inverse depth, because a few sky pixels would dominate a mean of distances.
        inverse_depth = resize_array(1 / depth[..., None], height, width)[..., 0]
        return append_depth_channel(image, 1 / inverse_depth.clip(1 / MAX_DEPTH))


def fill_invalid_depth(depth: np.ndarray) -> np.ndarray:
    """Replaces each NaN in `depth` [h, w] with the nearest valid value."""
    nearest_indices = ndimage.distance_transform_edt(
        np.isnan(depth), return_distances=False, return_indices=True
    )
    return depth[tuple(nearest_indices)]


def make_depth_reader(
    images: Mapping[str, File], depth_maps: Mapping[str, File], inverse: bool
) -> ReadDepth:
    """Returns a function that reads the depth map with the same name as an image.

    Args:
        images: The image files by relative name.
        depth_maps: The grayscale depth maps by relative name.
        inverse: Whether the maps store inverse depth.
    """
    matches = find_matching_files(images, depth_maps, "data.depth")
    if not matches:
        raise UserError(
            f"data.depth has no map for {format_truncated_list(list(images))}; each depth map "
            "must have the name of its image."
        )
    if unmatched := [name for name in images if name not in matches]:
        _log.warning(
            "These images have no depth map, and get a random one: %s.",
            format_truncated_list(unmatched),
        )
    depth_files = {images[name]: depth_file for name, depth_file in matches.items()}

    def read_depth(image_file: File) -> np.ndarray | None:
        if image_file not in depth_files:
            return None
        return _read_depth_map(depth_files[image_file], inverse)

    return read_depth


def read_cityscapes_depth(image_file: File) -> np.ndarray:
    """Returns depth in meters [h, w] from a Cityscapes image's disparity; NaN where invalid."""
    disparity_file, camera_file = get_stereo_files(image_file)
    try:
        camera = json.loads(camera_file.read_bytes())
        scale = float(camera["extrinsic"]["baseline"]) * float(camera["intrinsic"]["fx"])
        if not 0 < scale < np.inf:
            raise ValueError(f"baseline times fx is {scale}, but must be positive and finite")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ImageDecodeError(f"cannot read {camera_file}: {error!r}") from error
    levels = _read_grayscale(disparity_file)  # 256 * disparity + 1, or 0 where invalid.
    return np.where(levels > 0, scale / np.maximum((levels - 1) / 256, 1e-6), np.nan)


def _read_depth_map(file: File, inverse: bool) -> np.ndarray:
    levels = _read_grayscale(file)
    depth = 1 / np.maximum(levels, 0.5) if inverse else np.where(levels > 0, levels, np.nan)
    valid_depths = depth[~np.isnan(depth)]
    return depth * TYPICAL_DEPTH / np.median(valid_depths) if valid_depths.size else depth


def _read_grayscale(file: File) -> np.ndarray:
    pixels = drop_alpha(read_image(file).pixels)
    if (pixels != pixels[..., :1]).any():
        raise ImageDecodeError(f"{file} is in color; a depth map must be grayscale")
    return pixels[..., 0].astype(np.float32)
