"""The training loop that every stage runs in."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path

from nighthaze_jax.config.loading import has_data
from nighthaze_jax.errors import StorageError
from nighthaze_jax.input_pipeline.loader import make_batch_dataset, prefetch_batches
from nighthaze_jax.training.checkpoints import PendingMetrics
from nighthaze_jax.training.compiled_stage import TrainState
from nighthaze_jax.training.multihost import (
    gather_to_primary_host,
    run_on_all_hosts,
    run_on_primary_host,
)
from nighthaze_jax.training.preemption import handle_stop_signals
from nighthaze_jax.training.reporting import Reporter
from nighthaze_jax.training.run_context import RunContext, open_run
from nighthaze_jax.training.stage import Stage
from nighthaze_jax.training.validation import run_validation
from nighthaze_jax.weights.model_file import save_model

_log = logging.getLogger(__name__)


def run_stage(stage: Stage, workdir: Path) -> None:
    """Trains to `config.steps` from the latest checkpoint, if any, and exports the models.

    Raises:
        KeyboardInterrupt: A signal stopped the run. Its checkpoint and models are saved.
    """
    config = stage.config
    with open_run(stage, workdir) as (context, state, pending_metrics):
        state = _run_steps(context, state, pending_metrics)
        # A model without a checkpoint would make `open_run` refuse the restart after a kill.
        context.checkpoints.wait_for_save()
        _export_models(context, state)

    if int(state.step) < config.steps:
        _log.info("Stopped and saved at step %d. The same command resumes.", int(state.step))
        raise KeyboardInterrupt
    _log.info("Sample images: %s", workdir / "samples")
    _log.info("To use the model: nighthaze dehaze IMAGE -o out --model %s", workdir)
    if stage.usage_flags and not has_data(config):
        command = f"python -m nighthaze_jax.main --config={config.stage} {stage.usage_flags}"
        _log.info("This run used built-in scenes. To train on your own images: %s", command)


def _run_steps(
    context: RunContext, state: TrainState, pending_metrics: PendingMetrics
) -> TrainState:
    config, compiled, initial_step = context.stage.config, context.compiled, int(state.step)
    dataset = make_batch_dataset(
        context.streams.train, config.batch_size, config.seed, context.batch_indices
    )
    local_batches = prefetch_batches(dataset[initial_step : config.steps], config.loader.threads)
    step_function = None
    with (
        contextlib.closing(local_batches),
        Reporter(context.workdir, config, initial_step, pending_metrics) as reporter,
        handle_stop_signals() as is_stop_requested,
    ):
        for step, local_batch in enumerate(local_batches, initial_step + 1):
            # Dispatch is asynchronous, so this transfer overlaps the previous steps.
            batch = compiled.shard_batch(state, local_batch, step - 1)
            if step_function is None:
                step_function = compiled.step.lower(state, context.frozen, batch).compile()
                reporter.reset_timer()
            state, metrics = step_function(state, context.frozen, batch)
            reporter.add_metrics(metrics)

            is_final = is_stop_requested(step) or step == config.steps
            should_validate = step == config.steps or step % config.val_every == 0
            should_log = should_validate or step % config.log_every == 0
            should_save = is_final or step % config.checkpoint_every == 0
            if not (should_log or should_save):
                continue
            pending_metrics = reporter.fetch_pending_metrics(step)
            context.checkpoints.check_for_errors()
            if should_log:
                val_metrics = run_validation(context, state, step) if should_validate else {}
                reporter.write_log_line(step, val_metrics, context.stage.concerns(state.learner))
            # A checkpoint ahead of the log would leave a gap in it after a kill, so a periodic
            # one is skipped if the upload fails.
            if should_save and (_flush_logs(reporter, step) or is_final):
                context.checkpoints.save_state(
                    step, state, [] if should_log else list(pending_metrics)
                )
            if is_final:
                break
            reporter.reset_timer()
    return state


def _flush_logs(reporter: Reporter, step: int) -> bool:
    """Returns, on every host, whether the workdir now contains the logs up to `step`."""
    try:
        run_on_all_hosts(reporter.upload_logs)
    except StorageError as error:
        _log.warning(
            "Cannot upload the logs at step %d (%s). Periodic checkpoints are skipped until an "
            "upload succeeds.",
            *(step, error.reason),
        )
        return False
    return True


def _export_models(context: RunContext, state: TrainState) -> None:
    for name, model in context.stage.export(state.learner).items():
        unsharded = dataclasses.replace(model, params=gather_to_primary_host(model.params))
        path = context.workdir / f"{name}.safetensors"
        run_on_primary_host(functools.partial(save_model, unsharded, path))
