"""The teacher's pseudo labels. Each is a pure function of an image and a snapshot, so cacheable."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from nighthaze_jax.image_io.arrays import normalize_to_float
from nighthaze_jax.inference.tiling import Predict, TileLayout, predict_tiled
from nighthaze_jax.models.mae import IMAGENET_STD
from nighthaze_jax.training.stage import PyTree


class PseudoLabel(NamedTuple):
    """The target of Eq. 2 and its confidence mask."""

    image: np.ndarray  # float32 [..., h, w, 3]
    confident: np.ndarray  # bool [..., h, w, 1]


def compute_pseudo_label(
    predict: Predict,
    image: np.ndarray,
    layout: TileLayout,
    max_variance: float,
    batch_size: int,
) -> PseudoLabel:
    """Averages the teacher's predictions over the overlapping windows of one image.

    Args:
        predict: The teacher, applied to a batch of windows.
        image: The hazy image, uint8 [h, w, 3].
        layout: The size and stride of the windows.
        max_variance: A pixel is confident if at least two windows cover it, and their variance in
            ImageNet-normalized space, averaged over the channels, is below this value.
        batch_size: The number of windows per call of `predict`.
    """
    # A batch contains windows of one image only, so a label is bitwise independent of other images.
    (accumulator,) = predict_tiled(
        predict, [normalize_to_float(image)], layout, batch_size, with_variance=True
    )
    variance = (accumulator.variance / IMAGENET_STD**2).mean(axis=2)
    window_counts = np.outer(*(layout.count_coverage(length) for length in image.shape[:2]))
    confident = (variance < max_variance) & (window_counts > 1)
    return PseudoLabel(accumulator.mean.copy(), confident[..., None])


class LabelCache:
    """Caches the pseudo labels of one teacher snapshot by image content. It changes no result.

    Args:
        predict: Maps the snapshot and a batch of windows to predictions.
        compute_label: Maps `predict`, bound to the snapshot, and one image to its label.
        max_bytes: The capacity. Once it is reached, further labels are recomputed on every use.
    """

    def __init__(
        self,
        predict: Callable[[PyTree, np.ndarray], jax.Array],
        compute_label: Callable[[Predict, np.ndarray], PseudoLabel],
        max_bytes: int,
    ) -> None:
        self._predict, self._compute_label, self._max_bytes = predict, compute_label, max_bytes
        self._labels: dict[bytes, PseudoLabel] = {}
        self._snapshot, self._snapshot_index = None, -1

    def get_labels(
        self, images: np.ndarray, get_snapshot: Callable[[], PyTree], snapshot_index: int
    ) -> PseudoLabel:
        """Returns the stacked labels of `images` [n, h, w, 3].

        A new `snapshot_index` clears the cache and calls `get_snapshot`. If every label is cached,
        the host does not synchronize with the device.
        """
        if snapshot_index != self._snapshot_index:
            self._labels.clear()
            self._snapshot, self._snapshot_index = get_snapshot(), snapshot_index
        labels = [self._get_label(image) for image in images]
        return PseudoLabel(*map(np.stack, zip(*labels, strict=True)))

    def _get_label(self, image: np.ndarray) -> PseudoLabel:
        digest = hashlib.sha256(np.ascontiguousarray(image).data).digest()
        if digest in self._labels:
            return self._labels[digest]
        label = self._compute_label(functools.partial(self._predict, self._snapshot), image)
        if (len(self._labels) + 1) * sum(array.nbytes for array in label) <= self._max_bytes:
            self._labels[digest] = label
        return label
