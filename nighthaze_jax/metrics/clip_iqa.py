"""CLIP-IQA as pyiqa's `clipiqa` computes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.clip import EMBEDDING_WIDTH, OUTPUT_STRIDE, ImageTower, TextTower
from nighthaze_jax.weights.convert.clip import CLIP_HUB_NAME, load_clip_checkpoint

MAX_PIXELS = 25_000_000  # The image is not tiled, and takes about 300 bytes per pixel.
_SIZE_MULTIPLE = 128
CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
CLIP_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)
_PROMPTS = (
    *("good image", "bad image"),
    *("sharp image", "blurry image"),
    *("sharp edges", "blurry edges"),
    *("high resolution image", "low resolution image"),
    *("noise - free image", "noisy image"),
)
# Each word is one entry of CLIP's vocabulary, so these prompts need no tokenizer.
_TOKENS = {
    "<": 49406,
    ">": 49407,
    "-": 268,
    "good": 886,
    "bad": 2103,
    "image": 2867,
    "sharp": 8157,
    "blurry": 21977,
    "edges": 20938,
    "high": 1400,
    "low": 1042,
    "resolution": 9977,
    "noise": 9307,
    "free": 1139,
    "noisy": 33495,
}


class ClipIqaParams(NamedTuple):
    """The weights of `compute_clip_iqa`, as a pytree."""

    image_tower: dict[str, Any]
    prompts: jax.Array  # [pairs, 2, 1024]: unit vectors times the logit scale.


def load_clip_iqa(
    source: str = CLIP_HUB_NAME, remedy: str = "give a local directory"
) -> ClipIqaParams:
    """Loads CLIP RN50 and embeds the prompts. The arguments are `fetch_weights`'s."""
    weights = load_clip_checkpoint(source, remedy)
    words = [f"< {prompt} >".split() for prompt in _PROMPTS]
    length = max(map(len, words))
    tokens = [[_TOKENS[word] for word in row] + [0] * (length - len(row)) for row in words]
    embedded = weights.token_embedding[np.array(tokens)] + weights.position_embedding[:length]
    end_indices = np.array([len(row) - 1 for row in words])
    with jax.default_matmul_precision("highest"):
        prompts = jax.jit(TextTower().apply)({"params": weights.text}, embedded, end_indices)
    prompts = weights.logit_scale * _normalize_vectors(prompts)
    return ClipIqaParams(weights.image, prompts.reshape(-1, 2, EMBEDDING_WIDTH))


def init_random_clip_iqa() -> ClipIqaParams:
    """Returns random weights, for benchmarks and shape inference."""
    key, image = jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32)
    tower = jax.jit(ImageTower().init)(key, image, np.array([32, 32]))["params"]
    return ClipIqaParams(tower, jax.random.normal(key, (len(_PROMPTS) // 2, 2, EMBEDDING_WIDTH)))


def compute_clip_iqa(
    weights: ClipIqaParams, images: jax.Array, size: jax.Array | None = None
) -> jax.Array:
    """Returns scores [n] in [0, 1], where higher is better. It can be jitted.

    Args:
        weights: The result of `load_clip_iqa`.
        images: [n, h, w, 3] in [0, 1].
        size: The (height, width) of the top-left region to score, if the rest is padding.
    """
    size = jnp.array(images.shape[1:3]) if size is None else size
    # Refinement compares scores that differ in the fifth decimal.
    with jax.default_matmul_precision("highest"):
        tower = ImageTower()
        features = tower.apply(
            {"params": weights.image_tower}, (images - CLIP_MEAN) / CLIP_STD, size
        )
        logits = jnp.einsum(
            "nd,pkd->npk", _normalize_vectors(jnp.asarray(features)), weights.prompts
        )
    return jax.nn.softmax(logits)[..., 0].mean(axis=1)


def make_clip_iqa_scorer(weights: ClipIqaParams) -> Callable[[np.ndarray], float]:
    """Returns a function that scores one image [h, w, 3] in [0, 1] without resizing it."""
    jitted, device_weights = jax.jit(compute_clip_iqa), jax.device_put(weights)

    def score_image(image: np.ndarray) -> float:
        height, width = size = image.shape[:2]
        if min(size) < OUTPUT_STRIDE or height * width > MAX_PIXELS:
            raise UserError(
                f"CLIP-IQA needs at least {OUTPUT_STRIDE} pixels per side and at most "
                f"{MAX_PIXELS // 10**6} megapixels, got {width}x{height}; "
                "see --short-side and --metrics."
            )
        # Padding lets images of similar sizes reuse one compilation.
        padded = np.pad(
            image, [(0, -height % _SIZE_MULTIPLE), (0, -width % _SIZE_MULTIPLE), (0, 0)]
        )
        return float(jitted(device_weights, padded[None], np.array(size))[0])

    return score_image


def _normalize_vectors(vectors: jax.Array) -> jax.Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)
