"""Coordination between hosts. Every host must call these functions, in the same order."""

import logging
import math
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
import numpy as np
from jax.experimental import multihost_utils

from nighthaze_jax.errors import StorageError, UserError

_CHUNK_BYTES = 2**26  # Each broadcast chunk occupies memory on every device.


def connect_hosts(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Initializes JAX's distributed runtime.

    Without a `coordinator`, JAX detects the cluster from Slurm, Open MPI, Kubernetes or a TPU pod.
    """
    on_loopback = coordinator and coordinator.startswith(("localhost:", "127."))
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if on_loopback else None,
            shutdown_timeout_seconds=30,  # A host that fails alone waits this long for the others.
        )
    except ValueError as error:
        raise UserError(f"{error} Give --coordinator, --num-processes and --process-id.") from error


def synchronize_hosts() -> None:
    """Waits for all hosts, and limits the log of all but the primary host to warnings."""
    if jax.process_count() == 1:
        return
    if not jax.distributed.is_initialized():
        raise UserError(f"this process is one of {jax.process_count()} hosts; add --distributed.")
    if not is_primary_host():
        logging.getLogger("nighthaze_jax").setLevel(logging.WARNING)
    # The first collective has a short timeout, which the primary host's downloads would exceed.
    multihost_utils.sync_global_devices("begin")


def is_primary_host() -> bool:
    """Returns whether this is process 0, which does the logging and the downloads."""
    return jax.process_index() == 0


def run_on_all_hosts[Result](function: Callable[[], Result]) -> Result:
    """Returns this host's result. An expected error on any host is raised on all of them."""
    if jax.process_count() == 1:
        return function()
    failure: Exception | None = None
    priority = 0  # A StorageError takes precedence: the caller must not take it for corruption.
    try:
        result = function()
    except (UserError, OSError) as error:
        failure, priority = UserError(f"{error} (host {jax.process_index()})"), 1
    except StorageError as error:
        operation = f"{error.operation} on host {jax.process_index()}"
        failure, priority = StorageError(operation, error.reason), 2
    priorities = multihost_utils.process_allgather(np.array(priority, np.int32))
    if priorities.any():
        raise _broadcast_object(failure, source_process=int(priorities.argmax()))
    return result


def run_on_primary_host[Result](function: Callable[[], Result]) -> Result:
    """Calls `function` on the primary host only, and returns its pickled result on every host."""
    if jax.process_count() == 1:
        return function()
    return _broadcast_object(
        run_on_all_hosts(lambda: function() if is_primary_host() else None), source_process=0
    )


def sum_across_hosts(value: int) -> int:
    """Returns the sum of every host's `value`, modulo 2**32."""
    local_value = np.array(value % 2**32, np.uint32)
    return int(multihost_utils.process_allgather(local_value).sum(dtype=np.uint32))


def gather_to_primary_host(tree: Any) -> Any:
    """Returns `tree` with unsharded NumPy leaves on the primary host, and with None on others."""

    def gather_leaf(leaf: Any) -> np.ndarray | None:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(leaf) if is_primary_host() else None

    return jax.tree.map(gather_leaf, tree)


def _broadcast_object(value: Any, source_process: int) -> Any:
    is_source = jax.process_index() == source_process
    content = cloudpickle.dumps(value) if is_source else b""

    def broadcast_array(array: np.ndarray) -> np.ndarray:
        return np.asarray(multihost_utils.broadcast_one_to_all(array, is_source), array.dtype)

    size_in_kib = int(broadcast_array(np.array(math.ceil(len(content) / 1024), np.int32)))
    padded = np.frombuffer(bytearray(content.ljust(1024 * size_in_kib, b"\0")), np.uint8)
    for offset in range(0, len(padded), _CHUNK_BYTES):
        padded[offset : offset + _CHUNK_BYTES] = broadcast_array(
            padded[offset : offset + _CHUNK_BYTES]
        )
    return value if is_source else pickle.loads(padded.data)
