"""Pre-trained weights by Hugging Face name or local path."""

import itertools
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from nighthaze_jax.errors import UserError
from nighthaze_jax.runtime.paths import is_gcs_path, parse_path


def fetch_weights(source: str, file_names: tuple[str, ...], remedy: str) -> Path:
    """Returns the path of a weights file, and downloads it if no candidate is cached.

    Args:
        source: A local or GCS file or directory, or a hub repository name.
        file_names: The candidate files in a directory or repository, in order of preference.
        remedy: The advice that ends the error message.

    Raises:
        UserError: `source` has none of `file_names`, or the hub is unreachable.
    """
    source_path = parse_path(source)
    if source_path.is_file():
        return source_path
    reason = f"it has no {' or '.join(file_names)}"
    if source_path.is_dir() or is_gcs_path(source_path):
        for name in file_names:
            if (source_path / name).is_file():
                return source_path / name
    else:
        # Look up every name in the cache first: a request can block on a node with no network.
        for locate_file, name in itertools.product(
            (huggingface_hub.try_to_load_from_cache, huggingface_hub.hf_hub_download), file_names
        ):
            try:
                if isinstance(path := locate_file(source, name), str):
                    return Path(path)
            except (EntryNotFoundError, OSError, ValueError, RuntimeError) as error:
                reason = f"it is not a local path, and the hub raised {type(error).__name__}"
    raise UserError(f"cannot get the weights {source!r}: {reason}; {remedy}.")
