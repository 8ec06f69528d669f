"""A simulation of real night haze, for models too small to generalize from Eq. 1 alone.

A clear image is relit, and light sources and foreground occluders are added. Haze then follows the
atmospheric scattering model on a synthetic depth map, with a halo around each light source, and a
camera simulation comes last. Lengths are fractions of the image's side.
"""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from nighthaze_jax.ops.camera import simulate_camera
from nighthaze_jax.ops.image import gaussian_blur, resize_images, rgb_to_grayscale
from nighthaze_jax.ops.random import Range, UniformSampler, sample_smooth_noise

STREET_HAZE_RANGES = {
    **dict.fromkeys(("street.share", "street.clear_share", "street.kept"), (0, 1)),
    **dict.fromkeys(("street.kept_halo", "street.contrast"), (0, 1)),
    **dict.fromkeys(("street.unveil", "street.dimming"), (0, 0.99)),
    **dict.fromkeys(("street.density", "street.halo", "street.noise"), (1e-6, math.inf)),
    **dict.fromkeys(("street.jpeg", "street.blur"), (0, math.inf)),
}
_MAX_LIGHT_SOURCES = 5
_SAMPLER_CAPACITY = 128  # An upper bound on the random scalars of one pair.


@dataclasses.dataclass(frozen=True)
class StreetHazeConfig:
    """The fields of `config.street`.

    Attributes:
        share: The probability that a training sample uses this simulation instead of Eq. 1.
        clear_share: The probability that no haze is added to a sample.
        kept: The fraction of the optical depth that remains in the target.
        kept_halo: The fraction of the halos that remains in the target.
        unveil: The fraction of the clear image's airlight that is subtracted from the target.
        dimming: The maximum attenuation of the scene's illumination in the input.
        contrast: The strength of the input's tone curve.
        density: The log-uniform range of the haze's optical depth.
        halo: The log-uniform range of a halo's peak optical density.
        blur: The maximum weight of a Gaussian blur in the input.
        noise: The log-uniform range of the sensor noise's standard deviation.
        jpeg: The uniform range of the JPEG quantization step, in 8-bit levels.
    """

    share: float
    clear_share: float
    kept: float
    kept_halo: float
    unveil: float
    dimming: float
    contrast: float
    density: Range
    halo: Range
    blur: float
    noise: Range
    jpeg: Range


def make_street_haze_pair(
    key: jax.Array, clear: jax.Array, light_maps: jax.Array, config: StreetHazeConfig
) -> tuple[jax.Array, jax.Array]:
    """Returns a hazy input and its target, each [size, size, 3] in [0, 1].

    Args:
        key: The random key of this example.
        clear: The clear image, [size, size, 3] in [0, 1].
        light_maps: The bank [map_count, h, w, 3] that the atmospheric light is sampled from.
        config: The parameters of the simulation.
    """
    sampler_key, field_key, occluder_key, camera_key = jax.random.split(key, 4)
    sampler, size = UniformSampler(sampler_key, _SAMPLER_CAPACITY), len(clear)
    fields = sample_smooth_noise(field_key, size, size, 3)
    depth_noise, light_noise, occluder_noise = jnp.split(fields, 3, axis=-1)
    atmospheric_light, hue = _sample_atmospheric_light(sampler, light_maps, light_noise)

    # The scene.
    has_occluders = sampler.sample_bernoulli(0.5)
    occluder_density = occluder_noise + sampler.sample_uniform(-1.5, 0)
    occluder_mask = has_occluders * _sample_occluder_mask(occluder_key, occluder_density)
    relit = _relight_scene(sampler, clear, hue)
    is_haze_free = sampler.sample_bernoulli(config.clear_share)
    occluder_texture = sampler.sample_uniform(0, 0.5) * gaussian_blur(relit[:, ::-1], 0.7)
    scene = jnp.where(is_haze_free, clear, relit + occluder_mask * (occluder_texture - relit))
    cores, halos = _sample_light_sources(sampler, size, hue, config.halo)
    halos += _sample_scene_halos(sampler, scene, hue)

    # The haze. Occluders are close to the camera, so less of it is in front of them.
    depth = _sample_depth(sampler, depth_noise)
    foreground_scale = 1 - occluder_mask * sampler.sample_uniform(0.3, 0.95)
    optical_depth = sampler.sample_log_uniform(*config.density) * depth * foreground_scale
    halos *= foreground_scale

    # The target. A nearly saturated halo is indistinguishable from its light source, so it remains.
    saturation = (1 - jnp.exp(-(halos + cores).min(axis=-1, keepdims=True))) ** 12
    target_glow = cores + halos * jnp.maximum(config.kept_halo, saturation)
    radiance = subtract_airlight(scene, config.unveil)
    target = _render_haze(radiance, config.kept * optical_depth, atmospheric_light, target_glow)

    # The input.
    attenuated = _blur_and_dim_scene(sampler, scene, config)
    hazy = _render_haze(attenuated, optical_depth, atmospheric_light, cores + halos)
    hazy = _apply_tone_curve(sampler, hazy, config.contrast)
    noise_level = sampler.sample_log_uniform(*config.noise)
    jpeg_step = sampler.sample_uniform(*config.jpeg) * sampler.sample_bernoulli(0.5)
    hazy = simulate_camera(camera_key, hazy, noise_level, jpeg_step)
    return jnp.where(is_haze_free, clear, hazy), jnp.where(is_haze_free, radiance, target)


