"""The augmentation of NightHaze's Eq. 1, `I = W*J + (1 - W)*L + noise`.

J is the clear image, W the blend weight and L the light. Each function takes one square float32
image in [0, 1]; use `jax.vmap` for a batch. `sample_params` draws all random values, and the
functions that take its result are deterministic.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nighthaze_jax.ops.image import gaussian_blur, resize_images
from nighthaze_jax.ops.random import Range

# Maps (key, clear [h, w, 3], light_maps [map_count, h', w', 3]) to the degraded image [h, w, 3].
Degrade = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

AUGMENTATION_RANGES = {
    "augment.t": (0, 1),
    "augment.severe_fraction": (0, 1),
    "augment.mild_t": (1e-3, 2),
    "augment.regions": (0, 1000),
    "augment.region_change": (-1, 1),
    "augment.glow_count": (0, 1000),
    "augment.glow_size": (0.1, math.inf),
    "augment.glow_sigma_per_size": (1e-3, math.inf),
    "augment.glow_amplitude": (-math.inf, math.inf),  # Checks only the order of the bounds.
}


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The fields of `config.augment`. The defaults are the paper's severe augmentation.

    Attributes:
        t: The uniform range of the base blend weight in a severe sample.
        regions: The number of square regions whose blend weight changes.
        region_size: The side of a region in pixels.
        region_change: The uniform range of the value added to a region's blend weight.
        noise_weight: The noise scale of a severe sample, relative to `t[1]`.
        glow_count: The inclusive range of the number of Gaussian glows added to the light map.
        glow_size: The uniform range of a glow's size in pixels.
        glow_sigma_per_size: The ratio of a glow's standard deviation to its size.
        glow_amplitude: The uniform range of a glow's peak value.
        glow_tint: The maximum fraction by which each channel of a glow is attenuated.
        severe_fraction: The probability of a severe sample. The other samples are mild.
        mild_t: The log-uniform range that replaces `t` in a mild sample.
        mild_noise_weight: Replaces `noise_weight` in a mild sample.
        mild_glow: Multiplies the glow amplitudes in a mild sample.
        mild_lamp_glow: The maximum strength of the light source halos in a mild sample.
    """

    t: Range = (0.001, 0.1)
    regions: int = 8
    region_size: int = 64
    region_change: Range = (0.0, 0.04)
    noise_weight: float = 0.1
    glow_count: tuple[int, int] = (2, 10)
    glow_size: Range = (15.0, 80.0)
    glow_sigma_per_size: float = 0.425
    glow_amplitude: Range = (0.1, 0.5)
    glow_tint: float = 0.3

    severe_fraction: float = 1.0
    mild_t: Range = (0.2, 1.0)
    mild_noise_weight: float = 0.02
    mild_glow: float = 1.0
    mild_lamp_glow: float = 0.0


class AugmentationParams(NamedTuple):
    """The random values of one degraded image. Coordinates are (row, column) in pixels."""

    light_map: jax.Array  # [h', w', 3]
    glow_centers: jax.Array  # [max_glow_count, 2]
    glow_sigmas: jax.Array  # [max_glow_count]
    glow_colors: jax.Array  # [max_glow_count, 3], zero for an inactive glow
    halo_strengths: jax.Array  # [2], for the narrow and the wide halo
    t: jax.Array  # []
    region_corners: jax.Array  # [regions, 2]
    region_changes: jax.Array  # [regions]
    noise: jax.Array  # [size, size, 3]


class Degraded(NamedTuple):
    """The result of Eq. 1 and two of its terms."""

    image: jax.Array  # I, [size, size, 3]
    light: jax.Array  # L, [size, size, 3]
    weight: jax.Array  # W, [size, size, 1]


def make_degrade_fn(config: AugmentationConfig) -> Degrade:
    """Returns Eq. 1 with the signature of a stage's `degrade` argument."""
    return lambda key, clear, light_maps: degrade_image(key, clear, light_maps, config).image


def degrade_image(
    key: jax.Array, clear: jax.Array, light_maps: jax.Array, config: AugmentationConfig
) -> Degraded:
    """Degrades `clear` [size, size, 3] with one of `light_maps` [map_count, h', w', 3]."""
    return apply_degradation(clear, sample_params(key, len(clear), light_maps, config), config)


def apply_degradation(
    clear: jax.Array, params: AugmentationParams, config: AugmentationConfig
) -> Degraded:
    """Evaluates Eq. 1 on `clear` [size, size, 3], and clips the result to [0, 1]."""
    weight = compute_blend_weight(params, len(clear), config.region_size)
    light = compute_light(params, len(clear))
    if config.mild_lamp_glow:
        light += compute_light_source_halos(clear, params.halo_strengths)
    image = weight * clear + (1 - weight) * light + params.noise
    return Degraded(jnp.clip(image, 0, 1), light, weight)


def compute_blend_weight(params: AugmentationParams, size: int, region_size: int) -> jax.Array:
    """Returns W [size, size, 1]: `t`, plus the change of each region that covers the pixel."""
    offsets = jnp.arange(size) - params.region_corners[..., None]  # [regions, 2, size]
    in_rows, in_columns = jnp.unstack((offsets >= 0) & (offsets < region_size), axis=1)
    # The scene can be a thousandth of a sample, which is below the rounding of TF32 and bfloat16.
    change = jnp.einsum(
        "r,ry,rx->yx", params.region_changes, in_rows, in_columns, precision="highest"
    )
    return jnp.clip(params.t + change, 0, 1)[..., None]


