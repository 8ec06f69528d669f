"""Asynchronous Orbax checkpoints, verified by a checksum on restore."""

import contextlib
import functools
import logging
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from nighthaze_jax.errors import StorageError, UserError
from nighthaze_jax.runtime.gcs import move_directory
from nighthaze_jax.runtime.paths import is_gcs_path, parse_path, resolve_path
from nighthaze_jax.training.compiled_stage import TrainState
from nighthaze_jax.training.multihost import run_on_all_hosts, run_on_primary_host, sum_across_hosts

PendingMetrics = list[dict[str, float]]

_COMMIT_FILE = "commit_success.txt"  # In GCS, Orbax ignores a checkpoint without it.
# TensorStore raises ValueError for every status. These report a failed request, not invalid data.
_REQUEST_FAILURE = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED"
    r"|UNAVAILABLE): |CURL error|http_response_code='(?!404|416)"
)

_log = logging.getLogger(__name__)


class Checkpoints:
    """Stores the state with the metrics since the last log line, so a resumed log is identical.

    Attributes:
        steps: The steps that had a committed checkpoint at construction, in descending order.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = epath.Path(resolve_path(directory))
        self._exit_stack = contextlib.ExitStack()
        self.steps = run_on_primary_host(self._list_committed_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._translate_save_errors():
            self._exit_stack.close()  # Waits for a save in progress.

    def save_state(self, step: int, state: TrainState, pending_metrics: PendingMetrics) -> None:
        """Waits for the previous save, and starts an asynchronous one."""
        metadata = ocp.args.JsonSave(
            {"unlogged": pending_metrics, "checksum": _compute_checksum(state)}
        )
        with self._translate_save_errors():
            self._manager.wait_until_finished()
            run_on_primary_host(lambda: self._check_disk_space(state))
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), log=metadata)
            self._manager.save(step, args=items, force=True)

    def wait_for_save(self) -> None:
        """Blocks until the last save is committed, and raises if it failed."""
        with self._translate_save_errors():
            self._manager.wait_until_finished()

    def check_for_errors(self) -> None:
        """Raises if an asynchronous save has failed."""
        with self._translate_save_errors():
            self._manager.check_for_errors()

    def restore_latest(self, shapes: TrainState) -> tuple[TrainState, PendingMetrics]:
        """Returns the newest valid checkpoint, and quarantines corrupt ones that are newer.

        Raises:
            StorageError: A GCS request failed. No checkpoint was moved.
            UserError: No checkpoint is valid. No checkpoint was moved.
        """
        corrupt_steps: dict[int, UserError] = {}
        for step in self.steps:
            try:
                state, metadata = run_on_all_hosts(functools.partial(self._read_step, step, shapes))
                if "checksum" in metadata and metadata["checksum"] != _compute_checksum(state):
                    raise UserError("checksum mismatch")
            except UserError as error:
                corrupt_steps[step] = error
                continue
            # An older checkpoint restored, so the errors came from the files, not from `shapes`.
            run_on_primary_host(lambda: self._quarantine_corrupt(corrupt_steps))
            return state, metadata["unlogged"]
        raise UserError(
            f"no checkpoint in {self._directory} can be read ({corrupt_steps[self.steps[0]]}); "
            "restore that directory from a backup, or start again in a new --workdir."
        )

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        """Created lazily, because its constructor raises on a corrupt checkpoint."""
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        return self._exit_stack.enter_context(
            ocp.CheckpointManager(self._directory, options=options)
        )

    def _check_disk_space(self, state: TrainState) -> None:
        """Orbax would fail asynchronously, with a traceback from each of its threads."""
        required_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        if (
            not is_gcs_path(self._directory)
            and shutil.disk_usage(self._directory).free < required_bytes
        ):
            raise OSError(f"it needs {required_bytes / 1e6:,.1f} MB, and the disk has less")

    def _list_committed_steps(self) -> list[int]:
        steps = ocp.utils.checkpoint_steps(self._directory) if self._directory.exists() else []
        return sorted(steps, reverse=True)

    def _read_step(self, step: int, shapes: TrainState) -> tuple[TrainState, dict]:
        # Unlike the manager, a handler waits for no other host, which may have failed.
        directory, arguments = self._directory / str(step), ocp.args.StandardRestore(shapes)
        try:
            metadata = ocp.JsonCheckpointHandler().restore(directory / "log")
            ocp.metadata.metadata_store(enable_write=False).read(directory / "_CHECKPOINT_METADATA")
            state = ocp.StandardCheckpointHandler().restore(directory / "state", args=arguments)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            self._raise_request_failure(error, f"restoring {directory}")
            raise UserError(_format_root_cause(error)) from error
        return state, metadata

    def _quarantine_corrupt(self, corrupt_steps: dict[int, UserError]) -> None:
        for step, reason in corrupt_steps.items():
            destination = self._directory / f"damaged-{step}-{secrets.token_hex(2)}"
            source = self._directory / str(step)
            if is_gcs_path(source):
                move_directory(parse_path(source), parse_path(destination), _COMMIT_FILE)
            else:
                source.rename(destination)
            _log.warning(
                "Checkpoint %d is corrupt (%s), and was moved to %s.", step, reason, destination
            )

    def _raise_request_failure(self, error: BaseException, operation: str) -> None:
        """Raises `StorageError` if a failed GCS request is among the causes of `error`."""
        if not is_gcs_path(self._directory):
            return
        for cause in _iterate_causes(error):
            if isinstance(cause, StorageError):
                raise StorageError(operation, cause.reason) from error
            if _REQUEST_FAILURE.search(str(cause)):
                raise StorageError(operation, _format_root_cause(cause)) from error

    @contextlib.contextmanager
    def _translate_save_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self._raise_request_failure(error, f"saving a checkpoint in {self._directory}")
            raise UserError(
                f"cannot save a checkpoint in {self._directory} ({_format_root_cause(error)}); if "
                "the disk is full, free some space. The same command resumes from the last one."
            ) from error


def _compute_checksum(state: TrainState) -> int:
    """Sums all bits, independent of sharding. Orbax does not detect modified array bytes."""
    total = 0
    for leaf in jax.tree.leaves(state):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        for shard in leaf.addressable_shards:
            if shard.replica_id == 0:
                total += int(np.asarray(shard.data).view(f"u{leaf.itemsize}").sum(dtype=np.uint32))
    return sum_across_hosts(total)


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _iterate_causes(member)
    if cause := error.__cause__ or error.__context__:
        yield from _iterate_causes(cause)


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split(" [source locations")[0].split(" [tensorstore")[0].split())