def subtract_airlight(scene: jax.Array, fraction: float) -> jax.Array:
    """Removes `fraction` of the airlight in `scene` [size, size, 3], estimated from local minima.

    Nominally clear images contain some haze, which a model would otherwise learn to preserve.
    """
    size = len(scene)
    downsampled = resize_images(scene, size // 2, size // 2)
    local_minimum = -nn.max_pool(-downsampled, (4, 4), (4, 4), "SAME")
    # A saturated color is more likely a surface or twilight than airlight.
    airlight = jnp.minimum(local_minimum, 2 * local_minimum.min(axis=-1, keepdims=True))
    for sigma in (1.0, 2.0):  # Smoothing that never raises the estimate avoids dark edge halos.
        airlight = jnp.minimum(airlight, gaussian_blur(airlight, sigma))
    airlight = fraction * resize_images(gaussian_blur(airlight, 1.0), size, size)

    def subtract_softly(value: jax.Array | float) -> jax.Array:
        # Approaches `value - airlight` for bright values, without clipping the shadows.
        return value - airlight * jnp.tanh(value / (airlight + 1e-6))

    return subtract_softly(scene) / subtract_softly(1.0)


def _render_haze(
    scene: jax.Array, optical_depth: jax.Array, atmospheric_light: jax.Array, glow: jax.Array
) -> jax.Array:
    """Applies the atmospheric scattering model, then screen-blends the optical density `glow`."""
    transmission = jnp.exp(-optical_depth)
    hazy = transmission * scene + (1 - transmission) * atmospheric_light
    return 1 - (1 - hazy) * jnp.exp(-glow)


def _sample_atmospheric_light(
    sampler: UniformSampler, light_maps: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the light [size, size, 3], and its mean color [3] scaled to a maximum of 1."""
    size = len(noise)
    light_map = light_maps[sampler.sample_uniform(0, len(light_maps)).astype(int)]
    light = resize_images(light_map ** sampler.sample_log_uniform(0.8, 2.2) + 1e-3, size, size)
    mean_color = light.mean(axis=(0, 1))
    gain = sampler.sample_log_uniform(0.2, 0.9) / light.max()
    shading = jnp.exp(sampler.sample_uniform(0, 0.5) * noise)
    return jnp.minimum(gain * shading * light, 1), mean_color / mean_color.max()


def _sample_depth(sampler: UniformSampler, noise: jax.Array) -> jax.Array:
    """Returns a relative depth [size, size, 1] that increases toward the top of the image."""
    elevation = jnp.linspace(1, -1, len(noise))[:, None, None]
    log_depth = sampler.sample_uniform(0, 1.6) * elevation + sampler.sample_uniform(0, 0.5) * noise
    return jnp.exp(log_depth)


def _relight_scene(sampler: UniformSampler, clear: jax.Array, hue: jax.Array) -> jax.Array:
    """Applies a random gamma, and tints the scene with the `hue` [3] that illuminates the haze."""
    exposed = (clear + 1e-6) ** sampler.sample_log_uniform(0.7, 1.3)
    tinted = 1 - jnp.maximum(1 - rgb_to_grayscale(exposed), 1e-6) ** (1.4 * hue)
    return exposed + jnp.clip(sampler.sample_uniform(-0.3, 1.1), 0, 1) * (tinted - exposed)


def _sample_occluder_mask(key: jax.Array, density: jax.Array) -> jax.Array:
    """Returns a soft mask [size, size, 1] of tree shapes, whose coverage grows with `density`."""
    size, noise = len(density), jax.random.normal(key, (3, 64, 64, 1))

    def upsample_noise(values: jax.Array) -> jax.Array:
        return jax.image.resize(values, (size, size, 1), "cubic")

    trunks = upsample_noise(noise[0, :2, :12]) + 0.1 * upsample_noise(noise[0, 2:10, :24])
    trunks += 0.4 * density - 0.9
    branches = 0.08 * (density + 0.7) - abs(upsample_noise(noise[1, :7, :16]))
    leaves = 0.6 * upsample_noise(noise[2]) + 0.5 * upsample_noise(noise[1, 8:24, :16])
    leaves += density - 1
    return jax.nn.sigmoid(12 * jnp.maximum(jnp.maximum(trunks, 2 * branches - 0.1), leaves))


def _sample_light_sources(
    sampler: UniformSampler, size: int, hue: jax.Array, halo_range: Range
) -> tuple[jax.Array, jax.Array]:
    """Returns the optical densities [size, size, 3] of new light sources and of their halos."""
    count = _MAX_LIGHT_SOURCES
    coordinates = (jnp.arange(size) + 0.5) / size
    y_offset = coordinates[:, None, None] - sampler.sample_uniform(-0.15, 0.9, count)
    x_offset = coordinates[:, None] - sampler.sample_uniform(-0.15, 1.15, count)
    squared_distance = y_offset**2 + x_offset**2  # [size, size, count]
    is_active = sampler.sample_bernoulli(sampler.sample_uniform(-0.1, 0.9), count)
    has_scene_hue = sampler.sample_bernoulli(0.85, count, 1)
    colors = jnp.where(has_scene_hue, hue, sampler.sample_uniform(0.1, 1, count, 3))

    # In dense haze, many light sources have no sharp white core. The model must preserve those too.
    radius = sampler.sample_log_uniform(0.005, 0.03, count)
    is_diffuse = sampler.sample_bernoulli(0.5, count)
    core = 3 * ~is_diffuse * jnp.exp(-((squared_distance / radius**2) ** 2))
    bloom_peak = 1.5 + is_diffuse * sampler.sample_uniform(1, 6, count)
    bloom = bloom_peak / (1 + squared_distance / radius**2) ** 2

    halo_radius = radius * sampler.sample_log_uniform(2, 10, count)
    falloff = sampler.sample_uniform(0.6, 1.4, count)
    halo_peak = sampler.sample_log_uniform(*halo_range, count)
    halo = halo_peak * (1 + squared_distance / halo_radius**2) ** -falloff
    # A shielded light source emits a downward cone.
    downward_cosine = y_offset * jax.lax.rsqrt(squared_distance + 1e-6)
    cone = jax.nn.sigmoid(8 * (downward_cosine - sampler.sample_uniform(0, 0.8)))
    halo *= 1 - jnp.clip(sampler.sample_uniform(-1, 0.9), 0, 1) * (1 - cone)

    def sum_sources(profiles: jax.Array) -> jax.Array:
        return jnp.einsum("yxs,sc->yxc", profiles, is_active[:, None] * colors, precision="highest")

    white_cores = (is_active * core).sum(axis=-1, keepdims=True)
    return white_cores + sum_sources(bloom), sum_sources(halo)


def _sample_scene_halos(sampler: UniformSampler, scene: jax.Array, hue: jax.Array) -> jax.Array:
    """Returns the optical density [size, size, 3] of halos around the bright pixels of `scene`."""
    size = len(scene)
    light_sources = scene * jnp.clip(scene.max(axis=-1, keepdims=True), 0, 1) ** 6
    downsampled = resize_images(light_sources, size // 4, size // 4)
    downsampled *= hue ** sampler.sample_uniform(0, 1)
    halos = sum(
        sampler.sample_uniform(0, max_strength) * gaussian_blur(downsampled, sigma * size / 4)
        for sigma, max_strength in ((0.015, 1.0), (0.05, 3.0), (0.15, 5.0))
    )
    # tanh bounds the halo of a large bright area, such as the sky, which would saturate the image.
    return resize_images(jnp.tanh(halos), size, size)


def _blur_and_dim_scene(
    sampler: UniformSampler, scene: jax.Array, config: StreetHazeConfig
) -> jax.Array:
    """Simulates forward scattering and attenuated illumination. Saturated pixels stay bright."""
    blurred = scene + config.blur * sampler.sample_uniform() * (gaussian_blur(scene, 1.2) - scene)
    exposure = 1 - config.dimming * sampler.sample_uniform(0.5, 1)
    return 1 - jnp.maximum(1 - blurred, 1e-6) ** exposure


def _apply_tone_curve(sampler: UniformSampler, image: jax.Array, strength: float) -> jax.Array:
    """Applies a random black level, white level and gamma, as cameras and editors do.

    Without it, a model would learn that an image with black pixels contains no haze.
    """
    max_black_level = jnp.minimum(rgb_to_grayscale(image).min(), 0.3)
    black_level = strength * jnp.clip(sampler.sample_uniform(-1, 1.5), 0, 1) * max_black_level
    white_level = 1 - strength * 0.25 * sampler.sample_uniform() ** 2
    gamma = 1 + strength * sampler.sample_uniform(-0.05, 0.3)
    return jnp.maximum((image - black_level) / (white_level - black_level), 1e-6) ** gamma
