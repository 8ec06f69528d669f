"""A workdir's `config.json`, and checks that a run may use the workdir."""

import contextlib
import json
import logging
import secrets
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.training.multihost import is_primary_host, run_on_all_hosts, run_on_primary_host
from nighthaze_jax.weights.model_file import FILE_NAME

FORMAT_VERSION = 1
_RESULT_PATTERNS = ("checkpoints/[0-9]*", "*.safetensors")
# These change how a run is executed or reported, or its length, but not its examples or method.
_MUTABLE_FIELDS = (
    *("steps", "log_every", "val_every", "val_examples", "checkpoint_every"),
    *("precision", "accumulate", "remat", "mesh", "loader", "format_version"),
)

_log = logging.getLogger(__name__)


def describe_run(config: ConfigDict, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `config.json`. `inputs` identifies each stream's data."""
    record = {"format_version": FORMAT_VERSION, **config.to_dict(), "inputs": inputs}
    return json.loads(json.dumps(record))


def check_same_run(workdir: Path, record: dict[str, Any]) -> None:
    """Raises `UserError` if `workdir` has results of a run with another config or other data."""
    stored = _read_record(workdir)
    if stored is None or not any(any(workdir.glob(pattern)) for pattern in _RESULT_PATTERNS):
        return
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(f"a later release wrote {workdir}; upgrade nighthaze-jax.")
    if differences := _describe_differences(stored, record, _MUTABLE_FIELDS):
        raise UserError(f"{workdir} holds another run ({differences}); choose a new --workdir.")
    if stored["steps"] < record["steps"]:
        _log.info(
            "steps rises from %d to %d: the learning rate continues on the longer schedule, so "
            "it increases if it had decayed.",
            *(stored["steps"], record["steps"]),
        )


def check_has_no_model(workdir: Path) -> None:
    """Raises `UserError` if a run from step 0 would replace the result of an earlier run."""
    if (path := workdir / FILE_NAME).exists():
        raise UserError(
            f"{workdir} has a trained model but no checkpoint to resume from; choose a new "
            f"--workdir, and add --config.init_from={path} to continue from its weights."
        )


def check_workdir_is_shared(workdir: Path, record: dict[str, Any]) -> None:
    """Raises `UserError` unless all hosts see the same `workdir` and have the same `record`."""
    if jax.process_count() == 1:
        return
    # A random name, so that no host has cached its absence.
    marker = workdir / run_on_primary_host(lambda: f".shared-{secrets.token_hex(8)}")
    run_on_primary_host(
        lambda: marker.write_text("A test of whether all hosts see this directory.")
    )
    primary_record = run_on_primary_host(lambda: record)

    def compare_with_primary_host() -> None:
        if not marker.exists():
            raise UserError(f"the hosts do not share {workdir}; use a gs:// path or a shared disk.")
        if differences := _describe_differences(primary_record, record, ("loader",)):
            raise UserError(f"the hosts differ ({differences}); give all the same flags and files.")

    try:
        run_on_all_hosts(compare_with_primary_host)
    finally:
        if is_primary_host():
            marker.unlink()


def write_record(workdir: Path, record: dict[str, Any]) -> None:
    """Writes the result of `describe_run` to `config.json`."""
    write_atomically(workdir / "config.json", json.dumps(record, indent=2).encode())


def _describe_differences(
    first: dict[str, Any], second: dict[str, Any], ignored: tuple[str, ...]
) -> str:
    old, new = (traverse_util.flatten_dict(tree, sep=".") for tree in (first, second))
    return "; ".join(
        f"{name} was {old[name]!r} and is now {new[name]!r}"
        for name in sorted(old.keys() & new.keys())
        if old[name] != new[name] and name.split(".")[0] not in ignored
    )


def _read_record(workdir: Path) -> dict[str, Any] | None:
    """Returns the stored record, or None if `workdir` has no file that a run would overwrite."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        stored = json.loads((workdir / "config.json").read_bytes())
        if isinstance(stored, dict) and {"format_version", "stage"} <= stored.keys():
            return stored
    for pattern in (
        "config.json",
        "metrics.jsonl",
        "checkpoints/*",
        "samples/*",
        *_RESULT_PATTERNS,
    ):
        for path in workdir.glob(pattern):
            raise UserError(f"{path} was not written by nighthaze-jax; choose a new --workdir.")
    return None
