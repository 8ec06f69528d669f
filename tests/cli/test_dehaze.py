import errno
import shutil
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import make_image, run_cli, run_process, save_image
from PIL import Image

from nighthaze_jax import load
from nighthaze_jax.image_io.decode import read_image

pillow_heif.register_heif_opener()


@pytest.fixture
def dehaze(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_dehaze(*arguments):
        run_cli("dehaze", "--model", tiny_model, *arguments)
        return capsys.readouterr().out

    return run_dehaze


def list_visible_files(directory):
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_dehaze_preserves_relative_path_and_format_and_matches_python_api(dehaze, tiny_model):
    formats = {"a.JPG": "JPEG", "ночь/夜 1.png": "PNG", "b.tif": "TIFF", "b.webp": "WEBP"}
    formats |= {"b.bmp": "BMP", "b.heic": "HEIF", "really png.jpg": "PNG", "no_suffix": "PNG"}
    for name, image_format in formats.items():
        save_image(Path("in", name), make_image(150, 200), format=image_format)
    for name in (".DS_Store", "._a.JPG", "notes.txt", "clip.mp4", "shot.NEF"):
        Path("in", name).write_text("not an image")

    output = dehaze("in", "-o", "out")
    assert list_visible_files("out") == sorted(formats)
    assert "clip.mp4: video" in output
    assert "shot.NEF: camera RAW" in output
    assert "notes.txt" not in output
    for name, image_format in formats.items():
        written = Image.open(Path("out", name))
        expected = load(tiny_model)(read_image(Path("in", name)).rgb)
        error = abs(np.asarray(written) - expected.astype(int))
        assert written.format == image_format
        assert error.mean() <= (3 if image_format in ("JPEG", "WEBP", "HEIF") else 0)


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA"])
def test_dehaze_gives_same_result_for_other_color_modes_as_for_rgb(dehaze, mode):
    image = Image.fromarray(make_image(100, 130)).convert(mode)
    image.save("other.tif")
    image.convert("RGB").save("rgb.png")
    dehaze("other.tif", "rgb.png", "-o", "out")
    np.testing.assert_array_equal(
        Image.open("out/other.tif").convert("RGB"), Image.open("out/rgb.png")
    )


def test_dehaze_reports_corrupt_file_and_processes_the_others(dehaze, capsys):
    save_image(Path("in/a.png"))
    save_image(Path("in/c.png"))
    Path("in/b.jpg").write_text("corrupt")
    with pytest.raises(SystemExit, match="1 of 3 images failed"):
        dehaze("in", "-o", "out")
    assert "b.jpg" in capsys.readouterr().out
    assert list_visible_files("out") == ["a.png", "c.png"]


def test_dehaze_recomputes_only_after_input_model_or_setting_changes(dehaze, prior_run):
    save_image(Path("in/a.png"))
    save_image(Path("in/b.png"), make_image(seed=1))
    assert "2 written" in dehaze("in", "-o", "out")
    assert "0 written" in dehaze("in", "-o", "out")
    save_image(Path("in/a.png"), make_image(seed=2))
    assert "1 written" in dehaze("in", "-o", "out", "--overwrite")
    Path("out/b.png").unlink()
    assert "1 written" in dehaze("in", "-o", "out")
    assert "2 written" in dehaze("in", "-o", "out", "--preset", "fast")
    assert "2 written" in dehaze("in", "-o", "out", "--preset", "fast", "--model", prior_run)


def test_dehaze_keeps_output_of_earlier_image_at_same_input_path(dehaze):
    save_image(Path("card/IMG_0001.JPG"))
    dehaze("card", "-o", "out")
    expected = Path("out/IMG_0001.JPG").read_bytes()
    save_image(Path("card/IMG_0001.JPG"), make_image(seed=1))
    with pytest.raises(SystemExit, match="1 of 1 images failed"):
        dehaze("card", "-o", "out")
    assert Path("out/IMG_0001.JPG").read_bytes() == expected


def test_dehaze_replaces_unrelated_or_edited_file_only_with_overwrite(dehaze):
    save_image(Path("a.png"))
    save_image(Path("other/a.png"), make_image(seed=1))
    dehaze("a.png", "-o", "out")
    with pytest.raises(SystemExit):
        dehaze("other/a.png", "-o", "out")
    edited = save_image(Path("out/a.png"), make_image(seed=3)).read_bytes()
    with pytest.raises(SystemExit):
        dehaze("a.png", "-o", "out")
    assert Path("out/a.png").read_bytes() == edited
    dehaze("a.png", "-o", "out", "--overwrite")
    assert Path("out/a.png").read_bytes() != edited


@pytest.mark.parametrize("output", ["in", "link"])
def test_dehaze_never_replaces_an_input(dehaze, output):
    original = save_image(Path("in/a.png")).read_bytes()
    Path("link").symlink_to("in")
    with pytest.raises(SystemExit, match="is an input"):
        dehaze("in", "-o", output, "--overwrite")
    assert Path("in/a.png").read_bytes() == original


def test_dehaze_skips_earlier_outputs_as_inputs(dehaze):
    save_image(Path("in/a.png"))
    dehaze("in", "-o", "in/first")
    shutil.move("in/first", "in/moved")
    dehaze("in", "-o", "in/second")
    assert list_visible_files("in") == ["a.png", "moved/a.png", "second/a.png"]


def test_dehaze_rejects_inputs_with_same_output_path(dehaze):
    save_image(Path("x/a.png"))
    save_image(Path("y/a.png"))
    with pytest.raises(SystemExit, match="have the same output path"):
        dehaze("x", "y", "-o", "out")
    assert not Path("out").exists()


def test_dehaze_preserves_earlier_output_when_write_fails(dehaze, monkeypatch):
    save_image(Path("a.png"))
    dehaze("a.png", "-o", "out")
    earlier = Path("out/a.png").read_bytes()

    def write_until_disk_full(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    with pytest.raises(SystemExit, match="1 of 1 images failed"):
        dehaze("a.png", "-o", "out", "--preset", "fast")
    assert Path("out/a.png").read_bytes() == earlier
    assert not list(Path("out").glob("*.partial"))


@pytest.mark.parametrize(("source", "message"), [("absent", "does not exist"), (".", "no images")])
def test_dehaze_rejects_missing_or_empty_input(dehaze, source, message):
    with pytest.raises(SystemExit, match=message):
        dehaze(source, "-o", "out")


def test_cli_import_loads_no_heavy_library():
    script = "import sys, nighthaze_jax.cli, nighthaze_jax.main; print(*sys.modules)"
    assert not {"jax", "numpy", "pyvips"} & set(run_process(sys.executable, "-c", script).split())
