"""The metrics of `nighthaze evaluate`, by name."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from nighthaze_jax.errors import UserError
from nighthaze_jax.metrics.full_reference import compute_psnr, compute_ssim
from nighthaze_jax.metrics.haze import (
    compute_contrast,
    compute_dark_channel,
    compute_edge_strength,
    compute_highlight_brightness,
)
from nighthaze_jax.metrics.pyiqa_adapter import PAPER_METRICS, make_pyiqa_scorer


class MetricSpec(NamedTuple):
    """A per-image metric.

    Attributes:
        function: Maps float RGB [h, w, 3] in [0, 1] to a score, or to None where it is undefined.
        description: The definition that reports state in their protocol.
        comparison_role: `reference` or `inputs`, if `function` takes the matching image of that
            set as its second argument.
    """

    function: Callable[..., float | None]
    description: str
    comparison_role: str | None = None

    @property
    def lower_is_better(self) -> bool:
        """Whether a lower score means a better image."""
        return self.description.endswith("lower is better")


_ANALYTIC_METRICS = {
    "psnr": MetricSpec(compute_psnr, "dB over all three channels, at most 100", "reference"),
    "ssim": MetricSpec(compute_ssim, "11x11 Gaussian of sigma 1.5, mean of channels", "reference"),
    "contrast": MetricSpec(
        compute_contrast, "RMS contrast: standard deviation of the grayscale image"
    ),
    "dark_channel": MetricSpec(compute_dark_channel, "mean 15x15 dark channel; lower is better"),
    "edges": MetricSpec(
        compute_edge_strength, "mean gradient magnitude of the grayscale image at sigma 1"
    ),
    "lamps": MetricSpec(
        compute_highlight_brightness, "brightest channel where the input is over 0.95", "inputs"
    ),
}


def select_metrics(
    names: list[str] | None, available_roles: Collection[str], clip_weights: str | None
) -> dict[str, MetricSpec]:
    """Returns metrics by name, and loads the weights of learned ones.

    Args:
        names: The metric names. The default is `clipiqa` and all applicable analytic metrics.
        available_roles: The comparison sets that exist, of `reference` and `inputs`.
        clip_weights: The file or directory of CLIP RN50. The default is the model hub.
    """
    applicable_names = [
        name
        for name, metric in _ANALYTIC_METRICS.items()
        if metric.comparison_role in (None, *available_roles)
    ]
    names = names or ["clipiqa", *applicable_names]
    valid_names = ("clipiqa", *_ANALYTIC_METRICS, *PAPER_METRICS)
    for name in names:
        if name not in valid_names and not name.startswith("pyiqa:"):
            raise UserError(f"unknown metric {name!r}; use {', '.join(valid_names)} or pyiqa:NAME.")
        if name in _ANALYTIC_METRICS and name not in applicable_names:
            role = _ANALYTIC_METRICS[name].comparison_role
            raise UserError(f"{name} compares two images; add --{role} DIR.")
    return {
        name: _ANALYTIC_METRICS.get(name) or _load_learned_metric(name, clip_weights)
        for name in names
    }


def _load_learned_metric(name: str, clip_weights: str | None) -> MetricSpec:
    if name != "clipiqa":
        return MetricSpec(*make_pyiqa_scorer(name.removeprefix("pyiqa:")))
    # Only this metric needs JAX, whose import would dominate the run time of the analytic ones.
    from nighthaze_jax.metrics.clip_iqa import load_clip_iqa, make_clip_iqa_scorer
    from nighthaze_jax.runtime.compile_cache import enable_compile_cache
    from nighthaze_jax.weights.convert.clip import CLIP_HUB_NAME

    enable_compile_cache()
    source = clip_weights or CLIP_HUB_NAME
    weights = load_clip_iqa(source, "give --clip-weights, or omit clipiqa from --metrics")
    return MetricSpec(make_clip_iqa_scorer(weights), f"five prompt pairs, CLIP RN50 from {source}")
