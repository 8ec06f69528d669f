"""Aggregates step metrics into log lines and a progress bar."""

import logging
import math
import statistics
import time
from pathlib import Path
from typing import Any, Self

import jax
import tqdm
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.platforms import detect_platform
from nighthaze_jax.training.checkpoints import PendingMetrics
from nighthaze_jax.training.logs import LogFiles
from nighthaze_jax.training.multihost import is_primary_host
from nighthaze_jax.training.stage import Metrics

_NOT_PRINTED = ("grad_norm", "learning_rate", "skipped")
_MAX_CONSECUTIVE_SKIPS = 10

_log = logging.getLogger(__name__)


class Reporter:
    """Queues each step's metrics without blocking, and logs their means."""

    def __init__(
        self, workdir: Path, config: ConfigDict, step: int, pending_metrics: PendingMetrics
    ) -> None:
        self._batch_size, self._steps = config.batch_size, config.steps
        self._pending_metrics, self._consecutive_skips = pending_metrics, 0
        self._in_flight: list[dict[str, Any]] = []
        self._displayed_count = 0  # Of the steps in flight, by the progress bar.
        self._timed_steps, self._timed_seconds, self._timer_start = 0, 0.0, time.perf_counter()
        self._files = LogFiles(workdir, step) if is_primary_host() else None
        disable_bar = None if is_primary_host() else True
        self._progress_bar = tqdm.tqdm(
            total=config.steps, initial=step, unit="step", disable=disable_bar
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress_bar.close()
        if self._files:
            self._files.close()

    def upload_logs(self) -> None:
        """Uploads the log files if the workdir is in GCS. Raises `StorageError` on failure."""
        if self._files:
            self._files.upload_files()

    def add_metrics(self, metrics: Metrics) -> None:
        """Queues the metrics of a step that may still be running."""
        if not detect_platform().is_accelerator:
            # On a CPU, queueing more steps gains nothing and delays Ctrl-C by minutes.
            jax.block_until_ready(self._in_flight[-1:])
        self._in_flight.append(metrics)
        finished_count = sum(step["loss"].is_ready() for step in self._in_flight)
        self._progress_bar.update(finished_count - self._displayed_count)
        self._displayed_count = finished_count

    def reset_timer(self) -> None:
        """Excludes the time since `fetch_pending_metrics` from `images_per_second`."""
        self._timer_start = time.perf_counter()

    def fetch_pending_metrics(self, step: int) -> PendingMetrics:
        """Waits for the queued steps up to `step`, and returns all metrics since the last line.

        Raises:
            UserError: Too many consecutive steps had a loss or gradient that was not finite.
        """
        fetched = jax.device_get(self._in_flight)
        self._timed_steps += len(fetched)
        self._timed_seconds += time.perf_counter() - self._timer_start
        self._progress_bar.update(len(fetched) - self._displayed_count)
        self._in_flight, self._displayed_count = [], 0
        for metrics_step, metrics in enumerate(fetched, step - len(fetched) + 1):
            self._pending_metrics.append({name: float(value) for name, value in metrics.items()})
            self._consecutive_skips = self._consecutive_skips + 1 if metrics["skipped"] else 0
            if self._consecutive_skips == min(_MAX_CONSECUTIVE_SKIPS, self._steps):
                raise UserError(
                    f"the loss or its gradient was not finite in {self._consecutive_skips} steps "
                    f"in a row, up to step {metrics_step}, so training stops without saving them; "
                    "lower optimizer.learning_rate, in a new --workdir."
                )
        return self._pending_metrics

    def write_log_line(self, step: int, val_metrics: dict[str, float], warnings: list[str]) -> None:
        """Logs the means of the fetched metrics, with `val_metrics` and any `warnings`."""
        pending_metrics = self._pending_metrics
        steps_per_second = self._timed_steps / self._timed_seconds
        columns = {
            name: [s[name] for s in pending_metrics if name in s] for name in pending_metrics[-1]
        }
        line = {name: _compute_finite_mean(values) for name, values in columns.items()}
        line["skipped"] = skipped = int(sum(columns["skipped"]))
        line["images_per_second"] = steps_per_second * self._batch_size
        line |= {f"val/{name}": value for name, value in val_metrics.items()}
        self._pending_metrics, self._timed_steps, self._timed_seconds = [], 0, 0.0
        if not self._files:
            return
        self._files.write_metrics(step, line)

        if skipped:
            warnings = [*warnings, f"Skipped {skipped} steps with a non-finite loss or gradient."]
        formatted = (
            f"{name} {line[name]:.4f}, " for name in columns if not name.endswith(_NOT_PRINTED)
        )
        status = f"{''.join(formatted)}{line['images_per_second']:.1f} images/s"
        self._progress_bar.set_postfix_str(status)
        if val_metrics or self._progress_bar.disable:  # The bar is disabled without a terminal.
            remaining = tqdm.tqdm.format_interval((self._steps - step) / steps_per_second)
            scores = "".join(f", val/{name} {value:.4g}" for name, value in val_metrics.items())
            with self._progress_bar.external_write_mode():
                _log.info("step %d/%d: %s, %s left%s", step, self._steps, status, remaining, scores)
        for warning in warnings:
            with self._progress_bar.external_write_mode():
                _log.warning("%s", warning)


def _compute_finite_mean(values: list[float]) -> float:
    finite = list(filter(math.isfinite, values))
    return statistics.fmean(finite) if finite else math.nan
