"""Turns SIGINT and SIGTERM into a request to save and stop, at the same step on all hosts."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def handle_stop_signals() -> Iterator[Callable[[int], bool]]:
    """Yields a function that tells whether to stop after a step. A second signal is not caught."""
    is_distributed, stop_requested = jax.distributed.is_initialized(), threading.Event()
    # JAX's distributed runtime catches SIGTERM itself, and finds a step that all hosts can reach.
    handled_signals = [signal.SIGINT] if is_distributed else [signal.SIGINT, signal.SIGTERM]
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in handled_signals
        if on_main_thread
    }

    def request_stop(signal_number: int, _: object) -> None:
        signal.signal(signal_number, previous_handlers[signal.Signals(signal_number)])
        if is_distributed:
            signal.raise_signal(signal.SIGTERM)
        else:
            stop_requested.set()

    for signal_number in previous_handlers:
        signal.signal(signal_number, request_stop)
    try:
        yield (
            lambda step: (
                stop_requested.is_set() or multihost_utils.reached_preemption_sync_point(step)
            )
        )
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
