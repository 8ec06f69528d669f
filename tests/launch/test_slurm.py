"""slurm.sh, against the fake Slurm commands of fake_tools.py."""

import os
import signal

import pytest


@pytest.mark.parametrize(("job_id", "submits"), [("", True), ("17", False)])
def test_starts_one_task_per_gpu(launcher, job_id, submits):
    launcher.run_script("slurm.sh", "--nodes 4 --partition gpu", SLURM_JOB_ID=job_id)
    *submissions, srun, python = launcher.read_calls()
    assert [call.tool for call in submissions] == ["sbatch"] * submits
    for call in submissions:
        assert {"--partition=gpu", "--signal=TERM@300", "--requeue"} < set(call.arguments)
    for call in (*submissions, srun):
        assert {"--nodes=4", "--ntasks-per-node=8", "--gpus-per-node=8"} < set(call.arguments)
    assert {"--distributed", *launcher.TRAINING_FLAGS} < set(python.arguments)
    assert python.environment == {"JAX_PLATFORMS": "cuda"}


def test_requests_no_gpus_for_cpu_tasks(launcher):
    launcher.run_script("slurm.sh", "--gpus-per-node 0 --tasks-per-node 2")
    sbatch, srun, python = launcher.read_calls()
    for call in (sbatch, srun):
        assert "--ntasks-per-node=2" in call.arguments
        assert not any(flag.startswith("--gpus") for flag in call.arguments)
    assert python.environment == {"JAX_PLATFORMS": "cpu"}


def test_exits_with_status_of_failed_task(launcher):
    launcher.enable_faults("training_fails")
    assert "has no images" in launcher.run_script("slurm.sh", exit_status=1)


@pytest.mark.parametrize("job_id", ["", "17"])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signal_to_process_group_saves_checkpoint(launcher, job_id, signal_number):
    launcher.enable_faults("runs_until_stopped")
    process = launcher.start_script("slurm.sh", SLURM_JOB_ID=job_id)
    launcher.wait_for_file("waiting")
    os.killpg(process.pid, signal_number)
    assert "Stopped and saved" in launcher.wait_for_exit(process, 130)


def test_second_ctrl_c_kills_tasks(launcher):
    launcher.enable_faults("runs_until_stopped", "save_hangs")
    process = launcher.start_script("slurm.sh", SLURM_JOB_ID="17")
    launcher.wait_for_file("waiting")
    os.killpg(process.pid, signal.SIGINT)
    assert any("Saving a checkpoint" in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGINT)
    launcher.wait_for_exit(process, 128 + signal.SIGKILL)


def test_signal_cancels_pending_step(launcher):
    launcher.enable_faults("step_pending")
    process = launcher.start_script("slurm.sh", SLURM_JOB_ID="17")
    launcher.wait_for_file("waiting")
    process.terminate()
    launcher.wait_for_exit(process, 128 + signal.SIGTERM)
    assert not launcher.read_calls("scancel", "python")
