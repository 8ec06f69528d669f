"""Errors that the user can fix, and how commands report them."""

import contextlib
import logging
import sys
from collections.abc import Iterator


class UserError(ValueError):
    """Invalid input or settings. The message is one line that names the cause and the fix."""


class StorageError(Exception):
    """A GCS `operation` failed for `reason`, after any retries of the client library.

    It is neither an `OSError` nor a `ValueError`, so that no handler for a missing or corrupt file
    catches it.
    """

    def __init__(self, operation: str, reason: str) -> None:
        super().__init__(operation, reason)
        self.operation, self.reason = operation, reason

    def __str__(self) -> str:
        return (
            f"GCS request failed ({self.operation}: {self.reason}); check the connection and the "
            "credentials, then run the same command again."
        )


@contextlib.contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Sends the package's log to stdout, and exits with a one-line message on an expected error."""
    logger = logging.getLogger("nighthaze_jax")
    handler = logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    except (UserError, StorageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
