"""NightHaze's Table 2: the effect of `augment.severe_fraction` on a prior's scores on real haze."""

import copy
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.evaluation.metric_registry import select_metrics
from nighthaze_jax.evaluation.scoring import Evaluation, evaluate_directories
from nighthaze_jax.inference.batch_runner import BatchRunner
from nighthaze_jax.inference.manifest import OutputManifest
from nighthaze_jax.inference.output_paths import resolve_output_paths
from nighthaze_jax.input_pipeline.layouts.file_discovery import require_images
from nighthaze_jax.run import train


def run_severity_sweep(
    config: ConfigDict,
    percents: Sequence[int],
    hazy_directory: Path,
    output_directory: Path,
    metrics: list[str] | None = None,
    short_side: int | None = None,
    clip_weights: str | None = None,
) -> Evaluation:
    """Trains or resumes one prior per percentage, and scores its outputs.

    Args:
        config: The prior's config.
        percents: The percentages of severe samples, each in [0, 100].
        hazy_directory: The images to dehaze and score.
        output_directory: Receives the images in `N-percent` and the workdirs in `runs/N-percent`.
        metrics: The metric names; see `select_metrics`.
        short_side: If set, larger images are downscaled to it before scoring.
        clip_weights: See `select_metrics`.
    """
    if config.stage != "prior":
        raise UserError(f"only a prior has severe samples, got {config.stage}; use --config prior.")
    if config.street.share == 1:
        raise UserError(
            "only a prior that trains on Eq. 1 has severe samples; street.share must be < 1, got 1."
        )
    if output_directory.resolve().is_relative_to(hazy_directory.resolve()):
        raise UserError(
            f"-o {output_directory} must be outside {hazy_directory}; otherwise the runs' sample "
            "images would be scored."
        )
    # Report an invalid directory or metric before training starts.
    require_images(hazy_directory, "HAZY")
    select_metrics(metrics, {"inputs"}, clip_weights)

    manifest = OutputManifest()
    directories = [output_directory / f"{percent}-percent" for percent in percents]
    for percent, directory in zip(percents, directories, strict=True):
        sources = resolve_output_paths([hazy_directory], directory, manifest)
        run_config = copy.deepcopy(config)
        run_config.augment.severe_fraction = percent / 100
        workdir = train(run_config, output_directory / "runs" / directory.name)
        if failure_count := BatchRunner(workdir, manifest).process_files(sources)["failed"]:
            raise UserError(
                f"{failure_count} images failed, as logged above; repair or remove them, and run "
                "the same command to resume."
            )
    evaluation = evaluate_directories(
        directories, None, hazy_directory, metrics, short_side, clip_weights
    )
    evaluation.methods = {Path(path).name: images for path, images in evaluation.methods.items()}
    return evaluation
