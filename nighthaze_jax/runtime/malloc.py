"""Tuning of glibc's allocator, which holds the CPU backend's arrays."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From malloc.h.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD and WSL.


def tune_for_cpu_backend() -> None:
    """Makes the process keep freed memory in one arena, so that steps cause no page faults.

    Commands call it before their heavy imports, which start threads that would get their own
    arenas. It does nothing on an accelerator, where the decoder threads would contend for the
    arena's lock.
    """
    if platform.libc_ver()[0] == "glibc" and _will_use_cpu_backend():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        # Any thread may run a step, and only the main arena can hold its temporary buffers.
        mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Returns the allocator's free pages to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _will_use_cpu_backend() -> bool:
    """JAX cannot be asked: its backend starts threads, and glibc reads M_ARENA_MAX only once."""
    if requested := os.environ.get("JAX_PLATFORMS"):
        return requested.split(",")[0] == "cpu"
    has_gpu = any(Path(name).exists() for name in _GPU_DEVICE_FILES)
    accelerator_packages = ("libtpu", "jax_plugins") if has_gpu else ("libtpu",)
    return not any(map(importlib.util.find_spec, accelerator_packages))
