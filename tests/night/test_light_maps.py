import numpy as np
import pytest
from helpers import run_cli, save_image

from nighthaze_jax.errors import UserError
from nighthaze_jax.night.light_maps import generate_light_maps, load_light_maps

HAZE_COLOR = np.array([170, 120, 70])


def make_hazy_image(haze_width):
    """Returns noisy haze in the left `haze_width` columns, and strong texture in the others."""
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (32, 48, 3)).repeat(8, 0).repeat(8, 1)
    image[:, :haze_width] = HAZE_COLOR + rng.normal(0, 2, (256, haze_width, 3)).round()
    return image.astype(np.uint8)


def test_extracted_light_maps_match_haze_color_and_round_trip_through_cli(tmp_path):
    save_image(tmp_path / "hazy/a.png", make_hazy_image(128))
    extracted = load_light_maps("", str(tmp_path / "hazy"))
    assert len(extracted) == 4
    assert abs(extracted - HAZE_COLOR / 255).max() < 0.01

    run_cli("light-maps", tmp_path / "hazy", "-o", tmp_path / "bank")
    np.testing.assert_allclose(load_light_maps(str(tmp_path / "bank")), extracted, atol=1e-5)
    with pytest.raises(SystemExit, match="not empty"):
        run_cli("light-maps", "-o", tmp_path / "bank")


def test_load_light_maps_rejects_textured_and_dark_images(tmp_path):
    save_image(tmp_path / "texture.png", make_hazy_image(0))
    save_image(tmp_path / "sky.png", np.full((256, 256, 3), 10, np.uint8))
    with pytest.raises(UserError, match="none of 2 images"):
        load_light_maps("", str(tmp_path))


def test_generated_light_maps_are_smooth_and_diverse():
    light_maps = generate_light_maps()
    assert 0 <= light_maps.min() < light_maps.max() <= 1
    assert abs(np.diff(light_maps, axis=1)).max() < 0.05
    assert light_maps.mean(axis=(1, 2)).std(axis=0).min() > 0.05
