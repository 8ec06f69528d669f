"""Fake gcloud, Slurm and Python executables, selected by the name that this file is run under.

They accept only flags that the real tools document, and reproduce the real tools' failure modes.
`$FAKE_ROOT` holds their state. A file in `$FAKE_ROOT/faults` enables the fault of that name.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(os.environ["FAKE_ROOT"])
POD_STATE = ROOT / "pod_state"
WORKERS_PER_NODE = 2
SSH_BATCH_SIZE = 1  # gcloud's is 64.
RESOURCE_FLAGS = "nodes ntasks-per-node gpus-per-node cpus-per-task job-name "
TPU_FLAGS = {
    "create": "accelerator-type runtime-version node-id node-count node-prefix spot",
    "delete": "force quiet",
    "describe": "format",
    "list": "filter format",
    "scp": "node worker",
    "ssh": "node worker command",
}


def parse_flags(arguments, documented):
    flags = dict(flag[2:].partition("=")[::2] for flag in arguments if flag.startswith("--"))
    assert flags.keys() <= set(documented.split()), flags
    return flags


def has_fault(name):
    return (ROOT / "faults" / name).exists()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)


def resolve_url(url):
    return Path(url.replace("gs://", f"{ROOT}/gcs/"))


def list_workers(node="all"):
    return sorted(ROOT.glob(f"workers/node{'*' if node == 'all' else node}-*"))


def run_sbatch(arguments):
    documented = RESOURCE_FLAGS + "time partition account signal requeue open-mode wrap"
    command = parse_flags(arguments, documented)["wrap"]
    os.execvpe("sh", ["sh", "-c", command], os.environ | {"SLURM_JOB_ID": "17"})


def run_srun(arguments):
    """Like srun, it turns SIGTERM into SIGKILL, and only prints a message on SIGINT."""
    index = arguments.index("env")
    flags = parse_flags(arguments[:index], RESOURCE_FLAGS + "kill-on-bad-exit")
    if has_fault("step_pending"):
        (ROOT / "waiting").touch()
        wait_until(lambda: False)
    task = subprocess.Popen(arguments[index:], start_new_session=True)
    signal.signal(signal.SIGTERM, lambda *_: task.kill())
    signal.signal(signal.SIGINT, lambda *_: print("srun: interrupt (one more within 1 sec)"))
    (ROOT / "step").write_text(f"{task.pid} {flags['job-name']}")
    exit_status = task.wait()
    return exit_status if exit_status >= 0 else 128 - exit_status


def run_squeue(arguments):
    assert parse_flags(arguments, "steps jobs noheader format")["format"] == "%i %j"
    print("17.0 bash")
    if not has_fault("step_pending"):
        wait_until(lambda: (ROOT / "step").exists() and (ROOT / "step").read_text())
        print("17.1", (ROOT / "step").read_text().split()[1])


def run_scancel(arguments):
    assert arguments == ["--signal=TERM", "17.1"]
    os.kill(int((ROOT / "step").read_text().split()[0]), signal.SIGTERM)


def run_gcloud(arguments):
    if arguments[0] == "storage":
        parse_flags(arguments, "recursive project")
        return run_storage_command(arguments[1], [x for x in arguments[2:] if x[:2] != "--"])
    verb = arguments[3]
    flags = parse_flags(arguments, f"zone project {TPU_FLAGS[verb]}")
    match verb:
        case "create":
            assert not POD_STATE.exists()
            POD_STATE.write_text("WAITING_FOR_RESOURCES")
            for node in range(int(flags.get("node-count", 1))):
                for worker in range(WORKERS_PER_NODE):
                    (ROOT / f"workers/node{node}-{worker}").mkdir(parents=True)
        case "delete":
            POD_STATE.unlink()
            (ROOT / "workers").rename(ROOT / f"deleted-workers-{os.getpid()}")
        case "describe":
            print(len(list_workers()) // WORKERS_PER_NODE)
        case "list" if has_fault("api_unavailable") and (ROOT / "trained").exists():
            return "ERROR: UNAVAILABLE"
        case "list" if POD_STATE.exists():
            print(state := POD_STATE.read_text())
            if state == "WAITING_FOR_RESOURCES":
                POD_STATE.write_text("ACTIVE")
        case "scp" if not has_fault("key_not_in_agent"):
            for home in list_workers():
                for source in arguments[4 : arguments.index("p:")]:
                    shutil.copy(source, home)
        case "ssh":
            return run_ssh(flags["node"], flags["command"])
    return 0


def run_storage_command(verb, urls):
    path = resolve_url(urls[-1])
    if verb == "cp":
        shutil.copy(urls[0], path)
    elif verb == "cat":
        contents = [match.read_text() for match in path.parent.glob(path.name)]
        print(*contents)
        return not contents
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
    return 0


def run_ssh(node, command):
    """Skips unreachable nodes without failing, and waits for each batch before the next."""
    homes = list_workers(node) if POD_STATE.read_text() == "ACTIVE" else []
    homes = [home for home in homes if not has_fault(f"{home.name.split('-')[0]}_unreachable")]
    if has_fault("no_node_at_start") and " start " in command:
        homes = []
    for index in range(0, len(homes), SSH_BATCH_SIZE):
        for _ in range(2 if has_fault("connection_dropped") else 1):
            processes = [
                subprocess.Popen(
                    ["bash", "-c", command], cwd=home, env=os.environ | {"HOSTNAME": home.name}
                )
                for home in homes[index : index + SSH_BATCH_SIZE]
            ]
            exit_status = max(process.wait() for process in processes)
        if exit_status:
            return exit_status
    return 0


def run_python3(arguments):
    assert arguments[:3] == ["-m", "pip", "install"]
    install_executable("uv", Path(arguments[arguments.index("--target") + 1]))


def run_uv(arguments):
    if arguments[0] == "venv":
        install_executable("python", Path(arguments[-1]))
    elif has_fault("install_fails") and os.environ["HOSTNAME"] == "node0-1":
        return "No solution found when resolving dependencies"
    return 0


def install_executable(name, prefix):
    (prefix / "bin").mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "bin" / name, prefix / "bin")


def run_python(arguments):
    if arguments[0] == "-c":  # Writes the completion marker.
        if has_fault("marker_forbidden"):
            return "403 Forbidden"
        resolve_url(arguments[-1]).parent.mkdir(parents=True, exist_ok=True)
        resolve_url(arguments[-1]).write_text("completed")
        return 0
    signal.signal(signal.SIGTERM, lambda *_: (ROOT / "stop_requested").touch())
    if list_workers():
        wait_for_all_workers()
        resolve_url(parse_workdir(arguments)).mkdir(exist_ok=True)
    return 0 if "--config.steps=1" in arguments else train_model()


def parse_workdir(arguments):
    return next(x.removeprefix("--workdir=") for x in arguments if x.startswith("--workdir="))


def wait_for_all_workers():
    """Blocks like jax.distributed.initialize, until every worker has started as many runs."""
    with Path("../runs").open("a") as runs:
        runs.write(".")
    run_count = Path("../runs").stat().st_size
    paths = [home / "runs" for home in list_workers()]
    try:
        wait_until(lambda: all(x.exists() and x.stat().st_size >= run_count for x in paths))
    except AssertionError:
        (ROOT / "barrier_timed_out").touch()
    assert not (ROOT / "barrier_timed_out").exists(), "a worker timed out waiting for the others"


def train_model():
    (ROOT / "trained").touch()
    # JAX's process 0, which writes the log, need not be worker 0.
    is_primary = not list_workers() or Path.cwd().parent == list_workers()[-1]
    if is_primary:
        print("step 10: loss 0.5", flush=True)
    if has_fault("runs_until_stopped"):
        if is_primary:
            (ROOT / "waiting").touch()
        wait_until((ROOT / "stop_requested").exists)
        wait_until(lambda: not has_fault("save_hangs"))
        print("Stopped and saved")
        return 130
    if has_fault("training_fails"):
        print("error: data.clear has no images", end="")
        return 1
    if has_fault("job_killed"):
        os.killpg(0, signal.SIGKILL)
    if has_fault("preempted") and not any(ROOT.glob("deleted-workers-*")):
        (ROOT / f"state-{os.getpid()}").write_text("SUSPENDED")
        (ROOT / f"state-{os.getpid()}").replace(POD_STATE)
        return 130
    return 0


def main():
    tool, arguments = Path(sys.argv[0]).name, sys.argv[1:]
    names = ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "HOSTNAME")
    environment = {name: os.environ[name] for name in names if name in os.environ}
    with (ROOT / "calls").open("a") as calls:
        calls.write(json.dumps([tool, arguments, environment]) + "\n")
    sys.exit(globals()[f"run_{tool}"](arguments))


if __name__ == "__main__":
    main()
