import itertools

import jax
import numpy as np
from helpers import assert_trees_equal, make_image, make_random_model

from nighthaze_jax import load_config
from nighthaze_jax.input_pipeline.loader import Stream, make_batch_dataset
from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.night.pseudo_labels import LabelCache, PseudoLabel
from nighthaze_jax.night.refine import Refine
from nighthaze_jax.training.compiled_stage import CompiledStage
from nighthaze_jax.training.sharding import make_mesh


def test_pseudo_labels_match_numpy_loop_over_81_windows():
    model, image = make_random_model("compact_tiny", window=224), make_image(256, 256)
    predict = jax.jit(make_apply_fn(model.module))
    outputs = np.full((81, 256, 256, 3), np.nan)
    for output, (top, left) in zip(
        outputs, itertools.product(range(0, 33, 4), repeat=2), strict=True
    ):
        window = np.s_[top : top + 224, left : left + 224]
        output[window] = predict(model.params, image[window][None] / np.float32(255))[0]
    variance = np.nanvar(outputs / [0.229, 0.224, 0.225], axis=0).mean(axis=2)
    covered_twice = np.isfinite(outputs[..., 0]).sum(axis=0) > 1
    threshold = float(np.quantile(variance, 0.8))  # The mask then has both values.

    stage = Refine(load_config("refine:paper", {"labels.max_variance": threshold}), model)
    state = CompiledStage(stage, make_mesh(stage.config)).init(model.params)
    batch = stage.prepare(state.learner, {"hazy": image[None]}, 0)

    np.testing.assert_allclose(batch["label"][0], np.nanmean(outputs, axis=0), atol=1e-5)
    is_unambiguous = abs(variance - threshold) > 1e-5
    expected = (variance < threshold) & covered_twice
    assert is_unambiguous.mean() > 0.9
    np.testing.assert_array_equal(
        batch["confident"][0, ..., 0][is_unambiguous], expected[is_unambiguous]
    )
    assert not batch["confident"][0, :4, :4].any()


def make_recording_cache(max_bytes):
    labeled_images = []

    def compute_label(predict, image):
        labeled_images.append(image)
        return PseudoLabel(predict(image), image > 0)

    return LabelCache(
        lambda snapshot, image: snapshot * image, compute_label, max_bytes
    ), labeled_images


def test_label_cache_computes_each_label_once_per_snapshot():
    refresh_every = Refine(
        load_config("refine:paper"), make_random_model("compact_tiny")
    ).refresh_every
    cache, labeled_images = make_recording_cache(2**20)
    batches = make_batch_dataset({"index": Stream(range(440), lambda i, _: np.array([i]))}, 16, 0)
    for step in range(2 * refresh_every):
        images, snapshot = batches[step]["index"], 1 + step // refresh_every
        np.testing.assert_array_equal(
            cache.get_labels(images, snapshot.__int__, snapshot).image, snapshot * images
        )
    assert (refresh_every, len(labeled_images)) == (500, 2 * 440)


def test_label_cache_returns_same_labels_when_full():
    images = np.arange(10)[:, None]
    (small_cache, labeled_images), (large_cache, _) = (
        make_recording_cache(max_bytes=3 * 9),
        make_recording_cache(2**20),
    )
    for _ in range(2):
        assert_trees_equal(
            *(cache.get_labels(images, lambda: 2, 0) for cache in (small_cache, large_cache))
        )
    assert len(labeled_images) == 10 + 7
