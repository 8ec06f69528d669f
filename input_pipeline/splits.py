"""Train/validation splits of file lists, and the hashes that keep the splits disjoint."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.records import Files, Records
from nighthaze_jax.runtime.paths import is_gcs_path, resolve_path

_MIN_VALIDATION_STRIDE = 20
_TARGET_VALIDATION_COUNT = 128


def get_origin_hashes(files: Files) -> np.ndarray:
    """Returns uint64 [file_count]: the hash of each file's resolved path.

    A file has the same hash through any symlink, and inside a data set prepared from it.
    """
    if isinstance(files, Records):
        return files.origin_hashes
    return _hash_paths(map(resolve_path, files))


def get_origin_aliases(files: Files) -> np.ndarray:
    """Returns uint64 [file_count, 2]: each file's origin hash, and that of earlier releases.

    They hashed `gs://bucket/name` as `WORKING_DIRECTORY/gs:/bucket/name`, and the data sets
    that they prepared store those hashes, which match only in the same working directory.
    """
    current = legacy = get_origin_hashes(files)
    if not isinstance(files, Records) and any(map(is_gcs_path, files)):
        legacy = _hash_paths(Path(str(path)).absolute() for path in files)
    return np.stack([current, legacy], axis=1)


def hash_file_list(files: Files) -> str:
    """Returns a digest of the file names that is independent of the directory's mount point."""
    if isinstance(files, Records):
        content = files.digest.encode() + files.example_indices.tobytes()
    else:
        content = b"\0".join(map(os.fsencode, _strip_common_directory(files)))
    return hashlib.sha256(content).hexdigest()[:12]


def select_files(files: Files, indices: np.ndarray) -> Files:
    """Returns the files at `indices`."""
    if isinstance(files, Records):
        return files.select_indices(indices)
    return [files[index] for index in indices]


def get_validation_indices(file_count: int) -> np.ndarray:
    """Returns the indices to hold out when `data.val` is unset: every 20th, up to about 128."""
    stride = max(_MIN_VALIDATION_STRIDE, file_count // _TARGET_VALIDATION_COUNT)
    return np.arange(0, file_count, stride)


def get_train_indices(files: Files, reserved_hashes: np.ndarray, field: str) -> np.ndarray:
    """Returns the indices of the files that are not reserved for validation or testing.

    Args:
        files: The candidates for training.
        reserved_hashes: A result of `get_origin_hashes` or `get_origin_aliases`.
        field: The config field to name if no file remains.
    """
    indices = np.flatnonzero(~np.isin(get_origin_aliases(files), reserved_hashes).any(axis=1))
    if not len(indices):
        raise UserError(
            f"{field} has no training images after excluding {len(reserved_hashes)} validation "
            "images; add images, or set data.val to different ones."
        )
    return indices


def _hash_paths(paths: Iterable[Path]) -> np.ndarray:
    hashes = (hashlib.sha256(os.fsencode(path)).digest()[:8] for path in paths)
    return np.frombuffer(b"".join(hashes), "<u8")


def _strip_common_directory(paths: Sequence[Path]) -> list[str]:
    depth = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071
    return [os.sep.join(path.parts[depth:]) for path in paths]  # noqa: PTH118
