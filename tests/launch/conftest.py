import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT

FAKE_TOOL_SCRIPT = (
    f"#!{sys.executable} -IS\n{Path(__file__).with_name('fake_tools.py').read_text()}"
)
FAKE_TOOLS = ("gcloud", "sbatch", "srun", "squeue", "scancel", "python", "python3", "uv")

Call = collections.namedtuple("Call", "tool arguments environment")


class Launcher:
    """Runs the launch scripts with the executables of fake_tools.py first on PATH."""

    TRAINING_FLAGS = ("--config=prior:pod", "--config.data.clear=it's my\t$(photos);  *")

    def __init__(self, root):
        self.root, self.processes = root, []
        for directory in ("bin", "faults", "gcs/b"):
            (root / directory).mkdir(parents=True)
        for tool in FAKE_TOOLS:
            (root / "bin" / tool).write_text(FAKE_TOOL_SCRIPT)
            (root / "bin" / tool).chmod(0o755)
        (root / "calls").touch()

    def enable_faults(self, *names):
        for name in names:
            (self.root / "faults" / name).touch()

    def start_script(self, script, options="", **environment):
        process = subprocess.Popen(
            [ROOT / "launch" / script, *options.split(), "--", *self.TRAINING_FLAGS],
            env={"PATH": f"{self.root}/bin:{os.environ['PATH']}", "FAKE_ROOT": str(self.root)}
            | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # Bash cannot trap SIGINT if it inherits SIG_IGN, as under `pytest &`.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.processes.append(process)
        return process

    def wait_for_exit(self, process, exit_status=0):
        output = process.communicate(timeout=200)[0]
        assert process.returncode == exit_status, output
        return output

    def run_script(self, script, options="", exit_status=0, **environment):
        return self.wait_for_exit(self.start_script(script, options, **environment), exit_status)

    def wait_for_file(self, name):
        deadline = time.monotonic() + 200
        while not (self.root / name).exists():
            assert time.monotonic() < deadline, f"timeout waiting for {name}"
            time.sleep(0.02)

    def read_calls(self, *tools):
        calls = [Call(*json.loads(x)) for x in (self.root / "calls").read_text().splitlines()]
        return [call for call in calls if not tools or call.tool in tools]


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for process in launcher.processes:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
