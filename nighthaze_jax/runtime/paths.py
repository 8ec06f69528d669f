"""Paths on a local disk or in Google Cloud Storage (GCS)."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from nighthaze_jax.runtime.gcs import get_filesystem


def is_gcs_path(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a `gs://` URL."""
    return os.fspath(path).startswith("gs://")


def parse_path(path: str | os.PathLike[str]) -> Path:
    """Returns a `pathlib.Path`, or for `gs://` an `epath.Path`, which does not support append."""
    if not is_gcs_path(path):
        return Path(path).expanduser()
    get_filesystem()  # Configures the instance that epath uses.
    from etils import epath

    return cast(Path, epath.Path(path))


def resolve_path(path: Path) -> Path:
    """Returns the canonical form of `path`. `resolve()` would turn a URL into a local path."""
    return parse_path(path) if is_gcs_path(path) else path.resolve()


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two existing paths, each local or in GCS, name one file."""
    if is_gcs_path(first) or is_gcs_path(second):
        return os.fspath(first) == os.fspath(second)
    return first.samefile(second)


@contextlib.contextmanager
def as_local_file(path: Path) -> Iterator[Path]:
    """Yields `path` if it is local, and otherwise a temporary download of it."""
    if not is_gcs_path(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        local_path = Path(temporary_directory, path.name)
        with path.open("rb") as reader, local_path.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
        yield local_path
