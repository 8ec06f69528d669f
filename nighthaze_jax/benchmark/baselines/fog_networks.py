"""The fog network, the PatchGAN and DINO's key extractor in PyTorch.

Attribute names equal the Linen submodule names, so that Flax parameters load by name.
"""

import math
import re
from typing import Any

import numpy as np
import torch
from flax import traverse_util
from torch import Tensor, nn
from torch.nn import functional

from nighthaze_jax.benchmark.baselines.vit import Block
from nighthaze_jax.models import fog
from nighthaze_jax.models.dino import HEAD_DIM, DinoKeys
from nighthaze_jax.models.fog import MIN_UNCERTAINTY
from nighthaze_jax.models.mae import IMAGENET_MEAN, IMAGENET_STD


def rgb_to_grayscale(images: Tensor) -> Tensor:
    """Returns the luma [n, 1, h, w] of images [n, 3, h, w]."""
    return 0.2989 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


class NormedConv(nn.Module):
    """A reflection-padded convolution, optionally followed by layer norm over the channels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        use_norm: bool = True,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, padding_mode="reflect"
        )
        self.norm = nn.LayerNorm(out_channels, 1e-6) if use_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Maps [n, in_channels, h, w] to [n, out_channels, h / stride, w / stride]."""
        return self.norm(self.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions with a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = NormedConv(width, width), NormedConv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Maps [n, width, h, w] to the same shape."""
        return x + self.second(self.first(x).relu())


class Encoder(nn.Module):
    """A 7x7 stem, two stride-2 convolutions and `depth` residual blocks."""

    def __init__(self, in_channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.stem = NormedConv(in_channels, width, kernel_size=7)
        self.down = nn.ModuleList(
            NormedConv(channels, 2 * channels, stride=2) for channels in (width, 2 * width)
        )
        self.blocks = nn.Sequential(*(ResidualBlock(4 * width) for _ in range(depth)))

    def forward(self, images: Tensor) -> Tensor:
        """Maps [n, in_channels, h, w] in [0, 1] to [n, 4 * width, h / 4, w / 4]."""
        x = self.stem(2 * images - 1).relu()
        for layer in self.down:
            x = layer(x).relu()
        return self.blocks(x)


class Decoder(NormedConv):
    """Two upsampling convolutions, followed by the inherited 7x7 output convolution."""

    def __init__(self, width: int, out_channels: int) -> None:
        super().__init__(width, out_channels, kernel_size=7, use_norm=False)
        self.up = nn.ModuleList(
            NormedConv(2 * channels, channels) for channels in (2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Maps [n, 4 * width, h / 4, w / 4] to [n, out_channels, h, w]."""
        for layer in self.up:
            x = layer(functional.interpolate(x, scale_factor=2)).relu()
        return super().forward(x)


class FogNetwork(nn.Module):
    """The fog network, with the hyperparameters of `flax_module`."""

    def __init__(self, flax_module: fog.FogNetwork) -> None:
        super().__init__()
        self.grayscale, self.rounds = flax_module.grey, flax_module.rounds
        width, depth = flax_module.width, flax_module.depth
        self.encoder, self.multiplier_block = Encoder(3, width, depth), ResidualBlock(4 * width)
        self.image_decoder, self.uncertainty_decoder = Decoder(width, 3), Decoder(width, 1)
        if self.rounds:
            self.feedback_encoder = Encoder(4, width, math.ceil(depth / 3))
            self.feedback_head = nn.Linear(4 * width, 4 * width)

    def forward(
        self, images: Tensor, training: bool = False
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Returns the multiplier, and each round's image [n, 3, h, w] and theta [n, 1, h, w].

        Unless `training`, it skips the outputs that the last image does not depend on.
        """
        images = self._convert_color_space(images)
        features = self.encoder(images)
        multiplier = self.multiplier_block(features)
        decoder_input = enhanced = features * multiplier
        restored: list[Tensor] = []
        thetas: list[Tensor] = []
        for round_index in range(self.rounds + 1):
            if round_index:
                feedback = self.feedback_encoder(torch.cat([images, thetas[-1].detach()], 1))
                feedback = self.feedback_head(feedback.movedim(1, 3)).movedim(3, 1)
                decoder_input = enhanced * (1 + feedback)
            if training or round_index == self.rounds:
                image = self.image_decoder(decoder_input).sigmoid()
                restored.append(self._convert_color_space(image))
            if training or round_index < self.rounds:
                raw_theta = self.uncertainty_decoder(decoder_input)
                thetas.append(functional.softplus(raw_theta - 1) + MIN_UNCERTAINTY)
        return multiplier, restored, thetas

    def _convert_color_space(self, images: Tensor) -> Tensor:
        return rgb_to_grayscale(images).expand_as(images) if self.grayscale else images


class PatchGan(nn.Module):
    """The three-layer PatchGAN discriminator, applied to the grayscale image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        channels = 1, width, 2 * width, 4 * width, 8 * width
        self.conv = nn.ModuleList(
            nn.Conv2d(channels[i], channels[i + 1], 4, stride, 1, bias=i == 0)
            for i, stride in enumerate((2, 2, 2, 1))
        )
        self.head = nn.Conv2d(8 * width, 1, 4, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Maps images [n, 3, h, w] in [0, 1] to patch logits [n, 1, h / 8 - 2, w / 8 - 2]."""
        x = 2 * rgb_to_grayscale(images) - 1
        for i, layer in enumerate(self.conv):
            x = functional.leaky_relu(functional.instance_norm(layer(x)) if i else layer(x), 0.2)
        return self.head(x)


class KeyExtractor(nn.Module):
    """A ViT up to the attention keys of its last block."""

    mean: Tensor
    std: Tensor

    def __init__(self, flax_module: DinoKeys, input_size: int, fused_attention: bool) -> None:
        super().__init__()
        self.patch_size, self.input_size, width = flax_module.patch, input_size, flax_module.width
        token_count = 1 + (input_size // self.patch_size) ** 2
        self.patch_embed = nn.Linear(3 * self.patch_size**2, width)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, token_count, width))
        num_heads = width // HEAD_DIM
        self.blocks = nn.Sequential(
            *(Block(width, num_heads, fused_attention) for _ in range(flax_module.depth - 1))
        )
        self.norm, self.keys = nn.LayerNorm(width, 1e-6), nn.Linear(width, width)
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Maps images [n, 3, h, w] in [0, 1] to float32 keys [n, 1 + patches, width]."""
        images = functional.interpolate(images, self.input_size, mode="bilinear", antialias=True)
        patch_rows = ((images - self.mean) / self.std).unflatten(2, (-1, self.patch_size))
        patches = patch_rows.unflatten(4, (-1, self.patch_size)).permute(0, 2, 4, 3, 5, 1)
        x = self.patch_embed(patches.flatten(3).flatten(1, 2))
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.keys(self.norm(self.blocks(x))).float()


# The units of regional compilation: `torch.compile` reuses one graph for equal instances.
COMPILED_MODULE_TYPES = ResidualBlock, Decoder, NormedConv, PatchGan, Block


def load_flax_params[Module: nn.Module](module: Module, params: dict[str, Any]) -> Module:
    """Loads Flax `params` into `module`, converting names and kernel layouts, and returns it."""
    state_dict = {}
    for flax_name, value in traverse_util.flatten_dict(params, sep=".").items():
        if flax_name.endswith("kernel"):
            value = np.transpose(value, (3, 2, 0, 1) if value.ndim == 4 else None)
        torch_name = re.sub(r"(kernel|scale)$", "weight", re.sub(r"_(\d+)\.", r".\1.", flax_name))
        state_dict[torch_name] = torch.tensor(np.asarray(value))
    module.load_state_dict(state_dict)
    return module
