"""argparse types for paths. `pathlib.Path` would turn `gs://bucket` into the local `gs:/bucket`."""

import argparse
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.paths import is_gcs_path, parse_path


def add_overwrite_report_argument(parser: argparse.ArgumentParser) -> None:
    """Declares the `--overwrite` flag that `check_report_path` reads."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace FILE even if it is not an earlier report"
    )


def parse_path_argument(argument: str) -> Path:
    """Returns `argument` as a local or a GCS path."""
    try:
        return parse_path(argument)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse_local_path_argument(argument: str) -> Path:
    """Returns `argument` as a local path, and rejects a `gs://` URL."""
    if is_gcs_path(argument):
        raise argparse.ArgumentTypeError(
            f"must be a local path, got {argument}; transfer the files with `gcloud storage cp`."
        )
    return Path(argument)
