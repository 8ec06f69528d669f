"""Output verification, timing and memory measurement for the systems of one case."""

import dataclasses
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import torch

from nighthaze_jax.runtime import malloc

JAX_SYSTEM = "nighthaze_jax"

Row = dict[str, Any]  # One entry of the JSON's `results`.
Runs = Mapping[str, Callable[[], object]]  # By system name. Each blocks until its device is done.

# A fast case repeats until its total time reaches _MIN_SECONDS, or up to _MAX_REPEATS times.
_MIN_SECONDS = 2.0
_MAX_REPEATS = 50


class MismatchError(RuntimeError):
    """A system's output failed verification, so its time would not be comparable."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The benchmark's resolved flags.

    Attributes:
        model: The ViT architecture's name.
        fog_model: The fog architecture's name.
        batch_size: The batch size, or None for each case's default.
        precision: `auto`, `float32` or `bfloat16`.
        repeats: The minimum number of timed calls per system.
        baselines: The PyTorch modes to run, from `published` and `tuned`.
        paper_sizes: Whether to use the papers' crop sizes and label stride.
        trace: The directory for profiler traces, if any.
    """

    model: str
    fog_model: str
    batch_size: int | None
    precision: str
    repeats: int
    baselines: tuple[str, ...]
    paper_sizes: bool
    trace: Path | None


def check_outputs_match(
    runs: Mapping[str, Callable[[], Mapping[str, Any]]], tolerance: float
) -> dict[str, float]:
    """Runs each system once, and compares its outputs with those of the JAX system.

    Args:
        runs: By system name, a function that returns named scalars or arrays. JAX's comes first.
        tolerance: The maximum relative L2 error of each output.

    Returns:
        Each system's time in seconds, including compilation.

    Raises:
        MismatchError: An output's error exceeds `tolerance` or is NaN.
    """
    outputs, seconds = {}, {}
    for name, run in runs.items():
        start_time = time.perf_counter()
        outputs[name] = run()
        seconds[name] = time.perf_counter() - start_time
        for key, expected in outputs[JAX_SYSTEM].items():
            difference = np.subtract(outputs[name][key], expected)
            error = np.linalg.norm(difference) / np.linalg.norm(expected)
            if not error <= tolerance:
                raise MismatchError(
                    f"{key} in {name} has a relative error of {error:.2g} against {JAX_SYSTEM}; "
                    f"the tolerance is {tolerance:g}."
                )
    return seconds


def time_systems(
    case: str,
    runs: Runs,
    options: Options,
    warmup_seconds: Mapping[str, float] | None,
    **details: Any,
) -> list[Row]:
    """Times the systems in round-robin order, so that background load affects them equally.

    Args:
        case: The case name for the rows.
        runs: The function to time, by system name.
        options: Provides `repeats` and `trace`.
        warmup_seconds: Each system's time during verification. None skips the warm-up call, the
            memory measurement and the trace.
        **details: Additional keys for every row.

    Returns:
        One row per system, whose `seconds` is the median.
    """
    for run in runs.values() if warmup_seconds else ():
        run()  # The process's heap grows for one more round after verification.
    times: dict[str, list[float]] = {name: [] for name in runs}
    while len(times[JAX_SYSTEM]) < options.repeats or (
        sum(map(sum, times.values())) < _MIN_SECONDS and len(times[JAX_SYSTEM]) < _MAX_REPEATS
    ):
        for name, run in runs.items():
            start_time = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start_time)

    rows = [
        {"case": case, "system": name, "seconds": statistics.median(seconds)}
        | {"fastest": min(seconds), "slowest": max(seconds), "repeats": len(seconds), **details}
        for name, seconds in times.items()
    ]
    if warmup_seconds:
        for row, (name, run) in zip(rows, runs.items(), strict=True):
            row["first_calls_seconds"] = warmup_seconds[name]
            row["peak_bytes"] = _measure_peak_memory(run)
        if options.trace:
            with jax.profiler.trace(options.trace / case):
                runs[JAX_SYSTEM]()
    return rows


def _measure_peak_memory(run: Callable[[], object]) -> int:
    """Returns the peak bytes that `run` adds to the weights and state that are already resident."""
    process, finished = psutil.Process(), threading.Event()

    def get_bytes_in_use() -> int:
        if stats := jax.local_devices()[0].memory_stats():
            return stats["bytes_in_use"] + torch.cuda.memory_allocated()
        return process.memory_info().rss

    def poll_memory() -> None:
        while not finished.wait(0.001):
            samples.append(get_bytes_in_use())

    malloc.release_freed_memory()
    torch.cuda.empty_cache()
    samples, poller = [get_bytes_in_use()], threading.Thread(target=poll_memory)
    poller.start()
    try:
        run()
    finally:
        finished.set()
        poller.join()
    return max(samples) - samples[0]
