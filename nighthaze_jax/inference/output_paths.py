"""Assigns an output path to each input image, and rejects conflicts before any write."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.formats import FORMAT_NAMES
from nighthaze_jax.inference.manifest import OutputManifest
from nighthaze_jax.input_pipeline.layouts.file_discovery import list_images

_log = logging.getLogger(__name__)


def resolve_output_paths(
    inputs: Sequence[Path], output_directory: Path, manifest: OutputManifest
) -> dict[Path, Path]:
    """Returns the source image of each destination path.

    Args:
        inputs: Image files, or directories whose structure is mirrored in `output_directory`.
        output_directory: The root of the destinations.
        manifest: Identifies outputs of earlier runs, which are skipped as inputs.

    Raises:
        UserError: There are no images, two have the same destination, or a destination is an input.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"{output_directory} is a file; -o must be a directory.")
    sources: dict[Path, Path] = {}
    earlier_output_count = 0
    for root in inputs:
        if not root.exists():
            raise UserError(f"{root} does not exist; give an image or a directory of images.")
        listing = list_images(root)
        for path, media_type in listing.unsupported.items():
            _log.warning("Skipped %s: %s.", path, media_type)
        for source in listing.images:
            if manifest.get_provenance(source):
                earlier_output_count += 1
                continue
            name = source.relative_to(root) if root.is_dir() else source.name
            destination = output_directory / name
            if sources.setdefault(destination, source).resolve() != source.resolve():
                raise UserError(
                    f"{sources[destination]} and {source} have the same output path {destination}; "
                    "give their common parent directory, or use separate output directories."
                )
    if earlier_output_count:
        _log.info("Skipped %d outputs of earlier runs.", earlier_output_count)
    if not sources:
        raise UserError(f"no images in {', '.join(map(str, inputs))}; give {FORMAT_NAMES} files.")

    source_ids = {_get_file_id(source) for source in sources.values() if source.exists()}
    for destination in sources:
        if destination.exists() and _get_file_id(destination) in source_ids:
            raise UserError(f"{destination} is an input and is never replaced; choose another -o.")
    return sources


def _get_file_id(path: Path) -> tuple[int, int]:
    """Returns the device and inode, which links and case-insensitive names have in common."""
    status = path.stat()
    return status.st_dev, status.st_ino
