"""The frozen ViT whose attention keys Eq. 3 compares, and visualizations of feature maps."""

import logging
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.losses import compute_self_similarity
from nighthaze_jax.models.architectures import get_param_shapes, init_params, make_apply_fn
from nighthaze_jax.models.dino import DinoKeys
from nighthaze_jax.ops.image import resize_images
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.training.stage import PyTree
from nighthaze_jax.weights.convert.dino import load_dino_checkpoint

# Maps images [n, h, w, 3] in [0, 1] to keys [n, 1 + patches, width].
type KeyExtractor = Callable[[jax.Array], jax.Array]

RANDOM_DINO = DinoKeys(patch=8, width=64, depth=2)
# The values of `structure.weights` whose architecture is known without a download.
_KNOWN_ARCHITECTURES = {
    "timm/vit_base_patch8_224.dino": DinoKeys(),
    "facebook/dinov2-small": DinoKeys(patch=14, width=384),
    "random": RANDOM_DINO,
}
_MISSING_WEIGHTS_HINT = (
    "set --config.structure.weights to a local file or directory, or to "
    "facebook/dinov2-small, or disable Eq. 3 with --config.loss.structure=0"
)

_log = logging.getLogger(__name__)


def load_key_extractor(config: ConfigDict, execution: ExecutionSettings) -> Partial:
    """Returns the `KeyExtractor` for `structure.weights`, downloading them if necessary."""
    source, input_size = config.structure.weights, config.structure.size
    if source != "random":
        module, params = load_dino_checkpoint(source, input_size, _MISSING_WEIGHTS_HINT)
        return make_key_extractor(module, params, input_size, execution)
    if input_size % RANDOM_DINO.patch:
        raise UserError(
            f"structure.size must be a multiple of {RANDOM_DINO.patch}, got {input_size}."
        )
    _log.info("structure.weights=random: using a small randomly initialized ViT instead of DINO.")
    params = jax.jit(lambda key: init_params(RANDOM_DINO, key, input_size))(jax.random.key(0))
    return make_key_extractor(RANDOM_DINO, params, input_size, execution)


def make_abstract_key_extractor(config: ConfigDict, execution: ExecutionSettings) -> Partial:
    """Returns the result of `load_key_extractor`, with shapes in place of parameters."""
    source, input_size = config.structure.weights, config.structure.size
    if source not in _KNOWN_ARCHITECTURES:
        raise UserError(
            f"the architecture of structure.weights={source!r} is unknown without loading it; "
            f"use the closest of {', '.join(_KNOWN_ARCHITECTURES)}."
        )
    module = _KNOWN_ARCHITECTURES[source]
    return make_key_extractor(module, get_param_shapes(module, input_size), input_size, execution)


def make_key_extractor(
    module: DinoKeys, params: PyTree, input_size: int, execution: ExecutionSettings
) -> Partial:
    """Returns a `KeyExtractor` that first resizes its images to `input_size` x `input_size`.

    A `Partial` is a pytree, so `params` are arguments of the jitted step rather than constants.
    """
    apply_module = make_apply_fn(execution.configure_module(module))

    def extract_keys(params: PyTree, images: jax.Array) -> jax.Array:
        return apply_module(params, resize_images(images, input_size, input_size))

    return Partial(extract_keys, params)


def visualize_structure(keys: jax.Array, size: int) -> jax.Array:
    """Renders the self-similarity of keys [n, tokens, width] as [n, size, size, 3] (Fig. 4)."""
    patch_similarity = compute_self_similarity(keys)[:, 1:]
    grid_size = math.isqrt(patch_similarity.shape[1])
    return visualize_features(patch_similarity.reshape(len(keys), grid_size, grid_size, -1), size)


def visualize_features(features: jax.Array, size: int) -> jax.Array:
    """Renders the top three principal components of [n, h, w, features] as [n, size, size, 3]."""
    centered = features.astype(jnp.float32) - features.mean(axis=(1, 2), keepdims=True)
    _, eigenvectors = jnp.linalg.eigh(jnp.einsum("nyxa,nyxb->nab", centered, centered))
    components = jnp.einsum("nyxa,nac->nyxc", centered, eigenvectors[..., -3:])
    colors = 0.5 + components / (5 * components.std(axis=(1, 2), keepdims=True) + 1e-6)
    return jax.image.resize(colors, (len(features), size, size, 3), "nearest")
