import shlex

import pytest
from helpers import ROOT, read_metrics, run_process

from nighthaze_jax.cli import benchmark
from nighthaze_jax.main import main

STAGES = ["prior", "refine", "fog_gray", "fog_rgb", "fog_feedback"]


def list_commands(*options):
    """Returns the timeout and the arguments of each command in a dry run."""
    lines = run_process(ROOT / "launch/gpu_check.sh", "--dry-run", *options).splitlines()
    return [(int(words[3]), words[4:]) for words in map(shlex.split, lines)]


@pytest.mark.parametrize("section", ["correctness", "benchmark"])
def test_section_timeouts_sum_to_ten_minutes(section):
    assert sum(timeout for timeout, _ in list_commands("--sections", section)) == 600


def test_attention_test_runs_first_and_then_every_stage():
    attention, *stages = (arguments for _, arguments in list_commands()[:6])
    assert "def test_cudnn" in (ROOT / attention[-1]).read_text()
    assert [arguments[3] for arguments in stages] == [f"--config={name}:paper" for name in STAGES]


def test_benchmark_section_names_existing_cases():
    _, arguments = list_commands("--sections=benchmark")[0]
    assert set(arguments[2:-2]) < set(benchmark.CASES)


@pytest.mark.slow
def test_offline_training_commands_run_at_test_size(tmp_path):
    for _, arguments in list_commands("--offline", "--output", tmp_path)[1:6]:
        main([argument.replace(":paper", ":test") for argument in arguments[3:]])
    (directory,) = tmp_path.iterdir()
    assert [read_metrics(directory / stage)[-1]["step"] for stage in STAGES] == [20] * 5
