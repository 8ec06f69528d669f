"""Assembles the networks' inputs and targets from a batch of the fog streams."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nighthaze_jax.fog.synthesis import MakePair, split_color_and_depth
from nighthaze_jax.input_pipeline.loader import Batch


class ImageBatch(NamedTuple):
    """A batch as floats, with colors in [0, 1]. The fields of an absent stream are None.

    Attributes:
        scenes: Clear images [n, h, w, 3] to synthesize fog on.
        depth: Their depth [n, h, w, 1] in meters, 0 where unknown.
        pairs: Real pairs [n, h, w, 6], with the foggy image in the first three channels.
        hazy: Unpaired real foggy images [n, h, w, 3].
        unrelated: Clear images [n, h, w, 3] for the discriminator.
    """

    scenes: jax.Array | None = None
    depth: jax.Array | None = None
    pairs: jax.Array | None = None
    hazy: jax.Array | None = None
    unrelated: jax.Array | None = None


class Examples(NamedTuple):
    """Lists with one array [n, h, w, 3] per stream.

    Attributes:
        foggy: The generator's inputs. Paired streams precede the unpaired one.
        clear: The targets of the paired streams, in the same order.
        unrelated: Additional real examples for the discriminator.
    """

    foggy: list[jax.Array]
    clear: list[jax.Array]
    unrelated: list[jax.Array]

    def select_paired(self, values: jax.Array) -> jax.Array:
        """Returns the rows that have a target, of an array ordered like the interleaved `foggy`."""
        values_by_stream = values.reshape(-1, len(self.foggy), *values.shape[1:])
        return values_by_stream[:, : len(self.clear)].reshape(-1, *values.shape[1:])


def unpack_batch(batch: Batch) -> ImageBatch:
    """Converts the streams' integer arrays to floats, and separates depth from color."""
    arrays: dict[str, jax.Array] = {
        name: batch[name][..., :3] / 255 for name in ("hazy", "unrelated") if name in batch
    }
    if "pairs" in batch:
        arrays["pairs"] = batch["pairs"] / 255
    if "synthetic" in batch:
        arrays["scenes"], arrays["depth"] = split_color_and_depth(batch["synthetic"])
    return ImageBatch(**arrays)


def assemble_examples(keys: jax.Array, images: ImageBatch, make_pair: MakePair) -> Examples:
    """Applies `make_pair` to each scene with one of `keys` [n], and groups the streams by role."""
    pairs: list[Sequence[jax.Array]] = []
    if images.pairs is not None:
        pairs.append(jnp.split(images.pairs, 2, axis=-1))
    if images.scenes is not None and images.depth is not None:
        synthetic_pairs = jax.vmap(make_pair)(keys, images.scenes, images.depth)
        # Without the barrier, XLA fuses a copy of the synthesis into each of its consumers.
        pairs.append(jax.lax.optimization_barrier(synthetic_pairs))

    unpaired = [] if images.hazy is None else [images.hazy]
    return Examples(
        foggy=[foggy for foggy, _ in pairs] + unpaired,
        clear=[clear for _, clear in pairs],
        unrelated=[] if images.unrelated is None else [images.unrelated],
    )


def interleave_batches(batches: Sequence[jax.Array]) -> jax.Array:
    """Merges k arrays [n, ...] into [n * k, ...]. Unlike concatenation, it needs no resharding."""
    return jnp.stack(batches, axis=1).reshape(-1, *batches[0].shape[1:])
