"""Runs `nighthaze benchmark`, which raises `MismatchError` if a baseline's output differs."""

import json
import sys

import pytest
from helpers import run_cli, run_process

pytest.importorskip("torch", reason="needs the torch extra")

from nighthaze_jax.benchmark import timing
from nighthaze_jax.benchmark.baselines import steps
from nighthaze_jax.cli.benchmark import CASES

SMALLEST_SIZES = ("--model=vit_tiny", "--fog-model=fog_tiny", "--batch-size=1", "--repeats=1")
PYTORCH = ("pytorch_published", "pytorch_tuned")
# Case argument: (the cases that it reports, their baselines).
EXPECTED_ROWS = {
    "prior_step": (["prior_step"], PYTORCH),
    "refine_step": (["refine_step", "refine_step_cached"], PYTORCH),
    "fog_rgb_step": (["fog_rgb_step"], PYTORCH),
    "fog_feedback_step": (["fog_feedback_step"], PYTORCH),
    "augmentation": (["augmentation"], PYTORCH),
    "clipiqa": (["clipiqa"], PYTORCH),
    "vit_inference": (["vit_inference", "vit_inference_12mp"], PYTORCH),
    "fog_inference": (["fog_inference", "fog_inference_12mp"], PYTORCH),
    "compact_12mp": (["compact_small", "compact_12mp", "compact_12mp_balanced"], ["opencv"]),
    "loader": (["loader_1mp", "loader_12mp", "loader_cached"], []),
    "commands": (
        ["command_help", "command_dehaze_photo", "command_dehaze_folder", "command_first_step"],
        [],
    ),
    "scaling": ([], []),
}


def run_benchmark(directory, *arguments):
    """Returns the rows of the JSON, which is only written if there is at least one."""
    json_file = directory / "results.json"
    run_cli("benchmark", *arguments, *SMALLEST_SIZES, "--json", json_file)
    if not json_file.exists():
        return []
    record = json.loads(json_file.read_text())
    assert record["hardware"]["devices"] == "1 x cpu"
    assert all(row["seconds"] > 0 for row in record["results"])
    return record["results"]


def list_cases_and_systems(rows):
    return [(row["case"], row["system"]) for row in rows]


def test_benchmark_writes_json_plot_and_trace(tmp_path):
    rows = run_benchmark(tmp_path, "prior_step", "--baselines=published", "--trace", tmp_path)
    expected = [("prior_step", "nighthaze_jax"), ("prior_step", "pytorch_published")]
    assert list_cases_and_systems(rows) == expected
    jax_row, torch_row = rows
    assert jax_row["speedup"] == torch_row["seconds"] / jax_row["seconds"]
    assert {"first_calls_seconds", "peak_bytes", "share_of_peak", "slowest"} < jax_row.keys()
    assert (tmp_path / "results-plot.png").exists()
    assert any(tmp_path.glob("prior_step/**/*.xplane.pb"))


def test_benchmark_rejects_baseline_that_skips_its_update(tmp_path, monkeypatch):
    monkeypatch.setattr(steps.TorchTrainer, "apply_update", lambda self: None)
    with pytest.raises(timing.MismatchError, match="loss of step 2"):
        run_benchmark(tmp_path, "prior_step", "--baselines=published")


@pytest.mark.slow
@pytest.mark.parametrize("argument", CASES)
def test_case_matches_every_baseline(tmp_path, argument):
    cases, baselines = EXPECTED_ROWS[argument]
    expected = [(case, system) for case in cases for system in ("nighthaze_jax", *baselines)]
    assert list_cases_and_systems(run_benchmark(tmp_path, argument)) == expected


@pytest.mark.slow
def test_scaling_reports_each_device_count(tmp_path):
    command = sys.executable, "-m", "nighthaze_jax.cli", "benchmark", "scaling", *SMALLEST_SIZES
    output = run_process(*command, cwd=tmp_path, JAX_NUM_CPU_DEVICES="2")
    assert [line.split()[0] for line in output.splitlines()[2:4]] == ["scaling_1", "scaling_2"]
    assert len(list(tmp_path.glob("runs/benchmark-*"))) == 2
