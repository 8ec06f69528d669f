"""Eq. 1 of the fog paper, I = J * t + A * (1 - t) with t = exp(-beta * depth), for one image."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from nighthaze_jax.input_pipeline.sources.depth import DEPTH_LEVELS_PER_METER, TYPICAL_DEPTH
from nighthaze_jax.ops.camera import round_to_8_bits, simulate_camera
from nighthaze_jax.ops.image import rgb_to_grayscale
from nighthaze_jax.ops.random import Range, UniformSampler, sample_smooth_noise

# Maps (key, clear [h, w, 3] in [0, 1], depth [h, w, 1] in meters, 0 if unknown) to a foggy image.
type Degrade = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
# Maps the same arguments to a foggy image and its target.
type MakePair = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

FOG_RANGES: dict[str, Range] = {
    "fog.beta": (1e-6, math.inf),
    "fog.patchiness": (0, 10),
    "fog.jpeg": (0, math.inf),
    **dict.fromkeys(("fog.light", "fog.tint", "fog.light_variation", "fog.noise"), (0, 1)),
    **dict.fromkeys(("fog.outdoors", "fog.smoke"), (0, 1)),
}


@dataclasses.dataclass(frozen=True)
class FogConfig:
    """The fields of `config.fog`. Each range is sampled once per image.

    Attributes:
        beta: The scattering coefficient per meter, log-uniform.
        patchiness: The spatial standard deviation of ln(beta).
        light: The brightness of the atmospheric light A.
        tint: The maximum relative attenuation of each channel of A.
        light_variation: The relative spatial standard deviation of A.
        noise: The standard deviation of the sensor noise.
        jpeg: The JPEG quantization step, in 8-bit levels.
        outdoors: The probability of an overcast sky and a vertical depth gradient.
        smoke: The probability of smoke, which excludes `outdoors`.
    """

    beta: Range
    patchiness: Range
    light: Range
    tint: Range
    light_variation: Range
    noise: Range
    jpeg: Range
    outdoors: float
    smoke: float


class FogSample(NamedTuple):
    """The terms of Eq. 1."""

    image: jax.Array  # I, [h, w, 3].
    transmission: jax.Array  # t, [h, w, 1].
    atmospheric_light: jax.Array  # A, [h, w, 3].
    target: jax.Array  # J, [h, w, 3], including any synthetic sky.


def add_fog(key: jax.Array, clear: jax.Array, depth: jax.Array, config: FogConfig) -> FogSample:
    """Samples the parameters of Eq. 1, applies it, and simulates an 8-bit camera.

    Args:
        key: A random key.
        clear: An image [h, w, 3] in [0, 1].
        depth: Its depth [h, w, 1] in meters. Zeros are replaced by a smooth random field.
        config: The parameters' distributions.
    """
    scalar_key, field_key, noise_key, smoke_key = jax.random.split(key, 4)
    height, width, _ = clear.shape
    sampler = UniformSampler(scalar_key, 24)
    noise_fields = sample_smooth_noise(field_key, height, width, 3)
    depth_noise, density_noise, light_noise = jnp.split(noise_fields, 3, axis=-1)

    depth = jnp.where(depth > 0, depth, TYPICAL_DEPTH * jnp.exp(0.3 * depth_noise))
    beta = sampler.sample_log_uniform(*config.beta)
    log_beta_std = sampler.sample_uniform(*config.patchiness)
    channel_attenuation = sampler.sample_uniform(*config.tint) * sampler.sample_uniform(0, 1, 3)
    light_color = sampler.sample_uniform(*config.light) * (1 - channel_attenuation)
    light_std = sampler.sample_uniform(*config.light_variation)
    atmospheric_light = jnp.clip(light_color * (1 + light_std * light_noise), 0, 1)
    noise_std = sampler.sample_uniform(*config.noise)

    has_smoke = jnp.array(False)
    if config.smoke:
        has_smoke, depth_scale, light_scale = _sample_smoke(smoke_key, height, width, config.smoke)
        depth *= depth_scale
        atmospheric_light = jnp.clip(atmospheric_light * light_scale, 0, 1)
    if config.outdoors:
        is_outdoors = sampler.sample_bernoulli(config.outdoors) & ~has_smoke
        clear_with_sky, depth_scale = _add_sky(sampler, clear, atmospheric_light, depth_noise)
        clear = jnp.where(is_outdoors, clear_with_sky, clear)
        depth *= depth_scale**is_outdoors
        log_beta_std *= 1 - 0.8 * is_outdoors

    transmission = jnp.exp(-beta * jnp.exp(log_beta_std * density_noise) * depth)
    image = clear * transmission + atmospheric_light * (1 - transmission)

    if config.jpeg[1]:
        quantization_step = sampler.sample_uniform(*config.jpeg) * sampler.sample_bernoulli(0.5)
        image = simulate_camera(noise_key, image, noise_std, quantization_step)
    else:
        noise = noise_std * jax.random.normal(noise_key, (height, width, 1))
        image = round_to_8_bits(image + noise)
    return FogSample(image, transmission, atmospheric_light, clear)


def make_pair_fn(config: ConfigDict, degrade: Degrade | None = None) -> MakePair:
    """Returns a function that applies `degrade`, or else Eq. 1 with the fields of `config.fog`."""

    def make_pair(
        key: jax.Array, clear: jax.Array, depth: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if degrade:
            return degrade(key, clear, depth), clear
        sample = add_fog(key, clear, depth, FogConfig(**config))
        return sample.image, sample.target

    return make_pair


def split_color_and_depth(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Converts integers [..., 3 or 4] to color [..., 3] in [0, 1] and depth [..., 1] in meters.

    The depth is 0 if `pixels` has no fourth channel.
    """
    has_depth = pixels.shape[-1] == 4
    quantized_depth = pixels[..., 3:] if has_depth else jnp.zeros_like(pixels[..., :1])
    return pixels[..., :3] / 255, quantized_depth / DEPTH_LEVELS_PER_METER


