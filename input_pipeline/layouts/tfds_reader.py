"""Indexes the TFDS data sets that `nighthaze prepare` writes. docs/data.md has the format."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.records import Files, Records

FORMAT_VERSION = 1
KIND_IMAGES, KIND_PAIRS, KIND_CITYSCAPES = "photos", "pairs", "cityscapes"
_TFDS_INFO_FILE = "dataset_info.json"


class DatasetIndex(NamedTuple):
    """The files of a directory or a prepared data set.

    Attributes:
        kind: `KIND_IMAGES`, `KIND_PAIRS` or `KIND_CITYSCAPES`.
        images: The images by split: `train`, `val` or `test`. For pairs, the hazy images.
        clear: For pairs, the references by split, in the same order. Otherwise empty.
    """

    kind: str
    images: dict[str, Files]
    clear: dict[str, Files]


def get_origins_path(root: Path, split: str) -> Path:
    """Returns the file that stores the origin hashes of `split`."""
    return root / f"origins-{split}.npz"


def read_prepared_dataset(root: Path) -> DatasetIndex | None:
    """Returns the index of the prepared data set at `root`, or None if it is no TFDS data set."""
    if not (root.is_dir() and (root / _TFDS_INFO_FILE).exists()):
        return None
    import tensorflow_datasets as tfds  # Slow to import, and few runs need it.

    try:
        builder = tfds.builder_from_directory(root)
        metadata = builder.info.metadata or {}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{root} is corrupt or incomplete; prepare it again ({error}).") from error
    if "nighthaze_format" not in metadata:
        raise UserError(f"{root} has no nighthaze_format metadata; use `nighthaze prepare`.")
    if (version := metadata["nighthaze_format"]) > FORMAT_VERSION:
        raise UserError(
            f"{root} has nighthaze_format={version}, but this release reads at most "
            f"{FORMAT_VERSION}; upgrade nighthaze-jax."
        )

    dataset = DatasetIndex(metadata["kind"], {}, {})
    for split, digest in metadata["digests"].items():
        source = builder.as_data_source(split)
        indices = np.arange(len(source), dtype=np.uint32)
        with np.load(io.BytesIO(get_origins_path(root, split).read_bytes())) as origin_hashes:
            for feature, files in (("photo", dataset.images), ("clear", dataset.clear)):
                if feature in origin_hashes:
                    files[split] = Records(source, feature, indices, origin_hashes[feature], digest)
    return dataset
