"""The benchmark's table, plot and hardware description."""

import importlib.metadata
import os
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cpuinfo
import jax
import torch
from matplotlib.figure import Figure

from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Row
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.file_writes import atomic_write_path
from nighthaze_jax.runtime.platforms import describe_devices, detect_platform

_ROW_FORMAT = "{:<22}{:<18}{:>9}{:>20}{:>10}{:>10}{:>9}{:>8}  {}"
TABLE_HEADER = _ROW_FORMAT.format(
    *("case", "system", "seconds", "range", "images/s", "first, s", "peak GB", "of peak"), ""
).rstrip()


def describe_hardware(precision: str) -> dict[str, Any]:
    """Returns the processor, the devices, the resolved dtype and the library versions."""
    return {
        "processor": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
        "devices": describe_devices(),
        "precision": ExecutionSettings(detect_platform(), precision).dtype.name,
        **{name: importlib.metadata.version(name) for name in ("nighthaze-jax", "jax", "torch")},
    }


def measure_peak_gflops(precision: str) -> float:
    """Returns the best GFLOP/s of a large matmul. On a CPU, it tries both JAX and PyTorch."""
    platform = detect_platform()
    size = 8192 if platform.is_accelerator else 2048
    dtype = ExecutionSettings(platform, precision).dtype
    jax_matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    matmuls: list[Callable[[], object]] = [lambda: (jax_matrix @ jax_matrix).block_until_ready()]
    if not platform.is_accelerator:
        torch_matrix = torch.randn(size, size, dtype=getattr(torch, dtype.name))
        matmuls.append(lambda: torch_matrix @ torch_matrix)
    seconds = min(min(timeit.repeat(matmul, number=1, repeat=3)) for matmul in matmuls)
    return 2e-9 * size**3 / seconds


def add_ratios(rows: list[Row], peak_gflops: float) -> None:
    """Adds `share_of_peak` and `speedup` to one case's rows. `rows[0]` is the JAX system's."""
    for row in rows:
        if "flops" in row:
            row["share_of_peak"] = row["flops"] / row["seconds"] / (1e9 * peak_gflops)
    if baseline_seconds := [row["seconds"] for row in rows if row["system"] != JAX_SYSTEM]:
        rows[0]["speedup"] = min(baseline_seconds) / rows[0]["seconds"]


def format_row(row: Row) -> str:
    """Returns one line of the table, aligned with `TABLE_HEADER`."""

    def format_cell(key: str, format_spec: str, scale: float = 1) -> str:
        return format(row[key] * scale, format_spec) if row.get(key) else ""

    notes = [f"{row['speedup']:.2f}x the fastest baseline"] if "speedup" in row else []
    return _ROW_FORMAT.format(
        row["case"],
        row["system"],
        format_cell("seconds", ".4g"),
        f"{row['fastest']:.3g} to {row['slowest']:.3g}" if "fastest" in row else "",
        format_cell("images", ".2f", 1 / row["seconds"]),
        format_cell("first_calls_seconds", ".1f"),
        format_cell("peak_bytes", ".2f", 1e-9),
        format_cell("share_of_peak", ".0%"),
        "; ".join(notes + ([row["note"]] if "note" in row else [])),
    ).rstrip()


def write_plot(rows: list[Row], hardware: dict[str, Any], path: Path) -> None:
    """Writes a PNG with one bar per row, normalized to the slowest system of the row's case."""
    figure = Figure((9, 1 + 0.25 * len(rows)), layout="constrained")
    axes, systems = figure.subplots(), list(dict.fromkeys(row["system"] for row in rows))
    slowest = {row["case"]: row["seconds"] for row in sorted(rows, key=lambda row: row["seconds"])}
    bars = axes.barh(
        [f"{row['case']}: {row['system']}" for row in rows],
        [row["seconds"] / slowest[row["case"]] for row in rows],
        color=[f"C{systems.index(row['system'])}" for row in rows],
    )
    axes.bar_label(bars, [f"{row['seconds']:.3g} s" for row in rows], padding=3)
    axes.set(xlim=(0, 1.15), ylim=(len(rows), -1), xticks=[], xlabel="Time; shorter is faster")
    title = "{processor}, {devices}, {precision}, JAX {jax}, PyTorch {torch}"
    figure.suptitle(title.format(**hardware), fontsize=10)
    with atomic_write_path(path) as partial_path:
        figure.savefig(partial_path, format="png")
