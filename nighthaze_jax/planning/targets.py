"""Accelerator specifications, as published by their vendors."""

import re
from typing import NamedTuple

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.platforms import Platform


class AcceleratorSpec(NamedTuple):
    """One device.

    Attributes:
        memory_bytes: Its memory.
        peak_flops: Dense bfloat16 FLOP/s.
        memory_bandwidth: In bytes/s.
        link_bandwidth: To its neighbors, in bytes/s in one direction.
        platform: What execution settings derive from.
    """

    memory_bytes: float
    peak_flops: float
    memory_bandwidth: float
    link_bandwidth: float
    platform: Platform


_TPUS = {
    "v4": AcceleratorSpec(32e9, 275e12, 1200e9, 300e9, Platform("tpu")),
    "v5e": AcceleratorSpec(16e9, 197e12, 819e9, 200e9, Platform("tpu")),
    "v5p": AcceleratorSpec(95e9, 459e12, 2765e9, 600e9, Platform("tpu")),
    "v6e": AcceleratorSpec(32e9, 918e12, 1640e9, 400e9, Platform("tpu")),
}
_GPUS = {
    "a100": AcceleratorSpec(80e9, 312e12, 2039e9, 300e9, Platform("gpu", 8.0)),
    "h100": AcceleratorSpec(80e9, 989e12, 3350e9, 450e9, Platform("gpu", 9.0)),
    "h200": AcceleratorSpec(141e9, 989e12, 4800e9, 450e9, Platform("gpu", 9.0)),
}
_CORES_PER_CHIP = {"v4": 2, "v5p": 2}  # Their names count cores, and JAX counts chips.


def parse_target(target: str) -> tuple[AcceleratorSpec, int]:
    """Returns the spec and the device count of `8xH100`, `v5e-256`, or two slices, `2xv5e-256`."""
    name = target.lower().replace("v5litepod", "v5e")
    if match := re.fullmatch(r"(?:([1-9]\d{0,4})x)?(\w+?)(?:-([1-9]\d{0,4}))?", name):
        multiplier, chip_name, core_count = int(match[1] or 1), match[2], int(match[3] or 0)
        if chip_name in _GPUS and not core_count:
            return _GPUS[chip_name], multiplier
        if chip_name in _TPUS and (chip_count := core_count // _CORES_PER_CHIP.get(chip_name, 1)):
            return _TPUS[chip_name], multiplier * chip_count
    raise UserError(
        f"unknown target {target!r}; use the form v5e-256 ({', '.join(_TPUS)}) or "
        f"8xH100 ({', '.join(map(str.upper, _GPUS))})."
    )
