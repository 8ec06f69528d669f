"""The gcsfs file system behind `gs://` paths, and the operations that `etils.epath` lacks."""

import functools
import logging
import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib import parse

from nighthaze_jax.errors import StorageError, UserError

_RANGE_NOT_SATISFIABLE = 416  # gcsfs treats this status as the end of the file.


@functools.cache
def get_filesystem() -> Any:
    """Returns the gcsfs instance that epath, Orbax and TFDS share, configured on the first call.

    A request that still fails after gcsfs's retries raises `StorageError`. gcsfs's own exceptions
    are ambiguous: a dropped connection or a 502 is an `OSError`, for which `is_dir` returns False.
    """
    os.environ.setdefault("EPATH_USE_TF", "false")  # epath prefers TensorFlow if it is installed.
    from etils.epath import backend

    try:
        filesystem: Any = backend.fsspec_backend.fs("gs://")
    except ImportError as error:
        raise UserError("gs:// paths need gcsfs; install the `gcs` extra.") from error
    # A cached listing would hide what other hosts and TensorStore have written since.
    filesystem.dircache.use_listings_cache = False
    filesystem._request = _translate_request_errors(filesystem._request)
    # gcsfs logs a traceback for each request error before it raises that error.
    logging.getLogger("gcsfs").addFilter(lambda record: record.funcName != "retry_request")
    return filesystem


def list_objects(directory: Path) -> list[str]:
    """Returns the name of each object at any depth under `directory`, relative to it."""
    prefix = str(directory).removeprefix("gs://").rstrip("/") + "/"
    names = get_filesystem().find(prefix)
    # A name that ends in a slash is a placeholder for a directory.
    return [name.removeprefix(prefix) for name in names if not name.endswith("/")]


def upload_file(source: Path, destination: Path) -> None:
    """Replaces the object `destination` with the local file `source`, or leaves it unchanged.

    A file from `open("wb")` would commit the partial content when it is closed after an error.
    """
    get_filesystem().put_file(str(source), str(destination))


def move_directory(source: Path, destination: Path, commit_file: str) -> None:
    """Moves every object under `source` to `destination`, which GCS cannot do atomically.

    The object named `commit_file` is copied last and deleted first, so after an interruption a
    directory that contains it is complete.
    """
    names = sorted(list_objects(source), key=lambda name: name == commit_file)
    for name in names:
        get_filesystem().cp_file(str(source / name), str(destination / name))
    for name in reversed(names):
        (source / name).unlink(missing_ok=True)  # A retried deletion may have succeeded before.


def _translate_request_errors(
    send_request: Callable[..., Awaitable[Any]],
) -> Callable[..., Awaitable[Any]]:
    async def send_translated(method: str, path: str, *arguments: str, **options: Any) -> Any:
        try:
            return await send_request(method, path, *arguments, **options)
        except Exception as error:
            if _is_handled_by_gcsfs(error, path):
                raise
            resource = parse.unquote(parse.urlsplit(path).path).replace("{}", "%s")
            resource = resource % arguments if arguments else resource
            reason = " ".join(f"{type(error).__name__} {error}".split())
            raise StorageError(f"{method} {resource}", reason) from error

    return send_translated


def _is_handled_by_gcsfs(error: Exception, request_path: str) -> bool:
    """Whether `error` is a regular response, which gcsfs or its caller interprets."""
    # Without the permission storage.buckets.get, gcsfs falls back to listing the bucket.
    is_bucket_forbidden = type(error) is OSError and re.fullmatch(r"b/[^/]+", request_path)
    return (
        isinstance(error, FileNotFoundError | FileExistsError)
        or getattr(error, "code", None) == _RANGE_NOT_SATISFIABLE
        or bool(is_bucket_forbidden)
    )
