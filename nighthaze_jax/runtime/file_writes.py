"""Writes that never leave a partial file or replace one by accident."""

import contextlib
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.gcs import upload_file
from nighthaze_jax.runtime.paths import (
    is_gcs_path,
    is_same_file,
)

_SIGNATURE_BYTES = 512


@contextlib.contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yields a temporary local path, which replaces `path` only if the block succeeds."""
    temporary_path = _make_temporary_path(path)
    try:
        yield temporary_path
        if is_gcs_path(path):
            upload_file(temporary_path, path)
        else:
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yields a temporary directory, whose top-level files move to `path` if the block succeeds."""
    temporary_path = _make_temporary_path(path)
    temporary_path.mkdir()
    try:
        yield temporary_path
        for file in filter(Path.is_file, list(temporary_path.iterdir())):
            if is_gcs_path(path):
                upload_file(file, path / file.name)
            else:
                path.mkdir(exist_ok=True)
                file.rename(path / file.name)
    finally:
        shutil.rmtree(temporary_path)


def _make_temporary_path(path: Path) -> Path:
    directory = Path(tempfile.gettempdir()) if is_gcs_path(path) else path.parent
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f".{secrets.token_hex(8)}.partial"


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file at `path` with `content`, or leaves it unchanged."""
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_overwrite_allowed(path: Path, overwrite: bool, source: Path | None = None) -> None:
    """Raises `UserError` if `path` exists without `overwrite`, or is the same file as `source`."""
    if not path.exists():
        return
    if path.is_dir():
        raise UserError(f"{path} is a directory; give the name of a file to write.")
    if source and source.exists() and is_same_file(path, source):
        raise UserError(f"{path} is the input and is never replaced; choose another name.")
    if not overwrite:
        raise UserError(f"{path} exists; add --overwrite to replace it.")


def check_report_path(path: Path | None, signature: str, overwrite: bool) -> None:
    """Raises `UserError` if a report would replace any other kind of file without `overwrite`.

    Args:
        path: The report to write, if any.
        signature: A regular expression that matches the start of an earlier report of its kind.
        overwrite: Whether any file may be replaced.
    """
    if path is None or not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            prefix = file.read(_SIGNATURE_BYTES)
        if not prefix or re.match(signature.encode(), prefix, re.DOTALL):
            return
    check_overwrite_allowed(path, overwrite)