def compute_light(params: AugmentationParams, size: int) -> jax.Array:
    """Returns L [size, size, 3]: the resized light map plus Gaussian glows. It can exceed 1."""
    offsets = jnp.arange(size) - params.glow_centers[..., None]  # [max_glow_count, 2, size]
    gaussians = jnp.exp(-0.5 * (offsets / params.glow_sigmas[:, None, None]) ** 2)
    vertical, horizontal = jnp.unstack(gaussians, axis=1)  # A 2-D Gaussian is separable.
    glow = jnp.einsum(
        "gy,gx,gc->yxc", vertical, horizontal, params.glow_colors, precision="highest"
    )
    return resize_images(params.light_map, size, size) + glow


def compute_light_source_halos(clear: jax.Array, strengths: jax.Array) -> jax.Array:
    """Returns light [size, size, 3] that adds halos to light sources and keeps them saturated.

    This term is not in the paper. `strengths` [2] scales the narrow and the wide halo.
    """
    size = len(clear)
    light_sources = clear * jnp.clip((clear.max(axis=-1, keepdims=True) - 0.85) / 0.13, 0, 1)
    downsampled = resize_images(light_sources, size // 4, size // 4)
    halos = strengths[0] * gaussian_blur(downsampled, 1.5)
    halos += 3 * strengths[1] * gaussian_blur(downsampled, 6.0)
    # tanh bounds the halo of a large bright area, such as the sky, which would saturate the image.
    halos = resize_images(0.7 * jnp.tanh(halos / 0.7), size, size)
    return halos + (strengths.sum() > 0) * light_sources**4


def sample_params(
    key: jax.Array, size: int, light_maps: jax.Array, config: AugmentationConfig
) -> AugmentationParams:
    """Samples the random values of Eq. 1 for one image of `size` x `size` pixels."""
    severity_key, map_key, glow_key, halo_key, t_key, region_key, noise_key = jax.random.split(
        key, 7
    )
    is_severe = jax.random.bernoulli(severity_key, config.severe_fraction)
    glow_centers, glow_sigmas, glow_colors = _sample_glows(glow_key, size, config)
    halo_strengths = jax.random.uniform(halo_key, (2,), maxval=config.mild_lamp_glow)
    region_corners, region_changes = _sample_regions(region_key, size, config)
    noise_weight = jnp.where(is_severe, config.noise_weight, config.mild_noise_weight)
    # A flat shape gives the same values, and vectorizes better than an inner axis of 3.
    noise = jax.random.truncated_normal(noise_key, 0, 3, (size * size * 3,)).reshape(size, size, 3)
    return AugmentationParams(
        light_map=_sample_light_map(map_key, light_maps),
        glow_centers=glow_centers,
        glow_sigmas=glow_sigmas,
        glow_colors=jnp.where(is_severe, 1, config.mild_glow) * glow_colors,
        halo_strengths=jnp.where(is_severe, 0, halo_strengths),
        t=_sample_base_weight(t_key, is_severe, config),
        region_corners=region_corners,
        region_changes=region_changes,
        noise=noise_weight * config.t[1] * noise,
    )


def _sample_light_map(key: jax.Array, light_maps: jax.Array) -> jax.Array:
    """Returns a random light map, flipped horizontally with probability 0.5."""
    index_key, flip_key = jax.random.split(key)
    light_map = light_maps[jax.random.randint(index_key, (), 0, len(light_maps))]
    return jnp.where(jax.random.bernoulli(flip_key), light_map[:, ::-1], light_map)


def _sample_glows(
    key: jax.Array, size: int, config: AugmentationConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns centers, sigmas and colors, padded with black glows to a static count."""
    count_key, center_key, size_key, amplitude_key, tint_key = jax.random.split(key, 5)
    min_count, max_count = config.glow_count
    count = jax.random.randint(count_key, (), min_count, max_count + 1)
    centers = jax.random.uniform(center_key, (max_count, 2), maxval=size)
    sizes = _sample_uniform(size_key, (max_count,), config.glow_size)
    amplitudes = _sample_uniform(amplitude_key, (max_count, 1), config.glow_amplitude)
    tints = 1 - config.glow_tint * jax.random.uniform(tint_key, (max_count, 3))
    is_active = jnp.arange(max_count)[:, None] < count
    return centers, sizes * config.glow_sigma_per_size, is_active * amplitudes * tints


def _sample_base_weight(
    key: jax.Array, is_severe: jax.Array, config: AugmentationConfig
) -> jax.Array:
    """Returns `t`, which is uniform in a severe sample and log-uniform in a mild one."""
    severe_key, mild_key = jax.random.split(key)
    log_bounds = math.log(config.mild_t[0]), math.log(config.mild_t[1])
    mild_t = jnp.exp(_sample_uniform(mild_key, (), log_bounds))
    return jnp.where(is_severe, _sample_uniform(severe_key, (), config.t), mild_t)


def _sample_regions(
    key: jax.Array, size: int, config: AugmentationConfig
) -> tuple[jax.Array, jax.Array]:
    """Returns the top-left corners and the blend weight changes of the regions."""
    corner_key, change_key = jax.random.split(key)
    max_corner = max(size - config.region_size, 0)
    corners = jax.random.randint(corner_key, (config.regions, 2), 0, max_corner + 1)
    return corners, _sample_uniform(change_key, (config.regions,), config.region_change)


def _sample_uniform(key: jax.Array, shape: tuple[int, ...], bounds: Range) -> jax.Array:
    return jax.random.uniform(key, shape, minval=bounds[0], maxval=bounds[1])
