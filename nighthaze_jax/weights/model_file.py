"""`model.safetensors`: weights with their architecture. docs/model-files.md has the format."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import (
    deserialize_module,
    get_param_shapes,
    serialize_module,
)
from nighthaze_jax.models.inference_defaults import get_inference_defaults
from nighthaze_jax.runtime.file_writes import atomic_write_path
from nighthaze_jax.runtime.paths import parse_path
from nighthaze_jax.weights.tensor_files import Tensors, read_safetensors

FORMAT_VERSION = 1
FILE_NAME = "model.safetensors"
_METADATA_KEY = "nighthaze_jax"
_SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"


@dataclasses.dataclass(frozen=True)
class Model:
    """A trained module.

    Attributes:
        module: The architecture.
        params: Its `params` collection.
        window: The side of the square training crops.
        photo_size: The short side that training images were resized to before cropping.
    """

    module: nn.Module
    params: dict[str, Any]
    window: int
    photo_size: int


def save_model(model: Model, path: Path) -> None:
    """Writes a model file atomically. Raises `UserError` if a weight is not finite."""
    flat_params = traverse_util.flatten_dict(model.params, sep="/")
    tensors = {name: np.asarray(value, order="C") for name, value in flat_params.items()}
    if not _is_finite(tensors):
        raise UserError(f"cannot write {path}: the model has NaN or infinite weights.")
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": serialize_module(model.module),
        "window": model.window,
        "photo_size": model.photo_size,
        "checksum": _compute_checksum(tensors),
    }
    with atomic_write_path(path) as temporary_path:
        # safetensors replaces the file by one of mode 0600, whatever the umask is.
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        safetensors.numpy.save_file(tensors, temporary_path, {_METADATA_KEY: json.dumps(header)})
        temporary_path.chmod(mode)


def locate_model(model: str | os.PathLike[str]) -> Path:
    """Returns the model file for a shipped model's name, a workdir or a file path."""
    shipped = {path.stem: path for path in _SHIPPED_DIRECTORY.glob("*.safetensors")}
    if isinstance(model, str) and model in shipped:
        return shipped[model]
    path = parse_path(model)
    if path.is_dir():
        path /= FILE_NAME
    if not path.is_file():
        raise UserError(
            f"there is no model at {path}; give a model file, the workdir of a finished run, "
            f"or a shipped model ({', '.join(sorted(shipped))})."
        )
    return path


def load_model(model: str | os.PathLike[str], module: nn.Module | None = None) -> Model:
    """Reads a model file.

    Args:
        model: A shipped model's name, a workdir or a file path.
        module: The architecture, if it is not built in. A file never names code to import.
    """
    path = locate_model(model)
    tensors, metadata = read_safetensors(path)
    if _METADATA_KEY not in metadata:
        raise UserError(
            f"{path} has no {_METADATA_KEY!r} metadata; convert it with `nighthaze import`."
        )
    header = json.loads(metadata[_METADATA_KEY])
    if header["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade nighthaze-jax."
        )
    if "checksum" in header and header["checksum"] != _compute_checksum(tensors):
        raise UserError(f"{path} is corrupt: its checksum does not match; use another copy.")
    if not _is_finite(tensors):
        raise UserError(f"{path} contains NaN or infinite weights; use another copy.")

    params = traverse_util.unflatten_dict(tensors, sep="/")
    architecture, window = header["architecture"], header["window"]
    if module is None:
        module = deserialize_module(architecture, str(path))
    else:
        module = _restore_stage_fields(module, architecture["fields"])
        if (actual := serialize_module(module))["fields"] != architecture["fields"]:
            raise UserError(
                f"{path} holds {architecture}, but module is {actual}; pass the module that it "
                "was trained with."
            )
        check_param_shapes(module, params, window, str(path))
    return Model(module, params, window, header["photo_size"])


def check_param_shapes(module: nn.Module, params: dict[str, Any], window: int, origin: str) -> None:
    """Raises `UserError` unless `params` fit `module`. `origin` names their source in the error."""
    expected, actual = (
        traverse_util.flatten_dict(jax.tree.map(lambda leaf: leaf.shape, tree), sep="/")
        for tree in (get_param_shapes(module, window), params)
    )
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            raise UserError(
                f"{origin} holds another architecture: {name} is {actual.get(name, 'absent')} "
                f"there and {expected.get(name, 'absent')} in {type(module).__name__}."
            )


def _is_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(tensor).all() for tensor in tensors.values())


def _compute_checksum(tensors: Tensors) -> int:
    """Returns the CRC-32 of the bytes of all tensors, in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _restore_stage_fields(module: nn.Module, stored_fields: dict[str, Any]) -> nn.Module:
    names = stored_fields.keys() & get_inference_defaults(module).stage_fields
    return module.clone(**{name: stored_fields[name] for name in names})
