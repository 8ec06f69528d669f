import pytest
from helpers import make_image, save_image

from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.layouts.filename_matching import list_images_by_name
from nighthaze_jax.input_pipeline.layouts.paired_dataset import Pair, check_pairs, find_pairs
from nighthaze_jax.input_pipeline.sources.pairs import PairedImageSource, read_pair

O_HAZE = "# O-HAZY NTIRE 2018"
LAYOUTS = {
    "NH-HAZE": ("NH-HAZE/NH-HAZE/{n:02}_hazy.png", "NH-HAZE/NH-HAZE/{n:02}_GT.png"),
    "NH-HAZE with splits": ("train/HAZY/{n}.png", "train/GT/{n}.png"),
    "Dense-HAZE": ("Dense_Haze/hazy/{n:02}_hazy.png", "Dense_Haze/GT/{n:02}_GT.png"),
    "O-HAZE": (O_HAZE + "/hazy/{n:02}_outdoor_hazy.JPG", O_HAZE + "/GT/{n:02}_outdoor_GT.jpg"),
    "I-HAZE": ("I-HAZE/hazy/{n:02}_indoor_hazy.jpg", "I-HAZE/GT/{n:02}_indoor_GT.jpg"),
    "SMOKE": ("Smoke/train/hazy/{n}.png", "Smoke/train/clean/{n}.png"),
    "RESIDE indoor": ("ITS/hazy/{n}_1_0.90179.png", "ITS/clear/{n}.png"),
    "RESIDE outdoor": ("haze/{n}_0.8_0.12.jpg", "clear/{n}.png"),
    "repackaged": ("input/{n}.jpg", "target/{n}.png"),
    "repackaged under one name": ("input/{n}_hazy.png", "gt/{n}_hazy.png"),
}


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def find_pairs_in(root):
    return find_pairs(list_images_by_name(root, "DIR"), "DIR")


def require_pairs_in(root):
    pair_set = find_pairs_in(root)
    check_pairs(pair_set, root, "DIR")
    return pair_set


@pytest.mark.parametrize("layout", LAYOUTS)
def test_find_pairs_matches_each_layout_and_reports_unpaired_images(tmp_path, caplog, layout):
    hazy, clear = LAYOUTS[layout]
    for number in (1, 10, 11, 2):
        for name, level in ((hazy, number), (clear, 100 + number)):
            save_image(tmp_path / name.format(n=number), make_image() * 0 + level, format="png")
    unpaired_names = hazy.format(n=3), clear.format(n=12)
    create_empty_files(tmp_path, *unpaired_names, "ITS/trans/1_1.png")

    pair_set = require_pairs_in(tmp_path)
    source = PairedImageSource(*zip(*pair_set.pairs["train"], strict=True), 40)
    levels = {tuple(source[i][0, 0, ::3]) for i in range(len(source))}
    assert levels == {(number, 100 + number) for number in (1, 2, 10, 11)}
    assert set(pair_set.unpaired["train"]) == {tmp_path / name for name in unpaired_names}
    assert all(name in caplog.text for name in unpaired_names)


@pytest.mark.parametrize(
    ("layout", "scene_count", "expected_sizes"),
    [
        ("NH-HAZE", 55, [45, 5, 5]),
        ("Dense-HAZE", 55, [45, 5, 5]),
        ("O-HAZE", 45, [35, 5, 5]),
        ("NH-HAZE", 70, [70, 0, 0]),
        ("NH-HAZE with splits", 55, [55, 0, 0]),
    ],
)
def test_find_pairs_splits_benchmarks_by_scene_number(
    tmp_path, layout, scene_count, expected_sizes
):
    create_empty_files(
        tmp_path, *(name.format(n=n) for name in LAYOUTS[layout] for n in range(1, scene_count + 1))
    )
    pairs = find_pairs_in(tmp_path).pairs
    assert [len(pairs[split]) for split in ("train", "val", "test")] == expected_sizes
    assert all(int(pair.hazy.name[:2]) > scene_count - 5 for pair in pairs["test"])


def test_find_pairs_separates_equal_names_in_different_splits(tmp_path):
    create_empty_files(
        tmp_path,
        *(f"{split}/{role}/1.png" for split in ("train", "Test") for role in ("hazy", "clean")),
    )
    (pair,) = find_pairs_in(tmp_path).pairs["test"]
    assert pair == (tmp_path / "Test/hazy/1.png", tmp_path / "Test/clean/1.png")


def test_pairing_rejects_unmatched_and_ambiguous_names(tmp_path):
    create_empty_files(tmp_path, "hazy/a.png", "GT/b.png")
    with pytest.raises(UserError, match=r"no pairs in .*b\.png.*a\.png"):
        require_pairs_in(tmp_path)
    create_empty_files(tmp_path, "GT/a.png", "GT/a.jpg")
    with pytest.raises(UserError, match="references for the same scene"):
        require_pairs_in(tmp_path)


def test_read_pair_rejects_different_sizes(tmp_path):
    pair = Pair(save_image(tmp_path / "a.png", make_image(40, 60)), save_image(tmp_path / "b.png"))
    with pytest.raises(UserError, match=r"a\.png is 60x40, but its reference .*b\.png is 56x40"):
        read_pair(*pair)