def _sample_smoke(
    key: jax.Array, height: int, width: int, probability: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns whether there is smoke, and factors on depth and on A that are 1 if there is none."""
    scalar_key, noise_key = jax.random.split(key)
    sampler = UniformSampler(scalar_key, 8)
    spectral_exponent = sampler.sample_uniform(0.6, 1.2)
    white_noise = jax.random.normal(noise_key, (4, 32, 32, 2))
    octaves = [
        (4 / size) ** spectral_exponent * jax.image.resize(grid[:size, :size], grid.shape, "cubic")
        for size, grid in zip((4, 8, 16, 32), white_noise, strict=True)
    ]
    fractal_noise = jax.image.resize(jnp.stack(octaves).sum(axis=0), (height, width, 2), "cubic")
    has_smoke = sampler.sample_bernoulli(probability)
    density_noise, shading_noise = jnp.split(has_smoke * fractal_noise, 2, axis=-1)

    # Denser smoke scatters more light, and short wavelengths the most.
    light_offset = sampler.sample_uniform(0, 0.07) * density_noise
    light_offset += sampler.sample_uniform(0, 0.04) * shading_noise
    light_offset -= has_smoke * sampler.sample_uniform(0, 0.2) * jnp.array([1, 0.6, 0])
    depth_scale = (1 + has_smoke) * jnp.exp(sampler.sample_uniform(0.2, 0.8) * density_noise)
    return has_smoke, depth_scale, 1 + light_offset


def _add_sky(
    sampler: UniformSampler, clear: jax.Array, atmospheric_light: jax.Array, depth_noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `clear` blended into an overcast sky, and a depth factor that increases upward.

    The sky is included in the target, so a model learns not to hallucinate content in it.
    """
    y = jnp.linspace(0, 1, len(clear))[:, None, None]
    luma = rgb_to_grayscale(clear)
    horizon_y = sampler.sample_uniform(-0.1, 0.6) + 0.1 * depth_noise
    horizon_y += sampler.sample_uniform(0, 0.6) * (luma - luma.mean())
    sky_mask = jax.nn.sigmoid((horizon_y - y) / sampler.sample_log_uniform(0.005, 0.12))
    depth_scale = jnp.exp(sampler.sample_uniform(0, 2.5) * (0.4 - y))
    return clear + sky_mask * (atmospheric_light - clear), depth_scale
