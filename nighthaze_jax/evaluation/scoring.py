"""Per-image scores and their means, for one or more methods on the same images."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tqdm

from nighthaze_jax.errors import UserError
from nighthaze_jax.evaluation.metric_registry import MetricSpec, select_metrics
from nighthaze_jax.image_io.arrays import downscale_to_float, get_downscaled_size
from nighthaze_jax.image_io.decode import read_image
from nighthaze_jax.input_pipeline.layouts.filename_matching import (
    list_images_by_name,
    match_files_by_name,
)
from nighthaze_jax.metrics.haze import HAZY_DARK_CHANNEL

# `NAME_ratio` is the outputs' mean over the inputs' mean, for inputs that score over the threshold.
_RATIO_THRESHOLDS = {"dark_channel": HAZY_DARK_CHANNEL, "edges": 0.0}

_log = logging.getLogger(__name__)

Scores = dict[str, float | None]  # By metric name. None means undefined.


@dataclasses.dataclass
class ImageSet:
    """Image files and their scores, both by image name."""

    paths: dict[str, Path]
    scores: dict[str, Scores] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Evaluation:
    """The protocol and the results of one evaluation.

    Attributes:
        metrics: The metrics by name.
        methods: The output images of each method.
        comparison_sets: The optional `reference` and `inputs` images.
        short_side: If set, larger images are downscaled to it before scoring.
        failed: The names of the images that are excluded from all means.
        notes: Additional entries of the protocol.
    """

    metrics: dict[str, MetricSpec]
    methods: dict[str, ImageSet]
    comparison_sets: dict[str, ImageSet]
    short_side: int | None
    failed: list[str] = dataclasses.field(default_factory=list)
    notes: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def protocol(self) -> dict[str, Any]:
        """The image size, color space and metric definitions that the scores depend on."""
        descriptions = {name: metric.description for name, metric in self.metrics.items()}
        for name, threshold in self._get_ratio_thresholds().items():
            descriptions[f"{name}_ratio"] = (
                f"outputs' mean over inputs' mean, for inputs over {threshold}"
            )
        size = f"short side at most {self.short_side} px" if self.short_side else "original"
        color_space = "RGB as stored, in [0, 1]; profiles and alpha are ignored"
        return {"size": size, "colour_space": color_space, **self.notes, "metrics": descriptions}

    def compute_means(self, image_set: ImageSet) -> Scores:
        """Returns the mean of each metric over the images where it is defined, and the ratios."""
        means = {
            metric: _compute_mean(scores[metric] for scores in image_set.scores.values())
            for metric in self.metrics
        }
        for metric, threshold in self._get_ratio_thresholds().items():
            input_scores = self.comparison_sets["inputs"].scores
            names = [name for name in input_scores if (input_scores[name][metric] or 0) > threshold]
            output_mean = _compute_mean(image_set.scores[name][metric] for name in names)
            input_mean = _compute_mean(input_scores[name][metric] for name in names)
            means[f"{metric}_ratio"] = (
                output_mean / input_mean if input_mean and output_mean is not None else None
            )
        return means

    def to_dict(self) -> dict[str, Any]:
        """Returns the report of `--json`. docs/evaluation.md has the format."""

        def summarize_scores(image_set: ImageSet) -> dict[str, Any]:
            return {"mean": self.compute_means(image_set), "images": image_set.scores}

        methods = {name: summarize_scores(image_set) for name, image_set in self.methods.items()}
        report = {"protocol": self.protocol, **next(iter(methods.values()))}
        if len(methods) > 1:
            report["methods"] = methods
        if "inputs" in self.comparison_sets:
            report["inputs"] = summarize_scores(self.comparison_sets["inputs"])
        if self.failed:
            report["failed"] = self.failed
        return report

    def _get_ratio_thresholds(self) -> dict[str, float]:
        if "inputs" not in self.comparison_sets:
            return {}
        return {name: value for name, value in _RATIO_THRESHOLDS.items() if name in self.metrics}


def evaluate_directories(
    directories: Sequence[Path],
    reference: Path | None = None,
    inputs: Path | None = None,
    metrics: list[str] | None = None,
    short_side: int | None = None,
    clip_weights: str | None = None,
) -> Evaluation:
    """Scores the output images of several methods.

    Args:
        directories: One directory per method. All must have the same image names.
        reference: The directory of clear references.
        inputs: The directory of hazy inputs.
        metrics: The metric names; see `select_metrics`.
        short_side: If set, larger images are downscaled to it before scoring.
        clip_weights: See `select_metrics`.
    """
    names = list(list_images_by_name(directories[0], "DIR"))
    for directory in directories[1:]:  # Means over different images would not be comparable.
        match_files_by_name(list_images_by_name(directory, "DIR"), directories[0], "DIR")
    methods = {
        str(directory): ImageSet(match_files_by_name(names, directory, "DIR"))
        for directory in directories
    }
    comparison_sets = {
        role: ImageSet(match_files_by_name(names, directory, f"--{role}"))
        for role, directory in (("reference", reference), ("inputs", inputs))
        if directory
    }
    metric_specs = select_metrics(metrics, comparison_sets, clip_weights)
    return score_images(Evaluation(metric_specs, methods, comparison_sets, short_side), names)


def score_images(evaluation: Evaluation, names: Sequence[str]) -> Evaluation:
    """Scores the named images of all methods and of `inputs`, in place, and returns `evaluation`.

    An image that fails in any set is scored in none, and is appended to `evaluation.failed`.
    """
    image_sets = list(evaluation.methods.values())
    if "inputs" in evaluation.comparison_sets:
        image_sets.append(evaluation.comparison_sets["inputs"])
    for name in tqdm.tqdm(names, unit="image", disable=None, delay=1):
        try:
            comparison_images = {
                role: _read_normalized(image_set.paths[name], evaluation.short_side)
                for role, image_set in evaluation.comparison_sets.items()
            }
            results = [
                _score_image(image_set.paths[name], comparison_images, evaluation)
                for image_set in image_sets
            ]
        except UserError as error:
            _log.error("Failed: %s: %s", name, error)
            evaluation.failed.append(name)
            continue
        for image_set, scores in zip(image_sets, results, strict=True):
            image_set.scores[name] = scores
    return evaluation


def _read_normalized(path: Path, short_side: int | None) -> np.ndarray:
    rgb = read_image(path).rgb
    return downscale_to_float(rgb, *get_downscaled_size(rgb, short_side))


def _score_image(
    path: Path, comparison_images: dict[str, np.ndarray], evaluation: Evaluation
) -> Scores:
    image = _read_normalized(path, evaluation.short_side)
    scores: Scores = {}
    for name, metric in evaluation.metrics.items():
        if role := metric.comparison_role:
            other = comparison_images[role]
            if other.shape != image.shape:
                size, other_size = (f"{x.shape[1]}x{x.shape[0]}" for x in (image, other))
                raise UserError(f"{path} is {size}, but its match in --{role} is {other_size}.")
            value = metric.function(image, other)
        else:
            value = metric.function(image)
        scores[name] = float(value) if value is not None and math.isfinite(value) else None
    return scores


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None
