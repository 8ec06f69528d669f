"""Metrics that pyiqa computes. Its license is non-commercial, so it is an optional extra."""

from collections.abc import Callable

import numpy as np

from nighthaze_jax.errors import UserError

PAPER_METRICS = ("musiq", "tres", "hyperiqa", "maniqa")


def make_pyiqa_scorer(name: str) -> tuple[Callable[[np.ndarray], float], str]:
    """Returns a function that scores one RGB image [h, w, 3] in [0, 1], and its description."""
    try:
        import pyiqa
        import torch
    except ImportError as error:
        raise UserError(f"{name} needs pyiqa; install the `iqa` extra ({error}).") from error
    if name not in pyiqa.list_models(metric_mode="NR"):
        raise UserError(f"pyiqa does not list {name!r} as a no-reference metric; see `pyiqa -ls`.")
    try:
        metric = pyiqa.create_metric(name)
    except OSError as error:
        raise UserError(f"pyiqa cannot fetch the weights of {name}: {error}") from error

    def score_image(image: np.ndarray) -> float:
        return float(metric(torch.tensor(image).permute(2, 0, 1)[None]))

    direction = "lower" if metric.lower_better else "higher"
    return score_image, f"pyiqa {pyiqa.__version__} {name}, default weights; {direction} is better"
