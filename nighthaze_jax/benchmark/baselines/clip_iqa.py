"""CLIP-IQA in PyTorch. Batch norm is folded into the convolutions, as in the JAX model."""

from typing import Any

import numpy as np
import torch
from flax import traverse_util
from torch import Tensor, nn
from torch.nn import functional

from nighthaze_jax.metrics.clip_iqa import CLIP_MEAN, CLIP_STD, ClipIqaParams
from nighthaze_jax.models.clip import BLOCK_COUNTS


class ClipIqa(nn.Module):
    """CLIP's ResNet-50 image tower with precomputed prompt embeddings."""

    mean: Tensor
    std: Tensor
    prompts: Tensor

    def __init__(self, params: ClipIqaParams) -> None:
        super().__init__()
        layer_params = traverse_util.flatten_dict(
            params.image_tower, is_leaf=lambda _, x: "bias" in x
        )
        self.layers = nn.ModuleDict(
            {"/".join(path): _build_layer(path, leaf) for path, leaf in layer_params.items()}
        )
        self.register_buffer("prompts", torch.tensor(np.asarray(params.prompts)))
        self.register_buffer("mean", torch.tensor(CLIP_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(CLIP_STD)[:, None, None])
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Maps images [n, 3, h, w] in [0, 1] to scores [n]."""
        x = (images - self.mean) / self.std
        for name in ("conv1", "conv2", "conv3"):
            x = self.layers[name](x).relu_()
        x = functional.avg_pool2d(x, 2)
        for layer, block_count in enumerate(BLOCK_COUNTS):
            for index in range(block_count):
                name, is_first = f"layer{layer + 1}_{index}", index == 0
                x = self._apply_bottleneck(x, name, is_first, is_first and layer > 0)

        tokens = x.flatten(2).mT
        tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], dim=1)
        q, k, v = (
            self.layers[name](source).unflatten(2, (32, -1)).transpose(1, 2)
            for name, source in (("q_proj", tokens[:, :1]), ("k_proj", tokens), ("v_proj", tokens))
        )
        pooled = self.layers["c_proj"](functional.scaled_dot_product_attention(q, k, v).flatten(1))
        logits = torch.einsum("nd,pkd->npk", functional.normalize(pooled), self.prompts)
        return logits.softmax(-1)[..., 0].mean(1)

    def _apply_bottleneck(
        self, x: Tensor, name: str, project_shortcut: bool, downsample: bool
    ) -> Tensor:
        y = self.layers[f"{name}/conv2"](self.layers[f"{name}/conv1"](x).relu_()).relu_()
        if downsample:
            x, y = functional.avg_pool2d(x, 2), functional.avg_pool2d(y, 2)
        if project_shortcut:
            x = self.layers[f"{name}/downsample"](x)
        return self.layers[f"{name}/conv3"](y).add_(x).relu_()


def _build_layer(path: tuple[str, ...], params: dict[str, Any]) -> nn.Module:
    kernel, bias = (torch.tensor(np.asarray(params[name])) for name in ("kernel", "bias"))
    layer: nn.Module
    if path[0].endswith("_proj"):
        layer, weight = nn.Linear(kernel.shape[0], len(bias)), kernel.T
    else:
        weight = (kernel if kernel.ndim == 4 else kernel[None, None]).permute(3, 2, 0, 1)
        size, stride = weight.shape[2], 2 if path == ("conv1",) else 1
        layer = nn.Conv2d(weight.shape[1], len(bias), size, stride, size // 2)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
