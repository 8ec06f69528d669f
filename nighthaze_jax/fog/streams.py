"""Builds the data streams that a fog config's `data.*` fields select.

Each stream is optional, but `pairs` or `synthetic` is always present:

- `pairs`: real foggy images with their clear targets.
- `synthetic`: clear images, optionally with depth, to synthesize fog on.
- `hazy`: unpaired real foggy images.
- `unrelated`: additional clear images for the discriminator.
"""

import logging

import jax
import numpy as np
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.synthesis import make_pair_fn, split_color_and_depth
from nighthaze_jax.image_io.arrays import quantize_to_uint8
from nighthaze_jax.input_pipeline.layouts.dataset_detection import (
    detect_dataset,
    index_files_by_name,
)
from nighthaze_jax.input_pipeline.layouts.tfds_reader import (
    KIND_CITYSCAPES,
    KIND_IMAGES,
    KIND_PAIRS,
    DatasetIndex,
    Files,
)
from nighthaze_jax.input_pipeline.loader import Batch, Source, Stream, make_random_crop
from nighthaze_jax.input_pipeline.sources.depth import (
    DepthImageSource,
    ReadDepth,
    make_depth_reader,
    read_cityscapes_depth,
)
from nighthaze_jax.input_pipeline.sources.images import ImageSource
from nighthaze_jax.input_pipeline.sources.pairs import PairedImageSource
from nighthaze_jax.input_pipeline.splits import (
    get_origin_aliases,
    get_origin_hashes,
    get_train_indices,
    get_validation_indices,
    select_files,
)
from nighthaze_jax.input_pipeline.synthetic.day_scenes import DayScenes
from nighthaze_jax.input_pipeline.synthetic.scene_source import SceneSource
from nighthaze_jax.runtime.paths import parse_path
from nighthaze_jax.training.datasets import list_field_files
from nighthaze_jax.training.stage import Streams

type Sources = dict[str, Source]

# Outside the range of `config.seed`, so that no training or validation key derives from it.
_PROCEDURAL_FOG_SEED = 2**31

_log = logging.getLogger(__name__)


def load_fog_streams(config: ConfigDict) -> Streams:
    """Returns streams of random crops. Validation and test files are in no training stream."""
    data, builder = config.data, _SourceBuilder(config)
    if data.depth and not data.clear:
        raise UserError(f"data.depth={data.depth} requires data.clear, which is not set.")
    if data.val:
        builder.load_validation_data()

    if data.pairs or data.clear:
        train_sources = builder.load_supervised_sources()
        val_sources = builder.val_sources
    elif config.variant in ("demo", "test"):
        train_sources, procedural_val_sources = _make_procedural_sources(config)
        val_sources = builder.val_sources or procedural_val_sources
    else:
        raise UserError(
            f"the {config.variant} variant requires training data; add "
            "--config.data.clear=DIRECTORY or --config.data.pairs=DIRECTORY, or use the demo "
            "variant."
        )

    if data.hazy:
        train_sources["hazy"] = builder.load_unpaired_source()
    elif "hazy" not in train_sources:
        _log.info("data.hazy is not set, so training uses no unpaired foggy images.")
    return Streams(_make_streams(train_sources, data.crop), _make_streams(val_sources, data.crop))


def get_batch_shapes(config: ConfigDict) -> Batch:
    """Returns the shapes of a training batch without reading files, so assuming no depth."""
    data, channel_counts = config.data, {}
    is_procedural = not (data.pairs or data.clear)
    if data.pairs:
        channel_counts["pairs"] = 6
    if data.clear or is_procedural:
        channel_counts |= {"synthetic": 3, "unrelated": 3}
    if data.hazy or is_procedural:
        channel_counts["hazy"] = 3
    return {
        name: jax.ShapeDtypeStruct((config.batch_size, data.crop, data.crop, count), np.uint8)
        for name, count in channel_counts.items()
    }


