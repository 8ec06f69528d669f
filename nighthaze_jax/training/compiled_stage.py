"""A stage's pure functions, jitted over a mesh."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nighthaze_jax.input_pipeline.loader import Batch
from nighthaze_jax.training.sharding import (
    AnyMesh,
    get_batch_sharding,
    get_replicated_sharding,
    infer_fsdp_shardings,
    make_global_batch,
    shard_tree,
)
from nighthaze_jax.training.stage import Metrics, PyTree, Stage, Validation

VALIDATION_SEED = 0  # Independent of config.seed, so that runs are comparable.
GRID_EXAMPLE_COUNT = 8
_INIT, _TRAIN, _VALIDATE = range(3)


class TrainState(NamedTuple):
    """The checkpointed state. Its field names are part of the checkpoint format.

    Attributes:
        step: The number of completed steps, an int32 scalar.
        learner: The stage's state, as returned by `Stage.init`.
    """

    step: jax.Array
    learner: PyTree


class CompiledStage:
    """Derives shapes and shardings without allocating, so it also works on an abstract mesh.

    Attributes:
        state_shapes: A `TrainState` of `jax.ShapeDtypeStruct`s with their shardings.
        step: Maps (state, frozen, batch) to (state, metrics), and donates the state.
        validate: Maps (state, frozen, batch, offset of its first example) to a `Validation`.
    """

    def __init__(self, stage: Stage, mesh: AnyMesh) -> None:
        self._stage, self._mesh = stage, mesh
        self.batch_sharding = get_batch_sharding(mesh)
        self.replicated_sharding = get_replicated_sharding(mesh)

        shapes = jax.eval_shape(self._init_state, None)
        state_shardings = infer_fsdp_shardings(mesh, shapes)
        self.state_shapes = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            shapes,
            state_shardings,
        )
        input_shardings = (state_shardings, self.replicated_sharding, self.batch_sharding)
        # Initialization runs once, so optimizing its RNG kernels would cost more than it saves.
        init_options = {"xla_backend_optimization_level": 0}
        self._jitted_init = jax.jit(
            self._init_state, out_shardings=state_shardings, compiler_options=init_options
        )
        self.step = jax.jit(
            stage.execution.with_matmul_precision(self._apply_step),
            in_shardings=input_shardings,
            out_shardings=(state_shardings, self.replicated_sharding),
            donate_argnums=0,
            compiler_options=stage.compiler_options,
        )
        self.validate = jax.jit(
            stage.execution.with_matmul_precision(self._validate_batch),
            in_shardings=(*input_shardings, None),
            out_shardings=self.replicated_sharding,
        )

    def init(self, initial_params: PyTree) -> TrainState:
        """Returns the sharded initial state, given the result of `Stage.load_start`."""
        return self._jitted_init(
            shard_tree(initial_params, infer_fsdp_shardings(self._mesh, initial_params))
        )

    def shard_batch(self, state: TrainState, local_batch: Batch, step: int) -> Batch:
        """Applies `Stage.prepare` to this host's examples, and returns the global batch."""
        prepared = self._stage.prepare(state.learner, local_batch, step)
        return make_global_batch(self.batch_sharding, prepared)

    def _init_state(self, initial_params: PyTree) -> TrainState:
        key = _derive_key(self._stage.config.seed, _INIT, 0)
        return TrainState(jnp.zeros((), jnp.int32), self._stage.init(key, initial_params))

    def _apply_step(
        self, state: TrainState, frozen: PyTree, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        key = get_step_key(self._stage.config.seed, state.step)
        learner, metrics = self._stage.step(state.learner, frozen, batch, key, state.step)
        checked_values = [
            value for name, value in metrics.items() if name.endswith(("loss", "grad_norm"))
        ]
        is_finite = jnp.isfinite(jnp.stack(checked_values)).all()
        learner = optax.tree.where(is_finite, learner, state.learner)
        return TrainState(state.step + 1, learner), metrics | {"skipped": ~is_finite}

    def _validate_batch(
        self, state: TrainState, frozen: PyTree, batch: Batch, offset: int
    ) -> Validation:
        """`offset` is the index of the batch's first example in the validation set."""
        example_indices = offset + jnp.arange(self._stage.config.batch_size)
        keys = jax.vmap(lambda index: _derive_key(VALIDATION_SEED, _VALIDATE, index))(
            example_indices
        )
        metrics, images = self._stage.validate(state.learner, frozen, batch, keys)
        return Validation(metrics, [row[:GRID_EXAMPLE_COUNT] for row in images])


def get_step_key(seed: int, step: int | jax.Array) -> jax.Array:
    """Returns the random key that `Stage.step` receives at `step`."""
    return _derive_key(seed, _TRAIN, step)


def _derive_key(seed: int, stream_id: int, count: int | jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), stream_id), count)
