"""tpu_pod.sh and the real tpu_worker.sh, against the fake gcloud of fake_tools.py.

The fake connects to one worker at a time, and training waits for all workers, so a launcher that
ran training in the foreground of `ssh` would deadlock in each of these tests.
"""

import json
import os
import shutil
import signal
import subprocess

import pytest
from helpers import ROOT, run_process

OPTIONS = "--name=p --zone z --type=t --runtime=r --poll-seconds=0 --spot --workdir gs://b/run"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="workers need util-linux")


def run_launcher(launcher, options="", exit_status=0):
    return launcher.run_script("tpu_pod.sh", f"{OPTIONS} {options}", exit_status)


def create_existing_pod(launcher, node_count=1):
    (launcher.root / "pod_state").write_text("ACTIVE")
    for node in range(node_count):
        for worker in range(2):
            (launcher.root / f"workers/node{node}-{worker}").mkdir(parents=True)


def list_pod_events(launcher, worker="node0-0"):
    """The pod's creations and deletions, and the runs on `worker`, in order."""
    events = []
    for tool, arguments, environment in launcher.read_calls("gcloud", "python"):
        if tool == "gcloud":
            events += {"create", "delete"} & set(arguments)
        elif arguments[0] == "-m" and environment["HOSTNAME"] == worker:
            events.append("trial" if "--config.steps=1" in arguments else "train")
    return " ".join(events)


def test_trains_on_every_worker_of_every_slice_and_prints_log(launcher):
    output = run_launcher(launcher, "--slices 2")
    for worker in ("node0-0", "node0-1", "node1-0", "node1-1"):
        assert list_pod_events(launcher, worker) == "create trial trial train delete"
    assert output.count("[node1-1] step 10: loss 0.5\n") == 1
    for call in launcher.read_calls("python"):
        assert call.arguments[0] == "-c" or set(launcher.TRAINING_FLAGS) < set(call.arguments)
    venv, *_, install = launcher.read_calls("uv")
    assert venv.arguments[-3:] == ["--python", PYTHON_VERSION, ".venv"]
    assert install.arguments[-2:] == [".[gcs]", "jax[tpu]"]
    assert [path.name for path in (launcher.root / "gcs/b").iterdir()] == ["run"]


def test_repeated_ssh_command_starts_each_job_once(launcher):
    launcher.enable_faults("connection_dropped")
    assert run_launcher(launcher).count("step 10") == 1
    assert list_pod_events(launcher) == "create trial trial train delete"


def test_preempted_pod_is_queued_again(launcher):
    launcher.enable_faults("preempted")
    assert "was preempted" in run_launcher(launcher)
    assert list_pod_events(launcher) == "create trial trial train delete create train delete"


@pytest.mark.parametrize(
    ("faults", "message", "expected_runs"),
    [
        ("key_not_in_agent", "run ssh-add", ""),
        ("install_fails", "No solution found", ""),
        ("node0_unreachable", "reached no worker of node 0", ""),
        ("no_node_at_start", "reached no worker of node 0", ""),
        ("marker_forbidden", "403 Forbidden", "trial"),
        ("training_fails", "data.clear has no images", "trial trial train"),
        ("training_fails api_unavailable", "data.clear has no images", "trial trial train"),
        ("job_killed", "with status unknown (killed)", "trial trial train"),
    ],
)
def test_failure_on_healthy_pod_prints_reason_and_deletes_pod(
    launcher, faults, message, expected_runs
):
    launcher.enable_faults(*faults.split())
    assert message in run_launcher(launcher, exit_status=1)
    assert list_pod_events(launcher).split() == ["create", *expected_runs.split(), "delete"]


def test_unreachable_second_node_of_existing_pod_is_detected(launcher):
    create_existing_pod(launcher, node_count=2)
    launcher.enable_faults("node1_unreachable")
    assert "reached no worker of node 1" in run_launcher(launcher, exit_status=1)
    assert not list_pod_events(launcher)


def test_existing_pod_is_kept_and_earlier_marker_does_not_count(launcher):
    create_existing_pod(launcher)
    run_launcher(launcher)
    assert any(launcher.root.glob("gcs/b/run/launch/*/node0-*"))
    launcher.enable_faults("training_fails")
    assert "has no images" in run_launcher(launcher, exit_status=1)
    assert list_pod_events(launcher) == "trial trial train trial trial train"


def test_archive_of_earlier_launch_is_not_installed(launcher):
    create_existing_pod(launcher)
    for home in launcher.root.glob("workers/*"):
        shutil.copy(ROOT / "launch/tpu_worker.sh", home)
        run_process("tar", "-C", ROOT, "-cf", home / "nighthaze.tar", ".python-version")
    launcher.enable_faults("key_not_in_agent")
    assert "run ssh-add" in run_launcher(launcher, exit_status=1)
    assert not launcher.read_calls("uv")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_before_pod_is_deleted(launcher, signal_number):
    launcher.enable_faults("runs_until_stopped")
    process = launcher.start_script("tpu_pod.sh", OPTIONS)
    assert any("step 10" in line for line in process.stdout)
    os.killpg(process.pid, signal_number)
    assert launcher.wait_for_exit(process, 130).count("Stopped and saved") == 2
    assert list_pod_events(launcher) == "create trial trial train delete"


@pytest.mark.slow
def test_job_of_another_launch_is_reported_and_left_running(launcher):
    launcher.enable_faults("runs_until_stopped")
    process = launcher.start_script("tpu_pod.sh", OPTIONS)
    launcher.wait_for_file("waiting")
    assert "still running an earlier job" in run_launcher(launcher, exit_status=1)
    assert not (launcher.root / "stop_requested").exists()
    process.terminate()
    assert "Stopped and saved" in launcher.wait_for_exit(process, 130)


def test_no_pod_is_requested_when_bucket_is_not_writable(launcher):
    output = run_launcher(launcher, "--workdir gs://other/run", exit_status=1)
    assert "cannot write and read gs://other/" in output
    assert not list_pod_events(launcher)


@pytest.mark.slow
def test_real_install_creates_environment_that_trains(launcher):
    """Installs the files that the launcher copies, with the real pip and uv but no `jax[tpu]`."""
    create_existing_pod(launcher)
    launcher.enable_faults("install_fails")
    run_launcher(launcher, exit_status=1)
    home = launcher.root / "real_worker"
    home.mkdir()
    for name in ("nighthaze.tar", "tpu_worker.sh"):
        shutil.copy(launcher.root / "workers/node0-0" / name, home)
    checkout, workdir = home / "nighthaze", launcher.root / "run"

    def run_worker_command(*arguments):
        return run_process("bash", "tpu_worker.sh", *arguments, cwd=home, PYTHONPATH="")

    run_worker_command("install")
    python = checkout / ".venv/bin/python"
    assert run_process(python, "--version").startswith(f"Python {PYTHON_VERSION}.")
    run_process(python, "-c", "import gcsfs", PYTHONPATH="")

    flags = ("--config=prior:test", "--config.steps=2", f"--workdir={workdir}")
    markers = workdir / "launch/job"
    run_worker_command("start", "job", markers, python, "-m", "nighthaze_jax.main", *flags)
    subprocess.run(["flock", checkout / "jobs/job/lock", "true"], check=True, timeout=400)
    log = run_worker_command("report", "job")
    assert "error: job" not in log
    assert "prior:test on" in log
    assert json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
    assert (workdir / "model.safetensors").exists()
    assert len(list(markers.iterdir())) == 1
