"""Reading tensors from files without running any code from them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.paths import as_local_file
from nighthaze_jax.weights import torch_checkpoint

Tensors = dict[str, np.ndarray]


def read_tensors(path: Path) -> Tensors:
    """Returns the tensors of a safetensors file or a PyTorch checkpoint."""
    if _detect_format(path) == "torch":
        return torch_checkpoint.read_state_dict(path)
    return read_safetensors(path)[0]


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Returns the tensors and the metadata of a local or GCS safetensors file."""
    if _detect_format(path) == "torch":
        raise UserError(f"{path} is a PyTorch checkpoint; convert it with `nighthaze import`.")
    try:
        with as_local_file(path) as local_path, safetensors.safe_open(local_path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or corrupt; fetch it again ({error}).") from error


def rename_tensors(tensors: Tensors, patterns: dict[str, str]) -> Tensors:
    """Applies each regular expression and its replacement, in order, to every name."""
    renamed = {}
    for name, value in tensors.items():
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed


def import_torch(purpose: str) -> Any:
    """Returns the optional `torch` module. `purpose` names the operation in the error."""
    try:
        import torch
    except ImportError as error:
        raise UserError(f"{purpose} needs PyTorch; install the `torch` extra.") from error
    return torch


def _detect_format(path: Path) -> str:
    """Returns `safetensors` or `torch` from the leading bytes, or raises `UserError`."""
    with path.open("rb") as file:
        prefix = file.read(512)
    if prefix[8:10] == b'{"':
        return "safetensors"
    if prefix.startswith(b"PK\x03\x04"):
        return "torch"
    if prefix.startswith(b"\x80"):
        problem = (
            "is a bare pickle, as before PyTorch 1.6, which PyTorch cannot read safely; if you "
            "trust it, load it with weights_only=False and torch.save it again"
        )
    elif prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        problem = "is a web page, not weights; download the file that the page links to"
    elif prefix.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not weights; run `git lfs pull`"
    elif len(prefix) < 10:
        problem = "is empty or truncated; fetch it again"
    else:
        problem = "is neither a safetensors file nor a PyTorch checkpoint"
    raise UserError(f"{path} {problem}.")
