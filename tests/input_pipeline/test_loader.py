import numpy as np
import pytest
from helpers import make_image, make_image_directory, save_image
from PIL import Image
from PIL.ExifTags import Base as Tag

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.file_discovery import require_images
from nighthaze_jax.input_pipeline.layouts.filename_matching import match_files_by_name
from nighthaze_jax.input_pipeline.loader import (
    Stream,
    make_batch_dataset,
    make_random_crop,
    prefetch_batches,
)
from nighthaze_jax.input_pipeline.sources.images import ImageSource
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes


def test_mixed_directory_yields_batches_of_uniform_shape(tmp_path):
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    expected_paths = [
        save_image(tmp_path / "Trip/Day 1/A.JPG", make_image(90, 200), exif=exif),
        save_image(tmp_path / "gray.Png", make_image()[..., 0]),
        save_image(tmp_path / "no suffix", format="png"),
        save_image(tmp_path / "rgba.webp", np.dstack([make_image(), make_image()[..., 0]])),
        save_image(tmp_path / "tiny.bmp", make_image(3, 2)),
    ]
    save_image(tmp_path / ".thumbnails/a.png")
    for name in ("notes.txt", "Thumbs.db", "._A.JPG", "clip.MOV"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "Trip/loop").symlink_to(tmp_path)

    assert sorted(require_images(tmp_path, "data.clear")) == expected_paths
    source = ImageSource(expected_paths, 48)
    assert source[0].shape == (107, 48, 3)
    batch = make_batch_dataset({"x": Stream(source, make_random_crop(32))}, 5, 0)[0]["x"]
    assert (batch.shape, batch.dtype) == ((5, 32, 32, 3), np.uint8)


def test_batches_depend_only_on_seed_and_step_and_cover_each_epoch():
    streams = {"x": Stream(range(10), lambda i, rng: np.array([i, rng.integers(10**9)]))}
    uninterrupted = [
        batch["x"] for batch in prefetch_batches(make_batch_dataset(streams, 5, 0)[:6], 3)
    ]
    resumed = [batch["x"] for batch in prefetch_batches(make_batch_dataset(streams, 5, 0)[3:6], 1)]
    np.testing.assert_array_equal(uninterrupted[3:], resumed)
    epochs = np.reshape(uninterrupted, (3, 10, 2))
    assert (np.sort(epochs[..., 0]) == np.arange(10)).all()
    assert len(np.unique(epochs[..., 1])) == 30
    assert not np.array_equal(make_batch_dataset(streams, 5, 1)[0]["x"], uninterrupted[0])


def test_image_source_min_max_stretches_all_but_constant_images(tmp_path):
    paths = [
        save_image(tmp_path / "a.png"),
        save_image(tmp_path / "b.png", np.full((40, 40), 7, np.uint8)),
    ]
    source, original = ImageSource(paths, 40, min_max=True), make_image().astype(float)
    np.testing.assert_allclose(
        source[0], 255 * (original - original.min()) / np.ptp(original), atol=0.51
    )
    assert (source[1] == 7).all()


def test_image_source_logs_corrupt_image_once_and_substitutes_next(tmp_path, caplog):
    paths = sorted(make_image_directory(tmp_path).iterdir())
    paths[1].write_text("corrupt")
    source = ImageSource(paths, 32)
    np.testing.assert_array_equal([source[1], source[1]], [source[2], source[2]])
    assert caplog.text.count("1.png") == 1

    for path in paths[:3]:
        path.write_text("corrupt")
    with pytest.raises(UserError, match="most of the 4 images are corrupt"):
        ImageSource(paths, 32)[0]


def test_night_scenes_are_dark_with_highlights_and_deterministic():
    scenes = NightScenes(4, 96, seed=0)
    assert all(np.median(scenes[i]) < 80 and scenes[i].max() > 200 for i in range(4))
    np.testing.assert_array_equal(scenes[1], NightScenes(4, 96, seed=0)[1])
    assert not np.array_equal(scenes[1], NightScenes(4, 96, seed=1)[1])


def test_match_files_by_name_ignores_suffix_and_case_and_rejects_mismatches(tmp_path):
    expected, _ = save_image(tmp_path / "Sub/A.JPG"), save_image(tmp_path / "c.png")
    assert match_files_by_name(["sub/a.png"], tmp_path, "x") == {"sub/a.png": expected}
    with pytest.raises(UserError, match=r"no match for b\.png"):
        match_files_by_name(["sub/a.png", "b.png"], tmp_path, "x")
    save_image(tmp_path / "c.jpg")
    with pytest.raises(UserError, match="both"):
        match_files_by_name(["c.tif"], tmp_path, "x")
