"""Eq. 2 to 7 of the fog paper. Each loss is a scalar, averaged over the examples of a batch."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from nighthaze_jax.config.validation import validate_ranges
from nighthaze_jax.errors import UserError

type Reduction = Literal["rms", "norm"]

_REDUCE_SQUARES = {"rms": jnp.mean, "norm": jnp.sum}
_EPSILON = 1e-12


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The validated `config.loss`.

    Attributes:
        weights: The weights of the active terms of Eq. 7. Other terms are not computed.
        consistency_on_real: Whether Eq. 2 and 3 also apply to unpaired real images.
        consistency_reduction: Whether Eq. 2 and 3 are root mean squares or L2 norms.
    """

    weights: Mapping[str, float]
    consistency_on_real: bool
    consistency_reduction: Reduction

    @property
    def has_consistency_loss(self) -> bool:
        """Whether an active term requires the frozen grayscale network."""
        return "multiplier" in self.weights or "structure" in self.weights


def parse_loss_config(config: ConfigDict, has_multiplier: bool) -> LossConfig:
    """Validates `config.loss`. Eq. 2 is inactive unless the generator `has_multiplier`."""
    fields = config.loss.to_dict()
    mse_only = fields.pop("mse_only")
    # fog_gray has no consistency losses, so its config lacks their options.
    on_real = fields.pop("consistency_on_real", True)
    reduction = fields.pop("consistency_reduction", "rms")
    if reduction not in _REDUCE_SQUARES:
        raise UserError(f"loss.consistency_reduction must be 'rms' or 'norm', got {reduction!r}.")
    validate_ranges(config, {f"loss.{name}": (0, math.inf) for name in fields})

    if mse_only:
        fields = {"mse": fields["mse"]}
    if not has_multiplier:
        fields.pop("multiplier", None)
    weights = {name: weight for name, weight in fields.items() if weight}
    if not weights:
        names = ", ".join(f"loss.{name}" for name in fields)
        raise UserError(f"at least one loss weight must be > 0, got 0 for {names}.")
    return LossConfig(weights, on_real, reduction)


def mse_loss(restored: jax.Array, clear: jax.Array) -> jax.Array:
    """Returns the mean squared error between images [n, h, w, 3]."""
    return jnp.square(restored - clear).mean()


def multiplier_consistency_loss(
    multiplier: jax.Array, grayscale_multiplier: jax.Array, reduction: Reduction = "rms"
) -> jax.Array:
    """Returns Eq. 2 for multipliers [n, h, w, features]. The grayscale one gets no gradient."""
    target = jax.lax.stop_gradient(grayscale_multiplier)
    return _compute_mean_distance(multiplier, target, reduction)


def structure_consistency_loss(
    keys: jax.Array, grayscale_keys: jax.Array, reduction: Reduction = "rms"
) -> jax.Array:
    """Returns Eq. 3 for ViT keys [n, tokens, width]. The grayscale keys get no gradient."""
    target = jax.lax.stop_gradient(compute_self_similarity(grayscale_keys))
    return _compute_mean_distance(compute_self_similarity(keys), target, reduction)


def compute_self_similarity(keys: jax.Array) -> jax.Array:
    """Returns the cosine similarities [n, tokens, tokens] of keys [n, tokens, width].

    Eq. 4 is one minus this, which does not change Eq. 3.
    """
    normalized = keys * jax.lax.rsqrt(jnp.square(keys).sum(axis=-1, keepdims=True) + _EPSILON)
    return normalized @ normalized.mT


def uncertainty_loss(restored: jax.Array, clear: jax.Array, theta: jax.Array) -> jax.Array:
    """Returns Eq. 6 for images [n, h, w, 3] and their uncertainty `theta` [n, h, w, 1].

    It is the negative log-likelihood of Eq. 5, with ln(theta + 1) in place of ln(theta).
    """
    return (jnp.abs(restored - clear) / theta + jnp.log1p(theta)).mean()


def generator_loss(fake_logits: jax.Array) -> jax.Array:
    """Returns the non-saturating GAN loss: the cross-entropy of `fake_logits` with label 1."""
    return optax.sigmoid_binary_cross_entropy(fake_logits, jnp.ones(())).mean()


def discriminator_loss(real_logits: jax.Array, fake_logits: jax.Array) -> jax.Array:
    """Returns the mean of the cross-entropies on real (label 1) and restored (label 0) images."""
    real_loss = optax.sigmoid_binary_cross_entropy(real_logits, jnp.ones(())).mean()
    fake_loss = optax.sigmoid_binary_cross_entropy(fake_logits, jnp.zeros(())).mean()
    return (real_loss + fake_loss) / 2


def sum_weighted_losses(terms: Mapping[str, jax.Array], weights: Mapping[str, float]) -> jax.Array:
    """Returns Eq. 7: the weighted sum of those `terms` that `weights` names."""
    return jnp.stack([weight * terms[name] for name, weight in weights.items()]).sum()


def _compute_mean_distance(values: jax.Array, target: jax.Array, reduction: Reduction) -> jax.Array:
    squares = jnp.square((values - target).astype(jnp.float32)).reshape(len(values), -1)
    # The derivative of sqrt is infinite at 0; the epsilon makes the gradient 0 at values == target.
    return jnp.sqrt(_REDUCE_SQUARES[reduction](squares, axis=1) + _EPSILON).mean()
