"""Opening a run: load its inputs, lock and check the workdir, and restore or create the state."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.compile_cache import enable_compile_cache
from nighthaze_jax.training.checkpoints import Checkpoints, PendingMetrics
from nighthaze_jax.training.compiled_stage import CompiledStage, TrainState
from nighthaze_jax.training.locking import lock_workdir
from nighthaze_jax.training.multihost import run_on_all_hosts, run_on_primary_host
from nighthaze_jax.training.sharding import get_local_batch_indices, make_mesh, shard_tree
from nighthaze_jax.training.stage import PyTree, Stage, Streams
from nighthaze_jax.training.workdir import (
    check_has_no_model,
    check_same_run,
    check_workdir_is_shared,
    describe_run,
    write_record,
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunContext:
    """Everything that stays constant during a run.

    Attributes:
        frozen: The result of `Stage.load_frozen`, replicated over the mesh.
        batch_indices: The indices in each batch that this host reads.
    """

    stage: Stage
    compiled: CompiledStage
    streams: Streams
    frozen: PyTree
    batch_indices: list[int]
    workdir: Path
    checkpoints: Checkpoints


@contextlib.contextmanager
def open_run(
    stage: Stage, workdir: Path
) -> Iterator[tuple[RunContext, TrainState, PendingMetrics]]:
    """Holds the lock on `workdir`, and on exit waits for the last checkpoint.

    Yields:
        The context, the newest valid checkpoint's state or else the initial state, and the metrics
        of the steps since the last log line.
    """
    config = stage.config
    mesh = make_mesh(config)
    # Invalid data or weights must fail before anything is written.
    streams = run_on_all_hosts(stage.load_streams)
    record = describe_run(config, {name: repr(x.source) for name, x in streams.train.items()})
    frozen = run_on_primary_host(stage.load_frozen)

    with contextlib.ExitStack() as stack:
        run_on_primary_host(lambda: stack.enter_context(lock_workdir(workdir)))
        check_workdir_is_shared(workdir, record)
        run_on_primary_host(lambda: check_same_run(workdir, record))
        checkpoints = stack.enter_context(Checkpoints(workdir / "checkpoints"))
        if (latest_step := max(checkpoints.steps, default=0)) > config.steps:
            raise UserError(
                f"{workdir} is at step {latest_step}, past steps={config.steps}; raise steps or "
                "change --workdir."
            )
        if not latest_step:
            run_on_primary_host(lambda: check_has_no_model(workdir))
        initial_params = None if latest_step else run_on_primary_host(stage.load_start)
        run_on_primary_host(lambda: write_record(workdir, record))

        enable_compile_cache()
        compiled = CompiledStage(stage, mesh)
        if latest_step:
            state, pending_metrics = checkpoints.restore_latest(compiled.state_shapes)
            _log.info("Resuming from step %d of %d.", int(state.step), config.steps)
        else:
            state, pending_metrics = compiled.init(initial_params), []
        del initial_params  # This frame lives as long as the run.

        frozen = shard_tree(frozen, compiled.replicated_sharding)
        indices = get_local_batch_indices(compiled.batch_sharding, config.batch_size)
        context = RunContext(stage, compiled, streams, frozen, indices, workdir, checkpoints)
        yield context, state, pending_metrics
