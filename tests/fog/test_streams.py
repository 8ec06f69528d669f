"""The streams that the `data.*` fields select, and their splits."""

import json

import numpy as np
import pytest
from helpers import make_image, save_image
from PIL import Image

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.fog.streams import get_batch_shapes, load_fog_streams
from nighthaze_jax.fog.synthesis import split_color_and_depth
from nighthaze_jax.input_pipeline.loader import make_batch_dataset


def make_config(**data_fields):
    overrides = {f"data.{name}": value for name, value in data_fields.items()}
    return load_config("fog_gray:test", overrides)


def load_streams(**data_fields):
    return load_fog_streams(make_config(**data_fields))


def get_scene_ids(stream):
    return {int(path.name[:2]) for path in stream.source.paths}


def read_depth(stream, index=0):
    return np.asarray(split_color_and_depth(stream.source[index])[1])[..., 0]


def test_training_streams_exclude_benchmark_validation_and_test_splits(tmp_path):
    for scene_id in range(1, 56):
        save_image(tmp_path / f"hazy/{scene_id:02}_hazy.png")
        save_image(tmp_path / f"GT/{scene_id:02}_GT.png")
    train, val = load_streams(pairs=tmp_path, clear=tmp_path / "GT", hazy=tmp_path / "hazy")
    assert train.keys() == {"pairs", "synthetic", "unrelated", "hazy"}
    assert all(get_scene_ids(stream) == set(range(1, 46)) for stream in train.values())
    assert get_scene_ids(val["pairs"]) == set(range(46, 51))


def test_validation_split_contains_all_foggy_images_of_its_scenes(tmp_path):
    for scene_id in (10, 11, 12):
        save_image(tmp_path / f"clear/{scene_id}.png")
        for density in (1, 2):
            save_image(tmp_path / f"hazy/{scene_id}_{density}_0.9.png")
    train, val = load_streams(pairs=tmp_path)
    assert get_scene_ids(train["pairs"]) == {11, 12}
    assert get_scene_ids(val["pairs"]) == {10}


def test_pair_stream_crops_both_images_at_same_offset(tmp_path):
    for scene_id in (10, 11):
        save_image(tmp_path / f"gt/{scene_id}.png", make_image(36, 90))
        save_image(tmp_path / f"input/{scene_id}.png", 255 - make_image(36, 90))
    crops = make_batch_dataset(load_streams(pairs=tmp_path).train, 4, seed=0)[0]["pairs"]
    assert len(np.unique(crops, axis=0)) > 1
    np.testing.assert_array_equal(crops[..., :3], 255 - crops[..., 3:])


@pytest.mark.parametrize(
    "fields", [(), ("clear",), ("pairs",), ("hazy",), ("pairs", "clear", "hazy")], ids=str
)
def test_batch_shapes_match_loaded_batch(tmp_path, fields):
    for scene_id in (10, 11, 12):
        save_image(tmp_path / f"clear/{scene_id}.png")
        save_image(tmp_path / f"hazy/{scene_id}.png")
    directories = {"pairs": tmp_path, "clear": tmp_path / "clear", "hazy": tmp_path / "hazy"}
    config = make_config(**{field: directories[field] for field in fields})
    batch = make_batch_dataset(load_fog_streams(config).train, config.batch_size, seed=0)[0]
    # Procedural scenes have a depth channel, which `get_batch_shapes` omits.
    expected = {name: array.shape[:3] for name, array in batch.items()}
    shapes = get_batch_shapes(config)
    assert {name: array.shape[:3] for name, array in shapes.items()} == expected
    if {"clear", "pairs"} & set(fields):
        for name, array in batch.items():
            assert (shapes[name].shape, shapes[name].dtype) == (array.shape, array.dtype)


@pytest.mark.parametrize("field", ["clear", "pairs"])
def test_cityscapes_depth_is_in_meters_with_invalid_pixels_filled(tmp_path, field, caplog):
    disparity = np.full((36, 48), 1 + 256 * 20, np.uint16)
    disparity[:8], disparity[20:24, 10:20] = 1, 0
    camera = json.dumps({"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": 2250}})
    for name in ("train/ulm/ulm_000000_000019", "val/jena/jena_000001_000019"):
        save_image(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png", make_image(36, 48))
        save_image(tmp_path / f"disparity/{name}_disparity.png", disparity)
        (tmp_path / f"camera/{name}").parent.mkdir(parents=True)
        (tmp_path / f"camera/{name}_camera.json").write_text(camera)
    save_image(tmp_path / "leftImg8bit/train/ulm/ulm_000009_000019_leftImg8bit.png")

    train, val = load_streams(**{field: tmp_path})
    assert "ulm_000009" in caplog.text
    assert [len(split["synthetic"].source) for split in (train, val)] == [1, 1]
    np.testing.assert_allclose(read_depth(train["synthetic"])[8:], 0.2 * 2250 / 20, atol=0.02)
    np.testing.assert_allclose(read_depth(train["synthetic"])[:8], 1000, atol=0.02)
    np.testing.assert_array_equal(train["synthetic"].source[0][..., :3], make_image(36, 48))

    next(tmp_path.glob("camera/train/*/*")).write_text(camera.replace("0.2", "0"))
    with pytest.raises(UserError, match="baseline times fx is 0"):
        load_streams(**{field: tmp_path})


@pytest.mark.parametrize(("is_inverse", "top_row_depth"), [(False, 60), (True, 20 / 3)])
def test_depth_maps_are_matched_by_name_and_rescaled(tmp_path, caplog, is_inverse, top_row_depth):
    depth_map = np.full((72, 96), 50, np.uint8)
    depth_map[:24] = 150
    for name in "abc":
        save_image(tmp_path / f"clear/{name}.jpg", make_image(36, 48))
    for name in "AB":
        save_image(tmp_path / f"depth/{name}.png", depth_map)
    fields = {"clear": tmp_path / "clear", "depth": tmp_path / "depth"}
    fields["depth_is_inverse"] = is_inverse
    stream = load_streams(**fields).train["synthetic"]
    np.testing.assert_allclose(read_depth(stream)[[0, -1], 0], [top_row_depth, 20], atol=0.02)
    assert not read_depth(stream, 1).any()
    assert "no depth map, and get a random one: c.jpg" in caplog.text

    for invalid_map, message in (
        (make_image(72, 96), "is in color"),
        (depth_map.T, "differ in shape"),
    ):
        Image.fromarray(invalid_map).save(tmp_path / "depth/A.png")
        with pytest.raises(UserError, match=message):
            load_streams(**fields)
