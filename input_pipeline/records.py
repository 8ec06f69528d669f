"""References to the files inside a prepared data set, which readers accept in place of paths."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from nighthaze_jax.errors import StorageError, UserError
from nighthaze_jax.runtime.paths import is_gcs_path


@dataclasses.dataclass(frozen=True)
class Record:
    """One encoded file: the feature `feature` of example `example_index` in a TFDS data source."""

    source: Any = dataclasses.field(hash=False)
    example_index: int
    feature: str

    @property
    def name(self) -> str:
        """The path of the example's image, relative to the directory that was prepared."""
        return os.fsdecode(self.select_feature("name").read_bytes())

    def read_bytes(self) -> bytes:
        """Returns the encoded file."""
        try:
            return self.source[self.example_index][self.feature]
        except (RuntimeError, IndexError) as error:
            root = self.source.dataset_info.data_dir
            if is_gcs_path(root):  # ArrayRecord raises RuntimeError for a failed request too.
                raise StorageError(
                    f"reading record {self.example_index} of {root}, which may also be corrupt",
                    " ".join(str(error).split()),
                ) from error
            raise UserError(f"{root} is corrupt; prepare it again ({error}).") from error

    def select_feature(self, feature: str) -> Self:
        """Returns another feature of the same example."""
        return dataclasses.replace(self, feature=feature)

    def __str__(self) -> str:
        return f"feature {self.feature!r} of the prepared example {self.name}"


@dataclasses.dataclass(frozen=True, eq=False)
class Records(Sequence[Record]):
    """One feature of a subset of a split's examples. Each `Record` is created on access.

    Attributes:
        source: The TFDS data source of the split.
        feature: The name of the feature.
        example_indices: uint32 [n], the subset's indices in `source`.
        origin_hashes: uint64 [n], the hashes of the files' original paths.
        digest: The hash of all file names in the split.
    """

    source: Any
    feature: str
    example_indices: np.ndarray
    origin_hashes: np.ndarray
    digest: str

    def __len__(self) -> int:
        return len(self.example_indices)

    def __getitem__(self, index: Any) -> Any:
        return Record(self.source, int(self.example_indices[index]), self.feature)

    def select_indices(self, indices: np.ndarray) -> Self:
        """Returns the records at `indices`."""
        return dataclasses.replace(
            self,
            example_indices=self.example_indices[indices],
            origin_hashes=self.origin_hashes[indices],
        )


File = Path | Record
Files = Sequence[Path] | Records
