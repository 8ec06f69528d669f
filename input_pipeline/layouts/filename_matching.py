"""Matches files across directories by relative name. The listing order is never used."""

import collections
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.file_discovery import require_images


def list_images_by_name(root: Path, field: str) -> dict[str, Path]:
    """Returns the images under `root` by relative name. Errors name `field`."""
    return index_paths_by_name(require_images(root, field), root.expanduser())


def index_paths_by_name(paths: Sequence[Path], root: Path) -> dict[str, Path]:
    """Returns `paths` by POSIX name relative to `root`, or to its parent if `root` is a file."""
    depth = len(root.parts) - (not root.is_dir())
    return {"/".join(path.parts[depth:]): path for path in paths}


def match_files_by_name(names: Collection[str], root: Path, field: str) -> dict[str, Path]:
    """Returns the matching image under `root` for every name, or raises a `UserError`."""
    matches = find_matching_files(names, list_images_by_name(root, field), field)
    if unmatched := [name for name in names if name not in matches]:
        raise UserError(
            f"{field}: {root} has no match for {format_truncated_list(unmatched)}; images are "
            "paired by name, so add or rename them."
        )
    return matches


def find_matching_files[File](
    names: Collection[str], files: Mapping[str, File], field: str
) -> dict[str, File]:
    """Maps each name to the file with that name, or else with the same `normalize_stem`.

    Names without a match are omitted. An ambiguous match raises a `UserError` that names `field`.
    """
    files_by_stem = collections.defaultdict(list)
    for name, file in files.items():
        files_by_stem[normalize_stem(name)].append(file)

    matches = {}
    for name in names:
        candidates = [files[name]] if name in files else files_by_stem[normalize_stem(name)]
        if len(candidates) > 1:
            raise UserError(
                f"{field}: both {candidates[0]} and {candidates[1]} match {name}; remove one."
            )
        if candidates:
            matches[name] = candidates[0]
    return matches


def format_truncated_list(names: Sequence[object], limit: int = 10) -> str:
    """Joins the first `limit` names with commas, and appends the count of the others."""
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(str, names[:limit])) + suffix


def normalize_stem(name: str) -> str:
    """Returns `name` without its suffix, in Unicode NFC and case-folded."""
    return unicodedata.normalize("NFC", str(Path(name).with_suffix(""))).casefold()
