"""Recursive discovery of image files, on a local disk or in GCS."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.formats import (
    FORMAT_NAMES,
    HEADER_BYTES,
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    detect_format,
)
from nighthaze_jax.runtime.gcs import list_objects
from nighthaze_jax.runtime.paths import is_gcs_path, parse_path

_SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


@dataclasses.dataclass
class Listing:
    """The image files of a directory, and its unsupported media files with their type."""

    images: list[Path] = dataclasses.field(default_factory=list)
    unsupported: dict[Path, str] = dataclasses.field(default_factory=dict)


def list_images(root: Path) -> Listing:
    """Lists the file `root`, or the non-hidden files under it, in a deterministic order."""
    listing = Listing()
    walk_directory = _walk_gcs if is_gcs_path(root) else _walk_local
    for path in walk_directory(root) if root.is_dir() else [root]:
        suffix = path.suffix.lower()
        if suffix in UNSUPPORTED_SUFFIXES:
            listing.unsupported[path] = UNSUPPORTED_SUFFIXES[suffix]
        # An image suffix suffices, so that a corrupt image is reported instead of ignored.
        elif suffix in IMAGE_SUFFIXES or _has_image_header(path):
            listing.images.append(path)
    return listing


def require_images(root: str | os.PathLike[str], field: str) -> list[Path]:
    """Returns the images under `root`, or raises a `UserError` that names `field`."""
    path = parse_path(root)
    if not path.exists():
        raise UserError(f"{field}: {path} does not exist; give a directory of images.")
    images = list_images(path).images
    if not images:
        raise UserError(f"{field}: no images in {path}; give a directory of {FORMAT_NAMES} files.")
    return images


def _walk_local(root: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> None:
        raise error

    visited = {root.resolve()}  # Symlinks may form a cycle.
    for parent, directory_names, file_names in os.walk(root, onerror=raise_error, followlinks=True):
        unvisited_names = []
        for name in sorted(directory_names):
            if not _is_hidden(name) and (directory := Path(parent, name).resolve()) not in visited:
                visited.add(directory)
                unvisited_names.append(name)
        directory_names[:] = unvisited_names
        yield from (Path(parent, name) for name in sorted(file_names) if not _is_hidden(name))


def _walk_gcs(root: Path) -> Iterator[Path]:
    """Yields the objects under `root` in the order of `_walk_local`, from one list request."""
    names = [name.split("/") for name in list_objects(root)]
    for components in sorted(names, key=lambda components: (components[:-1], components[-1])):
        if not any(map(_is_hidden, components)):
            yield root.joinpath(*components)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


def _has_image_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with contextlib.suppress(PermissionError), path.open("rb") as file:
        return detect_format(file.read(HEADER_BYTES)) is not None
    return False
