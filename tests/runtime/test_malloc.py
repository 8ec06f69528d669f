import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

ALLOCATE_ON_THREADS = """
import threading
from nighthaze_jax.runtime import malloc

malloc.tune_for_cpu_backend()
barrier = threading.Barrier(4)
for _ in range(4):
    threading.Thread(target=lambda: (bytearray(10**5), barrier.wait())).start()
"""


def count_arenas(script, directory, **environment):
    script = f"import atexit, ctypes; atexit.register(ctypes.CDLL(None).malloc_stats)\n{script}"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stderr.count("Arena ")


@pytest.mark.parametrize(
    "command",
    [
        "main.main(['--config=prior:test', '--config.steps=1'])",
        "cli.main(['benchmark', 'scaling', '--baselines=none', '--json=b.json'])",
    ],
)
def test_command_uses_one_arena_on_cpu(tmp_path, command):
    if "benchmark" in command:
        pytest.importorskip("torch", reason="needs the torch extra")
    script = f"from nighthaze_jax import cli, main; {command}"
    assert count_arenas(script, tmp_path, JAX_PLATFORMS="cpu") == 1


@pytest.mark.parametrize(("platforms", "expected"), [("cpu", 1), ("cuda", 5), ("tpu,cpu", 5)])
def test_threads_share_an_arena_only_on_cpu(tmp_path, platforms, expected):
    assert count_arenas(ALLOCATE_ON_THREADS, tmp_path, JAX_PLATFORMS=platforms) == expected


def test_threads_keep_their_arenas_where_libtpu_is_installed(tmp_path):
    (tmp_path / "libtpu.py").touch()
    assert count_arenas(ALLOCATE_ON_THREADS, tmp_path, JAX_PLATFORMS="") == 5
