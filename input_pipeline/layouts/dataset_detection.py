"""Detects whether a directory or prepared data set holds unpaired images, pairs or Cityscapes."""

from pathlib import Path

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.cityscapes import find_cityscapes
from nighthaze_jax.input_pipeline.layouts.file_discovery import require_images
from nighthaze_jax.input_pipeline.layouts.filename_matching import (
    index_paths_by_name,
    list_images_by_name,
)
from nighthaze_jax.input_pipeline.layouts.paired_dataset import check_pairs, find_pairs
from nighthaze_jax.input_pipeline.layouts.tfds_reader import (
    KIND_CITYSCAPES,
    KIND_IMAGES,
    KIND_PAIRS,
    DatasetIndex,
    read_prepared_dataset,
)
from nighthaze_jax.input_pipeline.records import File, Files, Records


def detect_dataset(
    root: Path, field: str, kinds: tuple[str, ...] = (KIND_CITYSCAPES, KIND_PAIRS, KIND_IMAGES)
) -> DatasetIndex:
    """Indexes `root` as Cityscapes, else as pairs, else as unpaired images.

    Args:
        root: An image directory or a prepared data set.
        field: The config field or flag to name in messages.
        kinds: The layouts that the caller accepts.
    """
    if dataset := _read_prepared_of_kind(root, field, kinds):
        return dataset
    images = list_images_by_name(root, field)
    if KIND_CITYSCAPES in kinds and (splits := find_cityscapes(images, field)):
        return DatasetIndex(KIND_CITYSCAPES, dict(splits), {})
    if KIND_PAIRS in kinds:
        pair_set = find_pairs(images, field)
        if pair_set.pairs or KIND_IMAGES not in kinds:
            check_pairs(pair_set, root, field)
            return DatasetIndex(
                KIND_PAIRS,
                {split: [pair.hazy for pair in pairs] for split, pairs in pair_set.pairs.items()},
                {split: [pair.clear for pair in pairs] for split, pairs in pair_set.pairs.items()},
            )
    return DatasetIndex(KIND_IMAGES, {"train": list(images.values())}, {})


def list_unpaired_files(root: Path, field: str) -> Files:
    """Returns all images of a directory, or of a data set prepared from unpaired images."""
    dataset = _read_prepared_of_kind(root, field, (KIND_IMAGES,))
    return dataset.images["train"] if dataset else require_images(root, field)


def index_files_by_name(files: Files, root: Path) -> dict[str, File]:
    """Returns `files` by their names relative to `root`. For `Records`, it reads every record."""
    if isinstance(files, Records):
        return {record.name: record for record in files}
    return dict(index_paths_by_name(files, root))


def _read_prepared_of_kind(root: Path, field: str, kinds: tuple[str, ...]) -> DatasetIndex | None:
    dataset = read_prepared_dataset(root)
    if dataset and dataset.kind not in kinds:
        raise UserError(
            f"{field}: {root} has kind {dataset.kind!r}; expected {' or '.join(map(repr, kinds))}."
        )
    return dataset
