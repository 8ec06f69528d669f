"""The no-reference image quality metrics that score an update for the gate."""

import logging
from collections.abc import Callable

import jax
from jax.tree_util import Partial
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.metrics.clip_iqa import compute_clip_iqa, init_random_clip_iqa, load_clip_iqa
from nighthaze_jax.metrics.haze import compute_contrast

# Maps images [n, h, w, 3] in [0, 1] to scores [n]. Higher is better.
GateMetric = Callable[[jax.Array], jax.Array]

_log = logging.getLogger(__name__)


def load_gate_metric(config: ConfigDict, custom_metric: GateMetric | None) -> Partial:
    """Returns `custom_metric` if given, or else the metric that the gate's `config` names.

    A `Partial` is a pytree, so its weights are arguments of the jitted step instead of constants.
    """
    if custom_metric is not None:
        return custom_metric if isinstance(custom_metric, Partial) else Partial(custom_metric)
    if config.metric == "contrast":
        _log.info("Gate: RMS contrast, which needs no download, replaces CLIP-IQA.")
        return Partial(compute_contrast)
    if config.metric != "clipiqa":
        raise UserError(f"gate.metric must be clipiqa or contrast, got {config.metric!r}.")
    remedy = (
        "set --config.gate.clip_weights to a directory that contains them, or set "
        "--config.gate.metric=contrast"
    )
    return Partial(compute_clip_iqa, load_clip_iqa(config.clip_weights, remedy))


def get_abstract_gate_metric(config: ConfigDict) -> Partial:
    """Returns the metric that the gate's `config` names, with `jax.ShapeDtypeStruct` weights."""
    if config.metric == "contrast":
        return Partial(compute_contrast)
    return Partial(compute_clip_iqa, jax.eval_shape(init_random_clip_iqa))
