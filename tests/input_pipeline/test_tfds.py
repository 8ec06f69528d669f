import json
import shutil

import numpy as np
import pytest
from helpers import make_image, make_image_directory, run_cli, save_image

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.tfds_reader import read_prepared_dataset
from nighthaze_jax.input_pipeline.loader import make_batch_dataset
from nighthaze_jax.run import get_stage_class


def prepare_directory(directory):
    output = directory.with_name(f"{directory.name}-prepared")
    if not output.exists():
        run_cli("prepare", directory, "-o", output)
    return output


def load_batches(stage_name, **data):
    """Returns one training batch, one validation batch, and the prior's light maps."""
    config = load_config(
        f"{stage_name}:test", {f"data.{name}": path for name, path in data.items()}
    )
    stage = get_stage_class(stage_name)(config)
    batches = [make_batch_dataset(streams, 8, 0)[1] for streams in stage.load_streams()]
    return [*batches, stage.load_frozen() if stage_name == "prior" else None]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    make_image_directory(root / "clear/val", 2)
    save_image(
        make_image_directory(root / "clear", 5) / "Ünï code.bmp",
        np.tril(make_image()[..., 0].T)[::-1].T,
    )
    for index in range(3):
        save_image(root / f"hazy/{index}.jpg", np.full((60, 80, 3), 100 + 30 * index, np.uint8))
        save_image(root / f"depth/{index}.png", make_image(60, 80, index)[..., 0])
        save_image(root / f"pairs/clear/{index}.png", make_image(seed=index))
        for density in (2, 3):
            save_image(
                root / f"pairs/hazy/{index}_{density}.png", make_image(seed=index) // density + 99
            )
        name = f"train/ulm/ulm_00000{index}_000019"
        save_image(root / f"city/leftImg8bit/{name}_leftImg8bit.png", make_image(seed=index))
        save_image(
            root / f"city/disparity/{name}_disparity.png", make_image()[..., 0] * np.uint16(40)
        )
        (root / "city/camera/train/ulm").mkdir(parents=True, exist_ok=True)
        camera = {"extrinsic": {"baseline": 0.2}, "intrinsic": {"fx": 2000 + 100 * index}}
        (root / f"city/camera/{name}_camera.json").write_text(json.dumps(camera))
    return root


@pytest.mark.parametrize(
    ("stage_name", "fields"),
    [
        ("prior", {"clear": "clear", "hazy": "hazy"}),
        ("prior", {"clear": "clear", "val": "hazy", "light_maps": "hazy"}),
        ("fog_gray", {"clear": "clear", "depth": "depth", "pairs": "pairs", "hazy": "hazy"}),
        ("fog_gray", {"clear": "city", "val": "pairs"}),
        ("fog_gray", {"pairs": "city"}),
    ],
)
def test_prepared_dataset_yields_same_batches_as_directory(root, stage_name, fields):
    expected = load_batches(stage_name, **{field: root / name for field, name in fields.items()})
    actual = load_batches(
        stage_name, **{field: prepare_directory(root / name) for field, name in fields.items()}
    )
    np.testing.assert_equal(actual, expected)


def test_prepare_preserves_file_contents_and_names(root):
    records = read_prepared_dataset(prepare_directory(root / "clear")).images["train"]
    assert len(records) == 8
    assert all(
        record.read_bytes() == (root / "clear" / record.name).read_bytes() for record in records
    )


def test_validation_images_in_prepared_dataset_are_excluded_from_training(root, caplog):
    clear = prepare_directory(root / "clear")
    with caplog.at_level("INFO", "nighthaze_jax"):
        load_batches("prior", clear=clear, val=root / "clear/val")
    assert "6 to train on, 2 to validate on" in caplog.text


def test_invalid_kind_output_records_and_version_are_rejected(root, tmp_path):
    with pytest.raises(UserError, match="has kind 'pairs'; expected 'photos'"):
        load_batches("prior", clear=prepare_directory(root / "pairs"))
    with pytest.raises(SystemExit, match="is not empty"):
        run_cli("prepare", root / "clear", "-o", root / "hazy")

    copy = shutil.copytree(prepare_directory(root / "clear"), tmp_path / "copy")
    next(copy.glob("*array_record*")).write_bytes(b"truncated")
    with pytest.raises(UserError, match="is corrupt"):
        load_batches("prior", clear=copy)
    (copy / "metadata.json").write_text(json.dumps({"nighthaze_format": 2}))
    with pytest.raises(UserError, match="nighthaze_format=2, but this release reads at most 1"):
        load_batches("prior", clear=copy)
