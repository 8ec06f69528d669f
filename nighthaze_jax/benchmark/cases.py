"""The table of benchmark cases, and the loop that runs them."""

import functools
import gc
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import torch

from nighthaze_jax.benchmark import (
    commands,
    fog_steps,
    inference_cases,
    loading,
    night_steps,
    report,
)
from nighthaze_jax.benchmark.timing import Options, Row
from nighthaze_jax.runtime.file_writes import write_atomically

_CASES: dict[str, Callable[[Options], Iterator[Row]]] = {
    "prior_step": night_steps.time_prior_step,
    "refine_step": night_steps.time_refine_step,
    "fog_rgb_step": functools.partial(fog_steps.time_fog_step, "fog_rgb"),
    "fog_feedback_step": functools.partial(fog_steps.time_fog_step, "fog_feedback"),
    "augmentation": night_steps.time_augmentation,
    "loader": loading.time_loader,
    "clipiqa": inference_cases.time_clip_iqa,
    "vit_inference": inference_cases.time_vit_inference,
    "fog_inference": inference_cases.time_fog_inference,
    "compact_12mp": inference_cases.time_compact_inference,
    "commands": commands.time_commands,
    "scaling": night_steps.time_scaling,
}


def run_cases(names: Sequence[str], options: Options, json_file: Path) -> None:
    """Runs the named cases, prints their rows, and writes `json_file` and a plot next to it.

    `json_file` is rewritten after each case, so an interrupted run keeps its completed cases.
    """
    hardware = report.describe_hardware(options.precision)
    hardware["peak_gflops"] = round(report.measure_peak_gflops(options.precision))
    print(", ".join(f"{name} {value}" for name, value in hardware.items()))
    print(report.TABLE_HEADER, flush=True)
    results: list[Row] = []
    for name in names:
        for _, case_rows in itertools.groupby(_CASES[name](options), lambda row: row["case"]):
            rows = list(case_rows)
            if "flops" in rows[0]:  # Remeasure, since background load can lower one measurement.
                peak_gflops = round(report.measure_peak_gflops(options.precision))
                hardware["peak_gflops"] = max(hardware["peak_gflops"], peak_gflops)
            report.add_ratios(rows, hardware["peak_gflops"])
            print("\n".join(map(report.format_row, rows)), flush=True)
            results += rows
            record = {"hardware": hardware, "results": results}
            write_atomically(json_file, json.dumps(record, indent=2).encode())
        jax.clear_caches()  # Cached steps hold references to their stages' parameters.
        gc.collect()
        torch.cuda.empty_cache()
    if results:
        plot_file = json_file.with_name(f"{json_file.stem}-plot.png")
        report.write_plot(results, hardware, plot_file)
        print(f"Wrote {json_file} and {plot_file}.")
