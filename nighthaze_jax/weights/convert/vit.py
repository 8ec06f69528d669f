"""Converts ViT weights from transformers' names to timm's, and between timm's and Linen's."""

import re
from typing import Any

import numpy as np
from flax import traverse_util

from nighthaze_jax.weights.tensor_files import Tensors, rename_tensors

_BLOCK_NAMES = {
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def rename_to_timm(tensors: Tensors, outer_names: dict[str, str]) -> Tensors:
    """Renames to timm's layout and fuses qkv. `outer_names` covers tensors outside the blocks."""
    renamed = rename_tensors(tensors, {r"^module\.": ""} | outer_names | _BLOCK_NAMES)
    for name in [name for name in renamed if ".attn.query." in name]:
        qkv = [renamed.pop(name.replace("query", role)) for role in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = np.concatenate(qkv)
    return renamed


def convert_from_timm(tensors: Tensors) -> dict[str, Any]:
    """Returns a timm state dict as a float32 Linen parameter tree."""
    params = {}
    for name, value in tensors.items():
        name = re.sub(r"blocks\.(\d+)", r"blocks_\1", name).replace("embed.proj", "embed")
        if value.ndim == 4:  # A convolution whose stride is its size is a dense layer on patches.
            value = value.transpose(0, 2, 3, 1).reshape(len(value), -1)
        if name.endswith(".weight"):
            name = name.removesuffix("weight") + ("kernel" if value.ndim == 2 else "scale")
            value = value.T
        params[name] = value.astype(np.float32, copy=False)
    return traverse_util.unflatten_dict(params, sep=".")


def convert_to_timm(params: dict[str, Any], patch: int) -> Tensors:
    """Inverts `convert_from_timm`. `patch` is the patch size in pixels."""
    tensors = {}
    for name, value in traverse_util.flatten_dict(params, sep=".").items():
        value = np.asarray(value).T if name.endswith("kernel") else np.asarray(value)
        if name == "patch_embed.kernel":
            value = value.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
        name = re.sub(r"blocks_(\d+)", r"blocks.\1", re.sub(r"(kernel|scale)$", "weight", name))
        tensors[name.replace("patch_embed", "patch_embed.proj")] = np.ascontiguousarray(value)
    return tensors


def count_blocks(tensors: Tensors, prefix: str) -> int:
    """Returns the number of distinct N in the names `{prefix}N.*`."""
    return len({name.split(".")[1] for name in tensors if name.startswith(prefix)})
