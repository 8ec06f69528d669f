"""The PyTorch-free reader, against files that `torch.save` writes."""

import argparse
import collections
import os
import zipfile

import numpy as np
import pytest

from nighthaze_jax.errors import UserError
from nighthaze_jax.weights.tensor_files import read_tensors

torch = pytest.importorskip("torch", reason="needs the torch extra")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pth"


def assert_reads_as(path, expected):
    actual = read_tensors(path)
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        reference = tensor.detach().float().resolve_neg().numpy()
        np.testing.assert_array_equal(actual[name], reference, strict=True, err_msg=name)


def rewrite_records(path, transforms):
    """Applies `transforms[suffix]` to the bytes of each record whose name ends with `suffix`."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            for suffix, transform in transforms.items():
                content = transform(content) if name.endswith(suffix) else content
            archive.writestr(name, content)


def test_converts_every_dtype_to_float32(path):
    names = (
        "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 "
        "int64 int32 int16 int8 uint8 uint16 bool"
    )
    values = torch.linspace(0, 100, 12).reshape(3, 4)
    tensors = {name: values.to(getattr(torch, name)).T[1:] for name in names.split()}
    torch.save(tensors, path)
    assert_reads_as(path, tensors)


@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_views_of_shared_storage_and_parameters(path, protocol):
    base = torch.arange(60.0).reshape(3, 4, 5)
    tensors = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3:],
        "expanded": base[2, 3].expand(7, 5),
        "scalar": base[2, 3, 4],
        "empty_view": base[3:],
        "empty_storage": torch.zeros(0, 3),
        "negated": base[0]._neg_view(),
        "parameter": torch.nn.Parameter(base[1]),
        "parameter_with_attribute": torch.nn.Parameter(base[2]),
        "tensor_with_attribute": base[0],
    }
    tensors["parameter_with_attribute"].tag = tensors["tensor_with_attribute"].tag = "frozen"
    torch.save(tensors, path, pickle_protocol=protocol)
    assert_reads_as(path, tensors)


@pytest.mark.parametrize("key", ["Dehaze", "model", "state_dict"])
def test_ignores_training_state_next_to_state_dict(path, key):
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))
    optimizer = torch.optim.SGD(module.parameters(), momentum=0.9)
    module(torch.ones(2, 2, 2, 2)).sum().backward()
    optimizer.step()
    checkpoint = {
        key: module.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(device=torch.device("cpu"), dtype=torch.bfloat16),
        "other": [collections.Counter([3]), {1}, b"a", bytearray(2), 1j, torch.Size([2])],
        "not_dense": [torch.eye(2).to_sparse(), torch.empty(2, device="meta")],
    }
    torch.save(checkpoint, path)
    assert_reads_as(path, module.state_dict())


def test_reads_checkpoint_saved_without_crc(path):
    tensors = {"weight": torch.arange(4.0)}
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(tensors, path)
    assert_reads_as(path, tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_reads_big_endian_checkpoint(path, dtype):
    tensors = {"weight": torch.arange(6, dtype=dtype)[1::2]}
    torch.save(tensors, path)
    transforms = {
        "/byteorder": lambda _: b"big",
        "/data/0": lambda content: np.frombuffer(content, np.uint16).byteswap().tobytes(),
    }
    rewrite_records(path, transforms)
    assert_reads_as(path, tensors)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (0, (7,), (1,)),
        (1, (6,), (1,)),
        (6, (), ()),
        (0, (2, 3), (4, 1)),
        (0, (5,), (2**62,)),
        (0, (2,), (-1,)),
        (-1, (2,), (1,)),
        (0, (2, 3), (1,)),
    ],
)
def test_rejects_view_outside_its_storage(path, offset, shape, strides):
    class InvalidView:
        def __reduce__(self):
            rebuild, (storage, _, _, _, *remaining) = torch.zeros(6).__reduce_ex__(2)
            return rebuild, (storage, offset, shape, strides, *remaining)

    torch.save({"weight": InvalidView()}, path)
    with pytest.raises(UserError, match="corrupt"):
        read_tensors(path)


@pytest.mark.parametrize("record", ["/data.pkl", "/data/0"])
def test_rejects_truncated_record(path, record):
    torch.save({"weight": torch.arange(6.0)}, path)
    rewrite_records(path, {record: lambda content: content[:-4]})
    with pytest.raises(UserError, match="truncated or corrupt"):
        read_tensors(path)


def test_rejects_storage_with_changed_bytes(path):
    torch.save({"weight": torch.full([8], ord("a"), dtype=torch.uint8)}, path)
    path.write_bytes(path.read_bytes().replace(b"a" * 8, b"b" * 8))
    with pytest.raises(UserError, match="Bad CRC"):
        read_tensors(path)


def test_rejects_global_outside_allowlist_without_calling_it(path, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"model": {}, "extra": DirectoryCreator()}, path)
    with pytest.raises(UserError, match=r"would run code.*mkdir"):
        read_tensors(path)
    assert not (tmp_path / "created").exists()


def test_rejects_zip_archive_that_is_not_a_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/model.pth", "content")
    with pytest.raises(UserError, match="zip archive without a data"):
        read_tensors(path)
