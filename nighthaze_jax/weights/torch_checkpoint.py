"""Reads `torch.save`'s zip format without PyTorch, and without running code from the file.

The archive holds a pickle, `NAME/data.pkl`, and the bytes of each storage, `NAME/data/KEY`. The
unpickler imports nothing: it maps an allowlist of globals to the inert records in this module.
"""

import collections
import functools
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nighthaze_jax.errors import UserError

_STATE_DICT_KEYS = ("Dehaze", "model", "state_dict")
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_DTYPE_NAMES = (
    *_STORAGE_DTYPES.values(),
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
# The unpickler reports invalid input with almost any built-in exception type.
_CORRUPTION_ERRORS = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Reads the weights of a zip-format PyTorch checkpoint.

    Args:
        path: A file that holds a state dict, at the top level or under the key `Dehaze`, `model`
            or `state_dict`. The storages of other entries, such as optimizer state, are not read.

    Returns:
        The state dict's dense tensors by name, as C-contiguous float32 arrays.

    Raises:
        UserError: The file is corrupt, is not a checkpoint, or references a global that is not
            on the allowlist.
    """
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive)
        except _ForbiddenGlobalError as error:
            raise UserError(
                f"{path} would run code when loaded, so it is refused; save its state_dict alone "
                f"(it references {error})."
            ) from error
        except _MissingPickleError as error:
            raise UserError(
                f"{path} is a zip archive without a data.pkl; unpack it first."
            ) from error
        except _CORRUPTION_ERRORS as error:
            raise UserError(f"{path} is truncated or corrupt; fetch it again ({error}).") from error


class _ForbiddenGlobalError(Exception):
    """The pickle references a global that is not in `_ALLOWED_GLOBALS`."""


class _MissingPickleError(Exception):
    """The archive has no `NAME/data.pkl`."""


class _Storage(NamedTuple):
    key: str
    dtype_name: str


class _Tensor(NamedTuple):
    """A view of a storage. `offset` and `strides` count elements, not bytes."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_negated: bool


class _Placeholder:
    """Replaces a value that PyTorch's `weights_only` loader accepts but that holds no weights."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _rebuild_tensor(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
    hooks: object = None,
    metadata: dict[str, bool] | None = None,
) -> _Tensor:
    return _Tensor(storage, offset, shape, strides, bool(metadata and metadata.get("neg")))


def _rebuild_tensor_with_dtype(storage: _Storage, *arguments: Any) -> _Tensor:
    """Newer dtypes have no storage class: their name follows `hooks` in the arguments."""
    offset, shape, strides, requires_grad, hooks, dtype_name, *metadata = arguments
    storage = _Storage(storage.key, dtype_name)
    return _rebuild_tensor(storage, offset, shape, strides, requires_grad, hooks, *metadata)


def _rebuild_parameter(tensor: _Tensor, *attributes: object) -> _Tensor:
    return tensor


def _rebuild_tensor_with_attributes(
    rebuild: Callable[..., _Tensor], tensor_class: object, arguments: tuple, attributes: object
) -> _Tensor:
    return rebuild(*arguments)


_ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor_with_dtype,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    "torch._tensor._rebuild_from_type_v2": _rebuild_tensor_with_attributes,
    "torch.storage.UntypedStorage": "uint8",
    **{f"torch.{storage}": dtype_name for storage, dtype_name in _STORAGE_DTYPES.items()},
    **{f"torch.{dtype_name}": dtype_name for dtype_name in _DTYPE_NAMES},
    **dict.fromkeys(
        (
            "argparse.Namespace",  # MAE's training script saves its arguments with the weights.
            *("collections.Counter", "_codecs.encode"),
            *("builtins.set", "builtins.bytearray", "builtins.complex"),
            *("torch.Size", "torch.device", "torch.Tensor", "torch.nn.parameter.Parameter"),
            *("torch._utils._rebuild_sparse_tensor", "torch.serialization._get_layout"),
            "torch._utils._rebuild_meta_tensor_no_storage",
        ),
        _Placeholder,
    ),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2, which torch.save uses, has Python 2's name for the builtins module.
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name not in _ALLOWED_GLOBALS:
            raise _ForbiddenGlobalError(repr(qualified_name))
        return _ALLOWED_GLOBALS[qualified_name]

    def persistent_load(self, persistent_id: Any) -> _Storage:
        _tag, dtype_name, key, _device, _element_count = persistent_id
        return _Storage(key, dtype_name)


def _read_archive(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    names = archive.namelist()
    root = names[0].partition("/")[0] if names else ""
    if f"{root}/data.pkl" not in names:
        raise _MissingPickleError

    @functools.lru_cache(maxsize=1)  # Consecutive tensors may be views of one large storage.
    def read_record(name: str) -> bytes:
        member = archive.getinfo(f"{root}/{name}")
        if member.CRC == 0:  # Saved after torch.serialization.set_crc32_options(False).
            del member.CRC
        return archive.read(member)

    is_big_endian = f"{root}/byteorder" in names and read_record("byteorder") == b"big"
    content = _RestrictedUnpickler(io.BytesIO(read_record("data.pkl")), encoding="utf-8").load()
    for key in _STATE_DICT_KEYS:
        if isinstance(content, dict) and key in content:
            content = content[key]
    return {
        str(name): _decode_tensor(value, read_record(f"data/{value.storage.key}"), is_big_endian)
        for name, value in (content.items() if isinstance(content, dict) else ())
        if isinstance(value, _Tensor)
    }


def _decode_tensor(tensor: _Tensor, storage_bytes: bytes, is_big_endian: bool) -> np.ndarray:
    dtype_name = tensor.storage.dtype_name
    if dtype_name not in _DTYPE_NAMES:
        raise ValueError(f"unknown dtype {dtype_name!r}")
    elements = np.frombuffer(storage_bytes, getattr(ml_dtypes, dtype_name, dtype_name))
    _check_bounds(tensor, len(elements))
    byte_offset = 0 if 0 in tensor.shape else tensor.offset * elements.itemsize
    byte_strides = [stride * elements.itemsize for stride in tensor.strides]
    view = np.ndarray(tensor.shape, elements.dtype, storage_bytes, byte_offset, byte_strides)
    if is_big_endian:
        view = view.byteswap()
    array = view.real.astype(np.float32, order="C")
    return np.negative(array, out=array) if tensor.is_negated else array


def _check_bounds(tensor: _Tensor, element_count: int) -> None:
    """Rejects a view that reads outside its storage. Python's integers cannot overflow here."""
    offset, shape, strides = tensor.offset, tensor.shape, tensor.strides
    layout = f"offset={offset}, shape={shape}, strides={strides}"
    if not all(isinstance(value, int) and value >= 0 for value in (offset, *shape, *strides)):
        raise ValueError(f"{layout} must be non-negative integers")
    last_index = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if 0 not in shape and last_index >= element_count:
        raise ValueError(f"{layout} is out of bounds for a storage of {element_count} elements")
