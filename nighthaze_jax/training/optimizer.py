"""The optimizer and its schedule, and gradient accumulation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.training.stage import Metrics, PyTree


class Optimizer:
    """Adam or Muon with gradient clipping, linear warm-up and optional cosine decay.

    The schedule reads the loop's step. Optax's own count would stall under rejected updates.
    """

    def __init__(self, config: ConfigDict, steps: int) -> None:
        if config.decay not in ("cosine", "none"):
            raise UserError(f"optimizer.decay is {config.decay!r}; use cosine or none.")
        if config.name not in ("adam", "muon"):
            raise UserError(f"optimizer.name is {config.name!r}; use adam or muon.")
        for name in ("b1", "b2"):
            if config[name] >= 1:  # Adam's bias correction would divide by zero.
                raise UserError(f"optimizer.{name} is {config[name]}; it must be less than 1.")
        self._transformation = optax.scale_by_adam(config.b1, config.b2)
        if config.name == "muon":
            self._transformation = _scale_by_muon(config.b1, config.b2)
        self._clip_norm = config.clip_norm
        peak_rate, warmup_steps = config.learning_rate, int(config.warmup_fraction * steps)
        self.schedule = optax.warmup_cosine_decay_schedule(
            init_value=peak_rate / (warmup_steps + 1),
            peak_value=peak_rate,
            warmup_steps=warmup_steps,
            decay_steps=max(steps, warmup_steps + 1),
            end_value=0.0 if config.decay == "cosine" else peak_rate,
        )

    def init(self, params: PyTree) -> optax.OptState:
        """Returns the initial optimizer state."""
        return self._transformation.init(params)

    def update(
        self, params: PyTree, opt_state: optax.OptState, grads: PyTree, step: jax.Array
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        """Returns the new parameters and state, and the metrics `grad_norm` and `learning_rate`."""
        grad_norm, learning_rate = optax.tree.norm(grads), jnp.asarray(self.schedule(step))
        if self._clip_norm:
            grads = optax.tree.scale(jnp.minimum(1, self._clip_norm / grad_norm), grads)
        updates, opt_state = self._transformation.update(grads, opt_state, params)
        params = optax.tree.add_scale(params, -learning_rate, updates)
        return params, opt_state, {"grad_norm": grad_norm, "learning_rate": learning_rate}


def _scale_by_muon(b1: float, b2: float) -> optax.GradientTransformation:
    """Muon for kernels, scaled to the RMS of Adam's updates, and Adam for other parameters."""

    def get_dimension_numbers(param: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if param.ndim < 2 or min(param.size // param.shape[-1], param.shape[-1]) < 16:
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(param.ndim - 1)), param.ndim - 1)

    return optax.contrib.muon(
        learning_rate=-1.0,  # Cancels optax's negation. `update` applies the learning rate.
        beta=b1,
        adam_b1=b1,
        adam_b2=b2,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(get_dimension_numbers, params),
    )


def average_over_microbatches(
    function: Callable[[PyTree], PyTree], batch: PyTree, microbatch_count: int
) -> PyTree:
    """Returns the mean of `function` over equal microbatches, which run sequentially.

    Args:
        function: Maps a microbatch to a tree of arrays.
        batch: A tree of arrays [batch_size, ...].
        microbatch_count: A divisor of `batch_size`.
    """
    if microbatch_count == 1:
        return function(batch)
    # Microbatches are strided, so that each stays sharded over all devices.
    microbatches = jax.tree.map(
        lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch
    )
    jitted = jax.jit(function)  # Traced once, for its shapes and for the scan.
    zeros = optax.tree.zeros_like(jitted.eval_shape(jax.tree.map(lambda x: x[0], microbatches)))
    total, _ = jax.lax.scan(
        lambda accumulated, x: (optax.tree.add(accumulated, jitted(x)), None), zeros, microbatches
    )
    return optax.tree.scale(1 / microbatch_count, total)
