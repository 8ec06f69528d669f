"""Training-time augmentation of clear images and of real pairs."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from nighthaze_jax.fog.batches import ImageBatch
from nighthaze_jax.ops.image import gaussian_blur, rgb_to_grayscale

AUGMENTATION_RANGES: dict[str, tuple[float, float]] = dict.fromkeys(
    ("data.flattening", "data.muting", "data.pair_swap", "data.pair_variety"), (0, 1)
)


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The augmentations' parameters. Each is in [0, 1], and 0 disables its augmentation."""

    contrast_reduction: float = 0.0
    desaturation: float = 0.0
    swap_probability: float = 0.0
    pair_augmentation: float = 0.0

    @classmethod
    def from_data_config(cls, data: ConfigDict) -> Self:
        """Returns the parameters in `config.data`."""
        return cls(
            contrast_reduction=data.flattening,
            desaturation=data.muting,
            swap_probability=data.pair_swap,
            pair_augmentation=data.pair_variety,
        )


def augment_batch(keys: jax.Array, images: ImageBatch, config: AugmentationConfig) -> ImageBatch:
    """Augments the scenes and the real pairs, with one of `keys` [n] per example."""

    def augment_example(key: jax.Array, example: ImageBatch) -> ImageBatch:
        contrast_key, desaturation_key, swap_key, pair_key = jax.random.split(key, 4)
        scene, pair = example.scenes, example.pairs
        if scene is not None and config.contrast_reduction:
            scene = reduce_contrast(contrast_key, scene, config.contrast_reduction)
        if scene is not None and config.desaturation:
            scene = desaturate_image(desaturation_key, scene, config.desaturation)
        if pair is not None and scene is not None and config.swap_probability:
            should_swap = jax.random.bernoulli(swap_key, config.swap_probability)
            pair = jnp.where(should_swap, swap_scene(pair, scene), pair)
        if pair is not None and config.pair_augmentation:
            pair = augment_pair(pair_key, pair, config.pair_augmentation)
        return example._replace(scenes=scene, pairs=pair)

    return jax.vmap(augment_example)(keys, images)


def reduce_contrast(key: jax.Array, clear: jax.Array, strength: float) -> jax.Array:
    """Lowers the gamma of an image [h, w, 3], and blends it toward its mean color.

    Post-processed images have a low black level, from which a model would learn to clip shadows.
    """
    gamma_reduction, mean_weight = 0.3 * strength * jax.random.uniform(key, (2,))
    brightened = (clear + 1e-3) ** (1 - gamma_reduction)
    return brightened + mean_weight * (brightened.mean(axis=(0, 1)) - brightened)


def desaturate_image(key: jax.Array, clear: jax.Array, strength: float) -> jax.Array:
    """Desaturates and darkens an image [h, w, 3], to match the diffuse lighting of foggy scenes."""
    desaturation, darkening = strength * jax.random.uniform(key, (2,))
    return (clear + desaturation * (rgb_to_grayscale(clear) - clear)) * (1 - 0.4 * darkening)


def swap_scene(pair: jax.Array, scene: jax.Array) -> jax.Array:
    """Replaces the scene of a real pair [h, w, 6] with `scene` [h, w, 3], preserving its fog."""

    def compute_local_mean(values: jax.Array) -> jax.Array:
        return gaussian_blur(values, 4.0) + 0.05 * gaussian_blur(values, 16.0)

    foggy, clear = jnp.split(pair, 2, axis=-1)
    # Eq. 1 scales high frequencies by t, so t is the slope of a local least-squares fit.
    foggy_detail = rgb_to_grayscale(foggy - gaussian_blur(foggy, 2.0))
    clear_detail = rgb_to_grayscale(clear - gaussian_blur(clear, 2.0))
    covariance = compute_local_mean(foggy_detail * clear_detail)
    variance = compute_local_mean(clear_detail**2)
    transmission = jnp.clip(covariance / (variance + 1e-7), 0, 1)
    return jnp.concatenate([foggy + transmission * (scene - clear), scene], axis=-1)


def augment_pair(key: jax.Array, pair: jax.Array, strength: float) -> jax.Array:
    """Flips and transposes a real pair [h, h, 6], reduces its fog, and jitters its color gain."""
    fog_reduction, flip, transpose, exposure, *tint = jax.random.uniform(key, (7,))
    pair = jnp.where(flip < 0.5, pair[::-1], pair)
    pair = jnp.where(transpose < 0.5, pair.swapaxes(0, 1), pair)
    foggy, clear = jnp.split(pair, 2, axis=-1)
    foggy += strength * fog_reduction**2 * (clear - foggy)
    gain = jnp.exp(strength * (exposure - 0.5 + 0.4 * (jnp.stack(tint) - 0.5)))
    return jnp.clip(jnp.concatenate([gain * foggy, gain * clear], axis=-1), 0, 1)