class _SourceBuilder:
    """Builds sources, and excludes the validation and test files seen so far from training.

    Attributes:
        val_sources: The validation source, from `data.val` or else the first supervised data set.
    """

    def __init__(self, config: ConfigDict) -> None:
        self._config = config
        self._image_size = config.data.photo_size
        self._cache_bytes = int(config.loader.cache_gb * 2**30)
        self._excluded_hashes = get_origin_aliases([])
        self.val_sources: Sources = {}

    def load_validation_data(self) -> None:
        """Sets `val_sources` from the first of the val, test and train splits of `data.val`."""
        kind, images, targets = self._index_dataset("val", KIND_CITYSCAPES, KIND_PAIRS, KIND_IMAGES)
        split = next(split for split in ("val", "test", "train") if split in images)
        if kind == KIND_PAIRS:
            self._set_paired_validation(images[split], targets[split])
        elif kind == KIND_CITYSCAPES:
            self._set_synthetic_validation(images[split], read_cityscapes_depth)
        else:
            _log.info("data.val contains no pairs, so synthetic fog is added to its images.")
            self._set_synthetic_validation(images[split], None)

    def load_supervised_sources(self) -> Sources:
        """Returns the training sources of `data.pairs` and `data.clear`."""
        sources: Sources = {}
        for field, kind in (("pairs", KIND_PAIRS), ("clear", KIND_IMAGES)):
            if not self._config.data[field]:
                continue
            index = self._index_dataset(field, KIND_CITYSCAPES, kind)
            if index.kind == KIND_CITYSCAPES:
                sources["synthetic"] = self._load_clear_source(index, read_cityscapes_depth, field)
            elif index.kind == KIND_PAIRS:
                sources["pairs"] = self._load_paired_source(index)
            else:
                read_depth = self._make_depth_reader(index)
                sources["unrelated"] = self._load_clear_source(index, read_depth, field)
                sources.setdefault("synthetic", sources["unrelated"])
        return sources

    def load_unpaired_source(self) -> Source:
        """Returns the training source of `data.hazy`."""
        files = self._select_train_files(list_field_files(self._config, "hazy"), "hazy")
        return self._make_image_source(files, None)

    def _index_dataset(self, field: str, *kinds: str) -> DatasetIndex:
        return detect_dataset(parse_path(self._config.data[field]), f"data.{field}", kinds)

    def _make_depth_reader(self, index: DatasetIndex) -> ReadDepth | None:
        data = self._config.data
        if not data.depth:
            return None
        _, images, _ = index
        depth_files = list_field_files(self._config, "depth")
        return make_depth_reader(
            index_files_by_name(images["train"], parse_path(data.clear)),
            index_files_by_name(depth_files, parse_path(data.depth)),
            data.depth_is_inverse,
        )

    def _load_paired_source(self, index: DatasetIndex) -> Source:
        _, images, targets = index
        for split in images.keys() - {"train"}:
            self._exclude_files(images[split], targets[split])
        foggy, clear = images.get("train", []), targets.get("train", [])
        if not self.val_sources and "val" in images:
            self._set_paired_validation(images["val"], targets["val"])
        elif not self.val_sources:
            indices = _get_validation_pair_indices(clear)
            self._set_paired_validation(select_files(foggy, indices), select_files(clear, indices))

        indices = get_train_indices(clear, self._excluded_hashes, "data.pairs")
        test_count = len(images.get("test", []))
        _log.info("Pairs: %d for training, %d held out for testing.", len(indices), test_count)
        return self._make_paired_source(select_files(foggy, indices), select_files(clear, indices))

    def _load_clear_source(
        self, index: DatasetIndex, read_depth: ReadDepth | None, field: str
    ) -> Source:
        _, images, _ = index
        files = images.get("train", [])
        if not self.val_sources:
            val_files = images.get("val", select_files(files, get_validation_indices(len(files))))
            self._set_synthetic_validation(val_files, read_depth)
            _log.info(
                "Validation: %d images of data.%s, with synthetic fog.", len(val_files), field
            )
        train_files = self._select_train_files(files, field)
        _log.info("Clear images: %d for training, from data.%s.", len(train_files), field)
        return self._make_image_source(train_files, read_depth)

    def _set_paired_validation(self, foggy: Files, clear: Files) -> None:
        self._exclude_files(foggy, clear)
        _log.info("Validation: %d pairs.", len(foggy))
        self.val_sources = {"pairs": self._make_paired_source(foggy, clear)}

    def _set_synthetic_validation(self, files: Files, read_depth: ReadDepth | None) -> None:
        self._exclude_files(files)
        self.val_sources = {"synthetic": self._make_image_source(files, read_depth)}

    def _exclude_files(self, *file_lists: Files) -> None:
        hashes = np.concatenate([self._excluded_hashes, *map(get_origin_aliases, file_lists)])
        self._excluded_hashes = np.unique(hashes, axis=0)

    def _select_train_files(self, files: Files, field: str) -> Files:
        return select_files(files, get_train_indices(files, self._excluded_hashes, f"data.{field}"))

    def _make_image_source(self, files: Files, read_depth: ReadDepth | None) -> Source:
        if read_depth is None:
            return ImageSource(files, self._image_size, cache_bytes=self._cache_bytes)
        return DepthImageSource(files, read_depth, self._image_size, self._cache_bytes)

    def _make_paired_source(self, foggy: Files, clear: Files) -> Source:
        return PairedImageSource(foggy, clear, self._image_size, self._cache_bytes)


def _get_validation_pair_indices(targets: Files) -> np.ndarray:
    """Splits by target rather than by pair, because several foggy images may share a target."""
    target_hashes = get_origin_hashes(targets)
    first_indices = np.sort(np.unique(target_hashes, return_index=True)[1])
    val_hashes = target_hashes[first_indices[get_validation_indices(len(first_indices))]]
    return np.flatnonzero(np.isin(target_hashes, val_hashes))


def _make_streams(sources: Sources, crop_size: int) -> dict[str, Stream]:
    for source in sources.values():
        source[0]  # Raises before compilation if the files cannot be decoded.
    return {name: Stream(source, make_random_crop(crop_size)) for name, source in sources.items()}


def _make_procedural_sources(config: ConfigDict) -> tuple[Sources, Sources]:
    """Returns the training and validation sources of a run without data."""
    image_size = config.data.photo_size
    clear = DayScenes(256, image_size, 0)
    hazy = _make_foggy_source(DayScenes(16, image_size, 2), config.fog)
    train_sources: Sources = {"synthetic": clear, "unrelated": clear, "hazy": hazy}
    return train_sources, {"synthetic": DayScenes(64, image_size, 1)}


def _make_foggy_source(scenes: SceneSource, fog_config: ConfigDict) -> SceneSource:
    """Returns `scenes` with synthetic fog, as a substitute for `data.hazy`."""

    @jax.jit
    def synthesize_fog(pixels: jax.Array) -> jax.Array:
        keys = jax.random.split(jax.random.key(_PROCEDURAL_FOG_SEED), len(pixels))
        foggy, _ = jax.vmap(make_pair_fn(fog_config))(keys, *split_color_and_depth(pixels))
        return foggy

    foggy = np.asarray(synthesize_fog(np.stack([scenes[i] for i in range(len(scenes))])))
    return SceneSource(len(scenes), "foggy", quantize_to_uint8(foggy).__getitem__)
