"""The directory layout of Cityscapes."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.filename_matching import format_truncated_list
from nighthaze_jax.input_pipeline.layouts.paired_dataset import get_split_name
from nighthaze_jax.input_pipeline.records import File, Record
from nighthaze_jax.runtime.paths import parse_path

_IMAGE_PATH = re.compile(r"(.*)leftImg8bit/(.+)_leftImg8bit\.\w+")

_log = logging.getLogger(__name__)


def find_cityscapes(images: Mapping[str, Path], field: str) -> dict[str, list[Path]]:
    """Returns the Cityscapes images that have stereo files, by split; `{}` for other layouts.

    Args:
        images: The paths by their names relative to the root directory.
        field: The config field or flag to name in messages.
    """
    splits: dict[str, list[Path]] = {}
    incomplete = []
    for name, path in images.items():
        if not _IMAGE_PATH.fullmatch(name):
            continue
        if all(file.exists() for file in _get_stereo_paths(path)):
            splits.setdefault(get_split_name(PurePosixPath(name)) or "train", []).append(path)
        else:
            incomplete.append(path)
    if incomplete:
        message = f"{field}: no disparity or camera file for {format_truncated_list(incomplete)}"
        if not splits:
            raise UserError(f"{message}; extract disparity/ and camera/ next to leftImg8bit/.")
        _log.warning("%s. These images are skipped.", message)
    return splits


def get_stereo_files(image_file: File) -> tuple[File, File]:
    """Returns the disparity map and the camera parameters of a Cityscapes image."""
    if isinstance(image_file, Record):
        return image_file.select_feature("disparity"), image_file.select_feature("camera")
    return _get_stereo_paths(image_file)


def _get_stereo_paths(image_path: Path) -> tuple[Path, Path]:
    match = _IMAGE_PATH.fullmatch(image_path.as_posix())
    assert match
    root, name = match.groups()
    return (
        parse_path(f"{root}disparity/{name}_disparity.png"),
        parse_path(f"{root}camera/{name}_camera.json"),
    )
