"""What the launch scripts share, and gpus.sh."""

import shutil
import subprocess

import pytest
from helpers import ROOT


def test_shellcheck_passes():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", "-x", *ROOT.glob("launch/*.sh")], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("gpus.sh", ""),
        ("slurm.sh", ""),
        ("tpu_pod.sh", "--name=p --zone=z --type=t --runtime=r --workdir=gs://b/run"),
    ],
)
def test_dry_run_prints_training_command_and_calls_no_tool(launcher, script, options):
    assert "nighthaze_jax.main" in launcher.run_script(script, f"--dry-run {options}")
    assert not launcher.read_calls()


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        ("gpus.sh", "--nodes 2", "unknown option --nodes"),
        ("slurm.sh", "--gpus-per-node all", "--gpus-per-node must be an integer >= 0, got 'all'"),
        ("slurm.sh", "--tasks-per-node 2", "--tasks-per-node (2) must equal --gpus-per-node (8)"),
        ("tpu_pod.sh", "--name p", "--zone is required"),
    ],
)
def test_invalid_option_is_rejected_before_any_call(launcher, script, options, message):
    assert message in launcher.run_script(script, options, exit_status=1)
    assert not launcher.read_calls()


def test_gpus_script_starts_one_process_on_selected_gpus(launcher):
    launcher.run_script("gpus.sh", "--gpus 2,3")
    (call,) = launcher.read_calls()
    assert call.arguments == ["-m", "nighthaze_jax.main", *launcher.TRAINING_FLAGS]
    assert call.environment == {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": "2,3"}
