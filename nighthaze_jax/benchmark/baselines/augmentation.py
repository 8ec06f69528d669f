"""Eq. 1 in PyTorch, batched and on the device. It omits the halos of `mild_lamp_glow`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from nighthaze_jax.night.augmentation import AugmentationConfig

# The fields of `AugmentationParams` by name, each with a leading batch axis.
BatchedParams = dict[str, Tensor]


def sample_params(
    batch_size: int, size: int, light_maps: Tensor, config: AugmentationConfig
) -> BatchedParams:
    """Samples the random values for `batch_size` images, distributed as in the JAX version."""

    def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(batch_size, *shape, device=light_maps.device)

    is_severe = sample_uniform(0, 1) < config.severe_fraction
    map_indices = sample_uniform(0, len(light_maps)).long().clamp(max=len(light_maps) - 1)
    selected_maps = light_maps[map_indices]
    is_flipped = sample_uniform(0, 1, 1, 1, 1) < 0.5

    min_glow_count, max_glow_count = config.glow_count
    glow_counts = sample_uniform(min_glow_count, max_glow_count + 1, 1).floor()
    is_active = torch.arange(max_glow_count, device=light_maps.device) < glow_counts
    amplitudes = is_active * sample_uniform(*config.glow_amplitude, max_glow_count)
    amplitudes *= torch.where(is_severe, 1, config.mild_glow)[:, None]
    tints = sample_uniform(1 - config.glow_tint, 1, max_glow_count, 3)

    mild_t = sample_uniform(math.log(config.mild_t[0]), math.log(config.mild_t[1])).exp()
    max_corner = max(size - config.region_size, 0)
    noise_weight = torch.where(is_severe, config.noise_weight, config.mild_noise_weight)
    # Inverse transform sampling of a standard normal truncated to (0, 3).
    noise = sample_uniform(0, math.erf(3 / math.sqrt(2)), size, size, 3).erfinv() * math.sqrt(2)
    return {
        "light_map": torch.where(is_flipped, selected_maps.flip(2), selected_maps),
        "glow_centers": sample_uniform(0, size, max_glow_count, 2),
        "glow_sigmas": sample_uniform(*config.glow_size, max_glow_count)
        * config.glow_sigma_per_size,
        "glow_colors": amplitudes[..., None] * tints,
        "t": torch.where(is_severe, sample_uniform(*config.t), mild_t),
        "region_corners": sample_uniform(0, max_corner + 1, config.regions, 2).floor(),
        "region_changes": sample_uniform(*config.region_change, config.regions),
        "noise": (noise_weight * config.t[1])[:, None, None, None] * noise,
    }


def apply_degradation(clear: Tensor, params: BatchedParams, region_size: int) -> Tensor:
    """Evaluates Eq. 1 on `clear` [n, 3, size, size], and clips the result to [0, 1]."""
    size = clear.shape[-1]
    coordinates = torch.arange(size, device=clear.device)

    offsets = coordinates - params["glow_centers"][..., None]
    gaussians = (-0.5 * (offsets / params["glow_sigmas"][..., None, None]) ** 2).exp()
    glow = torch.einsum("ngc,ngy,ngx->ncyx", params["glow_colors"], *gaussians.unbind(2))
    light_map = params["light_map"].permute(0, 3, 1, 2)
    antialias = size < light_map.shape[-1]
    light = functional.interpolate(light_map, size, mode="bilinear", antialias=antialias) + glow

    offsets = coordinates - params["region_corners"][..., None]
    in_rows, in_columns = ((offsets >= 0) & (offsets < region_size)).float().unbind(2)
    change = torch.einsum("nr,nry,nrx->nyx", params["region_changes"], in_rows, in_columns)
    weight = (params["t"][:, None, None] + change).clamp(0, 1)[:, None]
    return (light.lerp(clear, weight) + params["noise"].permute(0, 3, 1, 2)).clamp(0, 1)
