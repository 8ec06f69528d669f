"""`metrics.jsonl` and TensorBoard's events."""

import contextlib
import json
import logging
import math
import tempfile
import time
from pathlib import Path

import tensorboardX

from nighthaze_jax.errors import StorageError
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.runtime.paths import is_gcs_path

_METRICS_FILE = "metrics.jsonl"
_UPLOAD_INTERVAL_SECONDS = 30

_log = logging.getLogger(__name__)


class LogFiles:
    """Appends to the log files from `step` on.

    GCS objects are immutable, so there the files grow in a temporary directory and are uploaded.
    """

    def __init__(self, workdir: Path, step: int) -> None:
        self._workdir = self._local_directory = workdir
        self._exit_stack, self._last_upload_time = contextlib.ExitStack(), time.monotonic()
        if is_gcs_path(workdir):
            self._local_directory = Path(
                self._exit_stack.enter_context(tempfile.TemporaryDirectory())
            )
        write_atomically(
            self._local_directory / _METRICS_FILE, _read_lines_up_to(workdir / _METRICS_FILE, step)
        )
        self._exit_stack.callback(self._upload_or_warn)
        writer = tensorboardX.SummaryWriter(
            str(self._local_directory), purge_step=step + 1 if step else None
        )
        self._summary_writer = self._exit_stack.enter_context(writer)

    def close(self) -> None:
        """Flushes and uploads the files."""
        self._exit_stack.close()

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Appends one line. JSON gets `null` for a value that is not finite."""
        serializable = {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        }
        with (self._local_directory / _METRICS_FILE).open("a") as file:
            file.write(json.dumps({"step": step, **serializable}) + "\n")
        for name, value in metrics.items():
            self._summary_writer.add_scalar(name, value, step)
        if time.monotonic() > self._last_upload_time + _UPLOAD_INTERVAL_SECONDS:
            self._upload_or_warn()

    def upload_files(self) -> None:
        """Uploads the files if the workdir is in GCS. Raises `StorageError` if that fails."""
        if not is_gcs_path(self._workdir):
            return
        try:
            for file in self._local_directory.iterdir():
                # A snapshot, because TensorBoard's thread may append during the upload.
                write_atomically(self._workdir / file.name, file.read_bytes())
        finally:
            self._last_upload_time = time.monotonic()

    def _upload_or_warn(self) -> None:
        try:
            self.upload_files()
        except StorageError as error:
            _log.warning("Cannot upload the logs to %s (%s).", self._workdir, error.reason)


def _read_lines_up_to(path: Path, step: int) -> bytes:
    """Drops the lines that a killed run logged after `step`, including a truncated one."""
    retained_lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):
            if json.loads(line)["step"] <= step:
                retained_lines.append(line + b"\n")
    return b"".join(retained_lines)
