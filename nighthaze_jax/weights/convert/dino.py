"""Converts DINO and DINOv2 weights from the layouts of timm and transformers."""

import math
from typing import Any

import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.dino import HEAD_DIM, DinoKeys
from nighthaze_jax.weights.convert.vit import convert_from_timm, count_blocks, rename_to_timm
from nighthaze_jax.weights.hub import fetch_weights
from nighthaze_jax.weights.model_file import check_param_shapes
from nighthaze_jax.weights.tensor_files import Tensors, read_tensors

# Register tokens are included so that `check_param_shapes` rejects a model that has them.
_CONVERTED_PREFIXES = ("cls_token", "patch_embed.", "blocks.", "reg")
_FROM_TRANSFORMERS = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def load_dino_checkpoint(source: str, size: int, remedy: str) -> tuple[DinoKeys, dict[str, Any]]:
    """Returns the module and parameters for `size` x `size` images. See `fetch_weights`."""
    path = fetch_weights(source, ("model.safetensors", "pytorch_model.bin"), remedy)
    tensors = rename_to_timm(read_tensors(path), _FROM_TRANSFORMERS)
    module = _infer_module(tensors, source)
    if size % module.patch:
        raise UserError(f"structure.size is {size}; {source} needs a multiple of {module.patch}.")

    selected = {
        name: value for name, value in tensors.items() if name.startswith(_CONVERTED_PREFIXES)
    }
    params = convert_from_timm(_fold_layer_scale(selected))
    last_block = params.pop(f"blocks_{module.depth - 1}")
    params["norm"] = last_block["norm1"]
    params["keys"] = {
        k: np.split(qkv, 3, axis=-1)[1] for k, qkv in last_block["attn"]["qkv"].items()
    }
    params["positions"] = _resize_positions(tensors["pos_embed"], size // module.patch)
    check_param_shapes(module, params, size, source)
    return module, params


def _infer_module(tensors: Tensors, source: str) -> DinoKeys:
    required = {"patch_embed.proj.weight", "pos_embed", "blocks.0.attn.qkv.weight"}
    if not required <= tensors.keys() or len(tensors["patch_embed.proj.weight"]) % HEAD_DIM:
        names = ", ".join(list(tensors)[:3]) or "no tensors"
        raise UserError(f"{source} holds another architecture, not DINO's ViT: it has {names}.")
    width, *_, patch = tensors["patch_embed.proj.weight"].shape
    return DinoKeys(patch, width, count_blocks(tensors, "blocks."))


def _fold_layer_scale(tensors: Tensors) -> Tensors:
    """Folds DINOv2's LayerScale into the last dense layer of each residual branch."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".gamma")]:
        scale = tensors.pop(name)
        layer = name.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        if f"{layer}.weight" in tensors:  # Otherwise `check_param_shapes` reports it.
            tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] * scale[:, None]
            tensors[f"{layer}.bias"] = tensors[f"{layer}.bias"] * scale
    return tensors


def _resize_positions(table: np.ndarray, side: int) -> np.ndarray:
    stored_side = math.isqrt(table.shape[1] - 1)
    grid = table[0, -(stored_side**2) :].reshape(stored_side, stored_side, -1)
    weights = _compute_bicubic_weights(stored_side, side)
    grid = np.einsum("yh,hwc,xw->yxc", weights, grid, weights, optimize=True)
    return np.concatenate([table[:, :1], grid.reshape(1, side**2, -1)], 1, dtype=np.float32)


def _compute_bicubic_weights(source: int, target: int) -> np.ndarray:
    """Returns [target, source] weights with PyTorch's a = -0.75, as in DINO. JAX's a is -0.5."""
    centers = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    d, a = abs(centers - taps), -0.75
    values = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    weights = np.zeros((target, source))
    np.add.at(weights, (np.arange(target)[:, None], taps.clip(0, source - 1)), values)
    return weights
