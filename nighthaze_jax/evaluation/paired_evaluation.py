"""Scores models on a paired data set, by the fog paper's protocol."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.evaluation.metric_registry import select_metrics
from nighthaze_jax.evaluation.scoring import Evaluation, ImageSet, score_images
from nighthaze_jax.image_io.decode import DecodedImage
from nighthaze_jax.image_io.encode import encode_image
from nighthaze_jax.inference import dehazer
from nighthaze_jax.input_pipeline.layouts.filename_matching import list_images_by_name
from nighthaze_jax.input_pipeline.layouts.paired_dataset import check_pairs, find_pairs
from nighthaze_jax.input_pipeline.sources.pairs import read_pair

_log = logging.getLogger(__name__)


def evaluate_models(
    models: Sequence[str],
    root: Path,
    output_directory: Path,
    metrics: list[str] | None = None,
    short_side: int | None = None,
    clip_weights: str | None = None,
) -> Evaluation:
    """Dehazes and scores the first split that exists, of `test`, `val` and `train`.

    Args:
        models: Shipped models' names, model files or workdirs.
        root: The paired data set.
        output_directory: An existing directory for the outputs, which the result refers to.
        metrics: The metric names. The default is `psnr` and `ssim`.
        short_side: If set, larger images are downscaled to it before scoring.
        clip_weights: See `select_metrics`.
    """
    root = root.expanduser()
    pair_set = find_pairs(list_images_by_name(root, "DIR"), "DIR")
    check_pairs(pair_set, root, "DIR")
    split = next(split for split in ("test", "val", "train") if split in pair_set.pairs)
    pairs = {pair.hazy.relative_to(root).as_posix(): pair for pair in pair_set.pairs[split]}
    comparison_sets = {
        "reference": ImageSet({name: pair.clear for name, pair in pairs.items()}),
        "inputs": ImageSet({name: pair.hazy for name, pair in pairs.items()}),
    }
    metric_specs = select_metrics(metrics or ["psnr", "ssim"], comparison_sets, clip_weights)
    dehazers = {model: dehazer.load(model) for model in models}
    methods = {model: ImageSet({}) for model in models}
    evaluation = Evaluation(metric_specs, methods, comparison_sets, short_side)
    evaluation.notes["pairs"] = f"{len(pairs)}, {'all' if split == 'train' else split} of {root}"
    evaluation.failed += map(str, pair_set.unpaired[split])

    dehazed_names = []
    for pair_index, (name, pair) in enumerate(pairs.items()):
        try:
            hazy, _ = read_pair(*pair)
        except UserError as error:
            _log.error("Failed: %s", error)
            evaluation.failed.append(name)
            continue
        for model_index, (model, dehaze) in enumerate(dehazers.items()):
            # Always PNG, so that lossy compression does not affect the scores.
            path = output_directory / f"{pair_index}-{model_index}.png"
            path.write_bytes(encode_image(DecodedImage(dehaze(hazy))))
            methods[model].paths[name] = path
        dehazed_names.append(name)
    return score_images(evaluation, dehazed_names)
