"""Converts MAE weights from transformers' layout, and from and to timm's, which NightHaze uses."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import serialize_module
from nighthaze_jax.models.mae import Mae, compute_sincos_positions
from nighthaze_jax.runtime.file_writes import atomic_write_path
from nighthaze_jax.weights.convert.vit import (
    convert_from_timm,
    convert_to_timm,
    count_blocks,
    rename_to_timm,
)
from nighthaze_jax.weights.hub import fetch_weights
from nighthaze_jax.weights.model_file import Model, check_param_shapes
from nighthaze_jax.weights.tensor_files import Tensors, import_torch, read_tensors

MAE_HUB_NAMES = {
    "vit_b": "facebook/vit-mae-base",
    "vit_l": "facebook/vit-mae-large",
    "vit_h": "facebook/vit-mae-huge",
}
AUTHORS_IMAGE_SIZE = 512

_UNTRAINED_NAMES = ("pos_embed", "decoder_pos_embed", "mask_token")
# Neither layout records the number of heads, so only MAE's published widths can be exchanged.
_HEADS_BY_WIDTH = {768: 12, 1024: 16, 1280: 16}
_FROM_TRANSFORMERS = {
    r"^vit\.embeddings\.position_embeddings": "pos_embed",
    r"^vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^vit\.encoder\.layer": "blocks",
    r"^vit\.layernorm": "norm",
    r"^decoder\.decoder_layers": "decoder_blocks",
    r"^vit\.embeddings\.|^decoder\.": "",
}


def load_mae_checkpoint(source: str, remedy: str) -> Model:
    """Converts a checkpoint file, a transformers directory or a hub repository."""
    path = fetch_weights(source, ("model.safetensors", "pytorch_model.bin"), remedy)
    tensors = rename_to_timm(read_tensors(path), _FROM_TRANSFORMERS)
    module, window = _infer_module(tensors, source)
    params = convert_from_timm({k: v for k, v in tensors.items() if k not in _UNTRAINED_NAMES})
    check_param_shapes(module, params, window, source)
    for name, table in _compute_position_tables(module, window).items():
        # The tolerance covers tables that were stored in bfloat16.
        actual = tensors[name]
        if actual.shape != table.shape or not np.allclose(actual, table, atol=4e-3):
            raise UserError(f"{source} holds another architecture: {name} is not MAE's sin-cos.")
    return Model(module, params, window, AUTHORS_IMAGE_SIZE)


def write_authors_checkpoint(model: Model, path: Path) -> None:
    """Writes a ViT-B, L or H as the PyTorch checkpoint that the NightHaze authors' code loads."""
    module = model.module
    if not isinstance(module, Mae) or _HEADS_BY_WIDTH.get(module.width) != module.heads:
        raise UserError(
            f"the authors' layout holds only MAE's ViT-B, L or H, and this model is "
            f"{serialize_module(module)}; use its safetensors file as it is."
        )
    torch = import_torch("writing a checkpoint")
    tensors = convert_mae_to_timm(module, model.params, model.window)
    weights = {f"module.{name}": torch.tensor(value) for name, value in tensors.items()}
    with atomic_write_path(path) as partial_path, partial_path.open("wb") as file:
        torch.save({"epoch": 0, "step": 0, "Dehaze": weights}, file)


def convert_mae_to_timm(module: Mae, params: dict[str, Any], window: int) -> Tensors:
    """Returns timm's state dict, with the position tables for `window` and a zero mask token."""
    tensors = _compute_position_tables(module, window)
    tensors["mask_token"] = np.zeros((1, 1, module.decoder_width), np.float32)
    return tensors | convert_to_timm(params, module.patch)


def _compute_position_tables(module: Mae, window: int) -> Tensors:
    side = window // module.patch
    widths = {"pos_embed": module.width, "decoder_pos_embed": module.decoder_width}
    return {
        name: compute_sincos_positions(side, side, width)[None] for name, width in widths.items()
    }


def _infer_module(tensors: Tensors, source: str) -> tuple[Mae, int]:
    """Returns the module and the window size that match tensors with timm's names."""
    if not {"patch_embed.proj.weight", "pos_embed"} <= tensors.keys():
        names = ", ".join(list(tensors)[:3]) or "no tensors"
        raise UserError(f"{source} holds another architecture, not an MAE: it has {names}.")
    if "decoder_pos_embed" not in tensors:
        raise UserError(
            f"{source} holds a ViT encoder without MAE's decoder; use a full checkpoint, such as "
            f"MAE's `mae_visualize_*.pth` or {MAE_HUB_NAMES['vit_l']}."
        )
    width, *_, patch = tensors["patch_embed.proj.weight"].shape
    if width not in _HEADS_BY_WIDTH:
        raise UserError(
            f"{source} holds another architecture: width {width} is not in {list(_HEADS_BY_WIDTH)}."
        )
    depth, decoder_depth = (count_blocks(tensors, f"{p}blocks.") for p in ("", "decoder_"))
    module = Mae(patch, width, depth, _HEADS_BY_WIDTH[width], decoder_depth=decoder_depth)
    return module, patch * math.isqrt(tensors["pos_embed"].shape[1] - 1)
