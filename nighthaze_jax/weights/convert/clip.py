"""Converts CLIP RN50's weights from OpenCLIP's layout."""

import re
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from nighthaze_jax.errors import UserError
from nighthaze_jax.weights.convert.vit import convert_from_timm
from nighthaze_jax.weights.hub import fetch_weights
from nighthaze_jax.weights.tensor_files import Tensors, read_tensors, rename_tensors

CLIP_HUB_NAME = "timm/resnet50_clip.openai"
_TEXT_TO_TIMM = {
    r"^transformer\.resblocks": "blocks",
    r"ln_(\d)": r"norm\1",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


class ClipWeights(NamedTuple):
    """The `params` of `ImageTower` and `TextTower`, and the text tower's embedding tables."""

    image: dict[str, Any]
    text: dict[str, Any]
    token_embedding: np.ndarray
    position_embedding: np.ndarray
    logit_scale: float


def load_clip_checkpoint(source: str, remedy: str) -> ClipWeights:
    """Converts a file, directory or hub repository. The arguments are `fetch_weights`'s."""
    path = fetch_weights(source, ("open_clip_model.safetensors",), remedy)
    tensors = {k: v.astype(np.float32, copy=False) for k, v in read_tensors(path).items()}
    pool = tensors.get("visual.attnpool.c_proj.weight", np.empty(0))
    if pool.shape != (1024, 2048) or "token_embedding.weight" not in tensors:
        raise UserError(f"{source} is not CLIP RN50 in OpenCLIP's layout, as {CLIP_HUB_NAME} is.")

    text = {k: v for k, v in tensors.items() if k.startswith(("transformer.", "ln_final."))}
    text["text_projection.weight"] = tensors["text_projection"].T
    return ClipWeights(
        _convert_image_tower(tensors),
        convert_from_timm(rename_tensors(text, _TEXT_TO_TIMM)),
        tensors["token_embedding.weight"],
        tensors["positional_embedding"],
        float(np.exp(tensors["logit_scale"])),
    )


def _convert_image_tower(tensors: Tensors) -> dict[str, Any]:
    """Folds each batch norm into its convolution, and makes 1x1 kernels dense ones."""
    layers = {}
    for key, weight in tensors.items():
        name = key.removesuffix(".weight")
        if name.startswith("visual.attnpool.") and name != key:
            kernel, bias = weight.T, tensors[f"{name}.bias"]
        elif weight.ndim == 4:
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
            kernel = (weight.transpose(2, 3, 1, 0) * scale).squeeze()
            bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
        else:
            continue
        name = re.sub(r"^visual\.(attnpool\.)?|(?<=downsample)\.0", "", name)
        layers[re.sub(r"\.(\d)", r"_\1", name)] = {"kernel": kernel, "bias": bias}
    return traverse_util.unflatten_dict(layers, sep=".")
