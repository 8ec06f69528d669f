"""Packs an image directory into a TFDS data set in ArrayRecord format, without re-encoding."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline import splits
from nighthaze_jax.input_pipeline.layouts.cityscapes import get_stereo_files
from nighthaze_jax.input_pipeline.layouts.dataset_detection import (
    detect_dataset,
    index_files_by_name,
)
from nighthaze_jax.input_pipeline.layouts.tfds_reader import (
    FORMAT_VERSION,
    KIND_CITYSCAPES,
    KIND_IMAGES,
    KIND_PAIRS,
    DatasetIndex,
    get_origins_path,
    read_prepared_dataset,
)
from nighthaze_jax.input_pipeline.records import File
from nighthaze_jax.runtime.file_writes import atomic_directory

_FEATURES_BY_KIND = {
    KIND_IMAGES: ("photo",),
    KIND_PAIRS: ("photo", "clear"),
    KIND_CITYSCAPES: ("photo", "disparity", "camera"),
}


def prepare_dataset(input_directory: Path, output_directory: Path) -> DatasetIndex:
    """Writes the data set to an absent or empty `output_directory`. Returns the input's index."""
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise UserError(f"{output_directory} is not empty; give a new directory for the data set.")
    if read_prepared_dataset(input_directory):
        raise UserError(f"{input_directory} is already prepared; pass it to a data.* field.")
    dataset = detect_dataset(input_directory, "SOURCE")
    with atomic_directory(output_directory) as temporary_directory:
        builder = _Builder(dataset, input_directory, temporary_directory)
        download_config = tfds.download.DownloadConfig(try_download_gcs=False)
        tfds.display_progress_bar(sys.stderr.isatty())
        # TFDS prints messages about downloading, which name the temporary directory.
        with contextlib.redirect_stdout(io.StringIO()):
            builder.download_and_prepare(download_config=download_config)
        for path in Path(builder.data_dir).iterdir():
            path.rename(temporary_directory / path.name)
        for split, images in dataset.images.items():
            origin_hashes: dict[str, Any] = {"photo": splits.get_origin_hashes(images)}
            if dataset.clear:
                origin_hashes["clear"] = splits.get_origin_hashes(dataset.clear[split])
            np.savez(get_origins_path(temporary_directory, split), **origin_hashes)
    return dataset


class _OfflineDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Skips the lookup in gs://tfds-data, which TFDS makes despite `try_download_gcs`."""


class _Builder(tfds.core.GeneratorBasedBuilder):
    name = "nighthaze_photos"
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, dataset: DatasetIndex, input_directory: Path, data_directory: Path) -> None:
        self._dataset, self._input_directory = dataset, input_directory
        super().__init__(data_dir=data_directory, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        kind, images, _ = self._dataset
        # Raw bytes: tfds.features.Image would decode with Pillow instead of `read_image`.
        features = dict.fromkeys(("name", *_FEATURES_BY_KIND[kind]), tfds.features.Scalar(np.str_))
        return _OfflineDatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,  # The directory's order gives the directory's batches.
            metadata=tfds.core.MetadataDict(
                nighthaze_format=FORMAT_VERSION,
                kind=kind,
                digests={split: splits.hash_file_list(files) for split, files in images.items()},
            ),
        )

    def _split_generators(self, _: object) -> dict[str, Iterator]:
        return {split: self._generate_examples(split) for split in self._dataset.images}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, bytes]]]:
        kind, images, references = self._dataset
        image_files = index_files_by_name(images[split], self._input_directory)
        for index, (name, image_file) in enumerate(image_files.items()):
            files: list[File] = [image_file]
            if kind == KIND_PAIRS:
                files.append(references[split][index])
            if kind == KIND_CITYSCAPES:
                files += get_stereo_files(image_file)
            contents = (file.read_bytes() for file in files)
            features = zip(_FEATURES_BY_KIND[kind], contents, strict=True)
            yield index, dict(features, name=os.fsencode(name))
