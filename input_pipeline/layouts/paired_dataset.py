"""The directory layouts of paired data sets, such as NH-HAZE, O-HAZE, SMOKE and RESIDE."""

import collections
import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.filename_matching import (
    format_truncated_list,
    normalize_stem,
)

_ROLE_BY_KEYWORD = {
    **dict.fromkeys(("hazy", "haze", "foggy", "fog", "input"), "hazy"),
    **dict.fromkeys(("gt", "clear", "clean", "target"), "clear"),
}
_SPLIT_BY_DIRECTORY = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "sots"), "test"),  # SOTS is RESIDE's test set.
}
_IGNORED_DIRECTORIES = {"trans", "depth"}  # RESIDE's transmission and depth maps.
_ROLE_SUFFIX = re.compile(rf"(.+)[_-]({'|'.join(_ROLE_BY_KEYWORD)})")
_RESIDE_PARAMETER = re.compile(r"_[\d.]+$")
# NH-HAZE, Dense-HAZE and O-HAZE have no split directories: the last five scene numbers are the
# test split, and the five before them the validation split.
_SCENE_COUNT_BY_PATTERN = {re.compile(r"(\d+)_hazy"): 55, re.compile(r"(\d+)_outdoor_hazy"): 45}

_log = logging.getLogger(__name__)


class Pair(NamedTuple):
    """A hazy image and its clear reference."""

    hazy: Path
    clear: Path


@dataclasses.dataclass
class PairSet:
    """Pairs and unpaired images by split: `train` (the default), `val` or `test`."""

    pairs: dict[str, list[Pair]]
    unpaired: dict[str, list[Path]]


def find_pairs(images: Mapping[str, Path], field: str) -> PairSet:
    """Pairs images by keywords, such as `hazy` and `GT`, in their directory and file names.

    Args:
        images: The paths by their names relative to the root directory.
        field: The config field or flag to name in errors.
    """
    names = {path: PurePosixPath(normalize_stem(name)) for name, path in images.items()}
    parsed_names = {
        path: _parse_role_and_scene(name)
        for path, name in names.items()
        if _IGNORED_DIRECTORIES.isdisjoint(name.parent.parts)
    }
    references: dict[str, Path] = {}
    for path, (role, scene) in parsed_names.items():
        if role == "clear" and references.setdefault(scene, path) != path:
            raise UserError(
                f"{field}: {references[scene]} and {path} are references for the same scene; "
                "remove one."
            )

    pair_set = PairSet(collections.defaultdict(list), collections.defaultdict(list))
    splits = _assign_splits(names)
    paired_paths = set()
    for path, (role, scene) in parsed_names.items():
        if role == "hazy" and (reference := _find_reference(scene, references)):
            pair_set.pairs[splits[path]].append(Pair(path, reference))
            paired_paths |= {path, reference}
    for path in parsed_names:
        if path not in paired_paths:
            pair_set.unpaired[splits[path]].append(path)
    return pair_set


def check_pairs(pair_set: PairSet, root: Path, field: str) -> None:
    """Logs a warning for unpaired images, and raises a `UserError` if there are no pairs."""
    unpaired = format_truncated_list(
        [path for paths in pair_set.unpaired.values() for path in paths]
    )
    if not pair_set.pairs:
        raise UserError(
            f"{field}: no pairs in {root}; give the directory that contains both hazy/NAME and "
            f"GT/NAME, or NAME_hazy and NAME_GT. Unpaired images: {unpaired}."
        )
    if unpaired:
        _log.warning("%s: skipping unpaired images: %s.", field, unpaired)


def get_split_name(name: PurePosixPath) -> str | None:
    """Returns the split of the innermost split directory in `name`, or None if it has none."""
    splits = (_SPLIT_BY_DIRECTORY.get(each.casefold()) for each in reversed(name.parent.parts))
    return next(filter(None, splits), None)


def _parse_role_and_scene(name: PurePosixPath) -> tuple[str | None, str]:
    """Returns the role (`hazy`, `clear` or None), and `name` without its role keywords."""
    directories, stem, keyword = list(name.parent.parts), name.name, ""
    if indices := [i for i, directory in enumerate(directories) if directory in _ROLE_BY_KEYWORD]:
        keyword = directories.pop(indices[-1])
    if match := _ROLE_SUFFIX.fullmatch(stem):
        stem = match[1]
        # In some repackaged data sets, the reference of `input/01_hazy` is `GT/01_hazy`.
        if _ROLE_BY_KEYWORD.get(name.parent.name) != "clear":
            keyword = match[2]
    return _ROLE_BY_KEYWORD.get(keyword), "/".join([*directories, stem])


def _find_reference(scene: str, references: Mapping[str, Path]) -> Path | None:
    # RESIDE has several hazy images per scene, each with up to two parameters after the name.
    for _ in range(3):
        if scene in references:
            return references[scene]
        scene = _RESIDE_PARAMETER.sub("", scene)
    return None


def _assign_splits(names: Mapping[Path, PurePosixPath]) -> dict[Path, str]:
    splits = {path: get_split_name(name) for path, name in names.items()}
    for pattern, scene_count in _SCENE_COUNT_BY_PATTERN.items():
        scene_numbers = {
            path: int(match[1])
            for path, name in names.items()
            if not splits[path] and (match := pattern.fullmatch(name.name))
        }
        if max(scene_numbers.values(), default=0) > scene_count:
            continue  # A custom data set with the benchmark's naming scheme.
        for path, scene_number in scene_numbers.items():
            if scene_number > scene_count - 5:
                splits[path] = "test"
            elif scene_number > scene_count - 10:
                splits[path] = "val"
    return {path: split or "train" for path, split in splits.items()}
