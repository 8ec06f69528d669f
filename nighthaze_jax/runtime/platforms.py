"""The description of a target platform, from which all execution settings derive."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Platform:
    """The kind of device that a program is traced for. It need not be present.

    Attributes:
        backend: `cpu`, `gpu` or `tpu`.
        compute_capability: Of an NVIDIA GPU, such as 9.0 for an H100. Otherwise 0.
    """

    backend: str
    compute_capability: float = 0.0

    @property
    def is_accelerator(self) -> bool:
        """Whether the backend is a GPU or TPU."""
        return self.backend != "cpu"

    @property
    def has_cudnn_attention(self) -> bool:
        """Whether the device is an NVIDIA GPU of the Ampere generation or later."""
        return self.compute_capability >= 8

    @property
    def has_fast_bfloat16(self) -> bool:
        """Whether `precision=auto` selects bfloat16."""
        return self.backend == "tpu" or self.compute_capability >= 8


def detect_platform() -> Platform:
    """Returns the platform of JAX's default device, and initializes the backend."""
    device = jax.devices()[0]
    is_nvidia = "cuda" in device.client.platform_version
    return Platform(device.platform, float(device.compute_capability) if is_nvidia else 0.0)


def describe_devices() -> str:
    """Returns a summary such as `8 x NVIDIA H100 over 2 hosts`."""
    hosts = f" over {jax.process_count()} hosts" * (jax.process_count() > 1)
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"
