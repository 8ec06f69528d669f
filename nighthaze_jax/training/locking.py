"""A lock that allows one live process per workdir, and never outlasts a killed one."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from nighthaze_jax.errors import StorageError, UserError
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.runtime.paths import is_gcs_path

HEARTBEAT_SECONDS = 5.0


@contextlib.contextmanager
def lock_workdir(workdir: Path) -> Iterator[None]:
    """Holds the lock on `workdir`. Raises `UserError` if a live run has it."""
    path = workdir / ".lock"
    with contextlib.ExitStack() as stack:
        try:
            if is_gcs_path(workdir):
                stack.enter_context(_hold_heartbeat_lock(path))
            else:  # The system releases this lock when its process dies.
                workdir.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path, blocking=False))
        except TimeoutError:
            raise UserError(
                f"another run is using {workdir}; stop it or change --workdir."
            ) from None
        yield


@contextlib.contextmanager
def _hold_heartbeat_lock(path: Path) -> Iterator[None]:
    """GCS has no locks, so the holder rewrites `path` periodically with a new token."""
    with contextlib.suppress(FileNotFoundError):
        previous_token = path.read_bytes()
        time.sleep(4 * HEARTBEAT_SECONDS)
        if path.read_bytes() != previous_token:
            raise TimeoutError

    def write_token() -> None:
        write_atomically(path, secrets.token_hex().encode())

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(StorageError, OSError):  # The next iteration retries.
                write_token()

    write_token()
    released, heartbeat_thread = (
        threading.Event(),
        threading.Thread(target=send_heartbeats, daemon=True),
    )
    heartbeat_thread.start()
    try:
        yield
    finally:
        released.set()
        heartbeat_thread.join()
        with contextlib.suppress(StorageError):  # A stale lock only delays the next run.
            path.unlink(missing_ok=True)
