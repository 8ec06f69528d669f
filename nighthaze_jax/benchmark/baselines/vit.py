"""MAE's encoder-decoder in PyTorch, with the parameter names of the authors' checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nighthaze_jax.models.mae import IMAGENET_MEAN, IMAGENET_STD, Mae
from nighthaze_jax.weights.convert.mae import convert_mae_to_timm


class Block(nn.Module):
    """A pre-norm transformer block. `fused` selects `scaled_dot_product_attention`."""

    def __init__(self, width: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.heads, self.fused = heads, fused
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        """Maps tokens [n, length, width] to the same shape."""
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        if self.fused:
            attended = functional.scaled_dot_product_attention(q, k, v)
        else:
            attended = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
        x = x + self.attn["proj"](attended.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](functional.gelu(self.mlp["fc1"](self.norm2(x))))


class Vit(nn.Module):
    """The PyTorch equivalent of the Linen `module`, for one window size."""

    mean: Tensor
    std: Tensor

    def __init__(self, module: Mae, window: int, fused: bool = False) -> None:
        super().__init__()
        self.patch_size, width, decoder_width = module.patch, module.width, module.decoder_width
        token_count = 1 + (window // module.patch) ** 2
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, module.patch, module.patch)})
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, token_count, width), requires_grad=False)
        self.blocks = nn.Sequential(
            *(Block(width, module.heads, fused) for _ in range(module.depth))
        )
        self.norm = nn.LayerNorm(width, 1e-6)

        self.decoder_embed = nn.Linear(width, decoder_width)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, decoder_width), requires_grad=False)
        self.decoder_pos_embed = nn.Parameter(
            torch.zeros(1, token_count, decoder_width), requires_grad=False
        )
        self.decoder_blocks = nn.Sequential(
            *(
                Block(decoder_width, module.decoder_heads, fused)
                for _ in range(module.decoder_depth)
            )
        )
        self.decoder_norm = nn.LayerNorm(decoder_width, 1e-6)
        self.decoder_pred = nn.Linear(decoder_width, 3 * module.patch**2)
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Maps images [n, 3, window, window] in [0, 1] to the same shape."""
        grid = self.patch_embed["proj"]((images - self.mean) / self.std)
        n, _, rows, columns = grid.shape
        x = torch.cat([self.cls_token.expand(n, -1, -1), grid.flatten(2).mT], dim=1)
        x = self.norm(self.blocks(x + self.pos_embed))
        x = self.decoder_blocks(self.decoder_embed(x) + self.decoder_pos_embed)
        x = self.decoder_pred(self.decoder_norm(x))[:, 1:]
        x = x.reshape(n, rows, columns, self.patch_size, self.patch_size, 3).permute(
            0, 5, 1, 3, 2, 4
        )
        return x.reshape(images.shape) * self.std + self.mean


def convert_from_jax(module: Mae, params: dict[str, Any], window: int, fused: bool = False) -> Vit:
    """Returns a `Vit` on the CPU with the weights of the Linen `params`."""
    model = Vit(module, window, fused)
    tensors = convert_mae_to_timm(module, params, window)
    model.load_state_dict({name: torch.tensor(value) for name, value in tensors.items()})
    return model
