"""Predicting overlapping windows and blending them, for inference and for pseudo labels."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

Predict = Callable[[np.ndarray], jax.Array]


@dataclasses.dataclass(frozen=True)
class TileLayout:
    """The positions and blending weights of the windows.

    Attributes:
        window: The side of a window in pixels.
        stride: The maximum distance between adjacent windows, which are spaced evenly.
        feather: Whether weights ramp linearly across overlaps. Otherwise they are uniform.
        repeat_last: Whether the last row and column count twice, as in the authors' script.
        grid: Windows start a multiple of this apart, unless one ends at the image's edge.
        shifts: The (top, left) offset of each pass over the image.
    """

    window: int
    stride: int
    feather: bool = True
    repeat_last: bool = False
    grid: int = 1
    shifts: tuple[tuple[int, int], ...] = ((0, 0),)

    def get_starts(self, length: int, shift: int = 0) -> list[int]:
        """Returns the window offsets along an axis of `length` pixels, for the pass at `shift`."""
        span = length - self.window
        # Only the unshifted pass has to reach the edge.
        cells = (span - shift) // self.grid if shift else -(-span // self.grid)
        count = -(-cells // (self.stride // self.grid)) + 1
        starts = shift + self.grid * np.linspace(0, cells, count).round().astype(int)
        return np.minimum(starts, span).tolist() + [span] * self.repeat_last

    def count_coverage(self, length: int) -> np.ndarray:
        """Returns the number of unshifted windows that cover each pixel of an axis, [length]."""
        return np.bincount(np.add.outer(self.get_starts(length), np.arange(self.window)).ravel())

    def compute_weights(self, length: int, shift: int = 0) -> list[tuple[int, np.ndarray]]:
        """Returns each window's offset and weights [window], which sum to one at every pixel."""
        starts = self.get_starts(length, shift)
        weights = np.ones((len(starts), self.window), np.float32)
        if self.feather and len(starts) > 1:
            spacing = int(np.diff(starts).max())
            ramp_length = max(min(spacing, self.window - spacing), 1)
            ramp = np.minimum((np.arange(self.window) + 0.5) / ramp_length, 1)
            weights[1:] *= ramp
            weights[:-1] *= ramp[::-1]
        pixels = np.add.outer(starts, np.arange(self.window))
        weights /= np.bincount(pixels.ravel(), weights.ravel())[pixels]
        return list(zip(starts, weights, strict=True))

    def get_shifts(self, height: int, width: int) -> list[tuple[int, int]]:
        """Returns the distinct `shifts`, after clamping them so that a window fits in the image."""
        max_top, max_left = height - self.window, width - self.window
        return sorted({(min(top, max_top), min(left, max_left)) for top, left in self.shifts})


class TileAccumulator:
    """The weighted moments of the predictions for one image [h, w, channels].

    Attributes:
        image: The input, padded to at least one window.
        passes: For each pass, `TileLayout.compute_weights` of its rows and of its columns.
        remaining_count: The number of windows that have not been added yet.
    """

    def __init__(self, image: np.ndarray, layout: TileLayout, with_variance: bool) -> None:
        self._height, self._width = image.shape[:2]
        padding = [(0, max(layout.window - side, 0)) for side in image.shape[:2]]
        if any(after for _, after in padding):
            image = np.pad(image, [*padding, (0, 0)], mode="symmetric")
        self.image = image
        height, width = image.shape[:2]
        self.passes = []
        self._pass_counts = np.zeros((height, width, 1), np.uint8)
        for top, left in layout.get_shifts(height, width):
            rows, columns = layout.compute_weights(height, top), layout.compute_weights(width, left)
            self.passes.append((rows, columns))
            bottom, right = rows[-1][0] + layout.window, columns[-1][0] + layout.window
            self._pass_counts[top:bottom, left:right] += 1
        self.remaining_count = sum(len(rows) * len(columns) for rows, columns in self.passes)
        self._moments = np.zeros((1 + with_variance, *image.shape), np.float32)

    def add_prediction(
        self, region: tuple[slice, slice], weight: np.ndarray, prediction: np.ndarray
    ) -> None:
        """Adds one window. `weight` and `prediction` are [window, window, channels]."""
        term = weight
        for moment in self._moments:
            term = term * prediction
            moment[region] += term
        self.remaining_count -= 1
        if not self.remaining_count:
            self._moments /= self._pass_counts

    @property
    def mean(self) -> np.ndarray:
        """The blended prediction [h, w, channels], once `remaining_count` is 0."""
        return self._moments[0, : self._height, : self._width]

    @property
    def variance(self) -> np.ndarray:
        """The variance across windows [h, w, channels]. It requires `with_variance`."""
        return np.maximum(self._moments[1, : self._height, : self._width] - self.mean**2, 0)


@dataclasses.dataclass(frozen=True)
class _Window:
    accumulator: TileAccumulator
    region: tuple[slice, slice]
    row_weights: np.ndarray
    column_weights: np.ndarray


def predict_tiled(
    predict: Predict,
    images: Iterable[np.ndarray],
    layout: TileLayout,
    batch_size: int,
    with_variance: bool = False,
) -> Iterator[TileAccumulator]:
    """Yields a completed accumulator for each image, in order.

    Args:
        predict: Maps [batch_size, window, window, channels] to the same shape.
        images: Arrays [h, w, channels] of any sizes. They are read lazily.
        layout: The windows to predict.
        batch_size: Batches span images and are padded to this size, so `predict` compiles once.
        with_variance: Whether to accumulate the second moment too.
    """
    windows = _generate_windows(images, layout, with_variance)
    previous = None
    for batch in itertools.batched(windows, batch_size, strict=False):
        crops = [window.accumulator.image[window.region] for window in batch]
        current = batch, predict(np.stack(crops + crops[:1] * (batch_size - len(crops))))
        if previous:  # The device computes this batch while the host accumulates the previous one.
            yield from _accumulate_tiles(*previous)
        previous = current
    if previous:
        yield from _accumulate_tiles(*previous)


def _generate_windows(
    images: Iterable[np.ndarray], layout: TileLayout, with_variance: bool
) -> Iterator[_Window]:
    for image in images:
        accumulator = TileAccumulator(image, layout, with_variance)
        for rows, columns in accumulator.passes:
            for (top, row_weights), (left, column_weights) in itertools.product(rows, columns):
                region = slice(top, top + layout.window), slice(left, left + layout.window)
                yield _Window(accumulator, region, row_weights, column_weights)


def _accumulate_tiles(
    batch: tuple[_Window, ...], predictions: jax.Array
) -> Iterator[TileAccumulator]:
    for window, prediction in zip(batch, np.asarray(predictions), strict=False):
        column_weights = window.column_weights.repeat(prediction.shape[2])
        weight = np.outer(window.row_weights, column_weights).reshape(prediction.shape)
        window.accumulator.add_prediction(window.region, weight, prediction)
        if not window.accumulator.remaining_count:
            yield window.accumulator
