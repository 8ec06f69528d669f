import dataclasses
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
import skimage.data
from helpers import make_image, make_random_model, run_process, save_image
from PIL import Image
from scipy import ndimage

from nighthaze_jax import load
from nighthaze_jax.errors import UserError
from nighthaze_jax.inference.dehazer import Dehazer
from nighthaze_jax.inference.guided_upsampling import compute_local_mean
from nighthaze_jax.inference.tiling import TileAccumulator
from nighthaze_jax.input_pipeline.synthetic.night_scenes import NightScenes
from nighthaze_jax.metrics.full_reference import compute_psnr
from nighthaze_jax.metrics.haze import compute_dark_channel, compute_edge_strength
from nighthaze_jax.models.architectures import get_architecture, make_apply_fn
from nighthaze_jax.night.hazy_scenes import HazyScenes
from nighthaze_jax.weights.model_file import Model, load_model, save_model


@pytest.fixture(scope="module")
def dehaze(tiny_model):
    return load(tiny_model)


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2), (31, 33), (49, 49), (131, 517)])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (4,)])
def test_dehazer_preserves_shape_dtype_and_alpha(dehaze, size, channels):
    image = np.random.default_rng(0).integers(0, 256, size + channels, np.uint8)
    result = dehaze(image)
    assert (result.shape, result.dtype) == (image.shape, image.dtype)
    if channels in [(2,), (4,)]:
        np.testing.assert_array_equal(result[..., -1], image[..., -1])


@pytest.mark.parametrize("size", [(40, 56), (120, 170)])
@pytest.mark.parametrize(
    ("dtype", "white_level"), [("uint16", 65535), ("float16", 1), ("float32", 1), ("float64", 1)]
)
def test_dehazer_result_is_independent_of_dtype(dehaze, dtype, white_level, size):
    image = make_image(*size)
    result = dehaze((image * (white_level / 255)).astype(dtype))
    assert result.dtype == dtype
    np.testing.assert_allclose(result * (255 / white_level), dehaze(image), atol=1)
    assert abs(dehaze(image) - image.astype(int)).mean() > 3


@pytest.mark.parametrize("size", [(40, 56), (120, 170)])
def test_strength_interpolates_between_input_and_full_effect(tiny_model, dehaze, size):
    image = make_image(*size)
    np.testing.assert_array_equal(load(tiny_model, strength=0)(image), image)
    midpoint = (dehaze(image) + image.astype(float)) / 2
    assert abs(load(tiny_model, strength=0.5)(image) - midpoint).mean() < 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strength": float("nan")}, "strength must be from 0 to 1, got nan"),
        ({"working_size": -1}, "working_size must be >= 0, got -1"),
        ({"working_size": 64, "preset": "reference"}, "working_size=64 cannot be combined"),
        ({"preset": "best"}, "preset must be one of fast, .*, got 'best'"),
        ({"rounds": 0}, "rounds=0 is unsupported"),
    ],
)
def test_load_rejects_invalid_option(tiny_model, options, message):
    with pytest.raises(UserError, match=message):
        load(tiny_model, **options)


def test_batches_and_lists_match_single_images(dehaze):
    images = [make_image(seed=0), make_image(seed=1), make_image(70, 33)]
    single_results = [dehaze(image) for image in images]
    np.testing.assert_array_equal(dehaze(jax.numpy.stack(images[:2])), single_results[:2])
    for actual, expected in zip(dehaze(images), single_results, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("image.jpg", "got str"),
        (Image.new("RGB", (4, 4)), "np.asarray"),
        (np.zeros((4, 4, 3), np.int64), "is int64"),
        (np.zeros((3, 40, 40), np.uint8), "moveaxis"),
        (np.zeros((0, 4, 3), np.uint8), "shape"),
        (np.full((4, 4, 3), 255.0), r"must be in \[0, 1\]"),
        (np.full((4, 4, 3), np.nan), "nan"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "exceeds the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dehazer_rejects_invalid_dtype_shape_and_range(dehaze, image, message):
    with pytest.raises((TypeError, UserError), match=message):
        dehaze(image)


def test_dehazer_compiles_once_for_fifty_sizes(tiny_model, caplog):
    with jax.log_compiles():
        load(tiny_model)([make_image(20 + 3 * i, 150 - 2 * i) for i in range(50)])
    assert caplog.text.count("Compiling") == 1


class PositionDependentModule(nn.Module):
    """A cheap function of both the window's content and the position in the window."""

    def __call__(self, x):
        return 1.5 * x - 0.5 * x[:, :1, :1] + np.linspace(-0.1, 0.1, x.shape[1])[:, None]


def test_reference_preset_matches_authors_procedure():
    image, module = make_image(300, 700), PositionDependentModule()
    resized = np.asarray(Image.fromarray(image).resize((512, 512), Image.Resampling.NEAREST)) / 255
    total, count = np.zeros((512, 512, 3)), np.zeros((512, 512, 1))
    starts = [*range(0, 289, 4), 288]
    for top in starts:
        for left in starts:
            region = np.s_[top : top + 224, left : left + 224]
            total[region] += module(resized[region][None])[0]
            count[region] += 1
    result = Dehazer(Model(module, {}, 224, 512), "reference")(image / 255)
    np.testing.assert_allclose(result, np.clip(total / count, 0, 1), atol=1e-4)


@pytest.mark.parametrize("name", ["vit_l", "vit_h", "compact"])
def test_default_preset_uses_under_2_percent_of_reference_windows(name):
    model, image = Model(get_architecture(name), {}, 224, 512), np.zeros((512, 512, 3))
    default, reference = (
        TileAccumulator(image, Dehazer(model, preset).layout, False).remaining_count
        for preset in (None, "reference")
    )
    assert 50 * default <= reference == 5476


def test_presets_with_more_passes_are_closer_to_dense():
    image, night = HazyScenes(1, 256, seed=5)[0] / 255, load_model("night")
    tiled = dataclasses.replace(night, window=224)
    dense, *others = (Dehazer(tiled, p)(image) for p in ("dense", "fast", None, "fine"))
    fast, default, fine = (compute_psnr(result, dense) for result in others)
    assert max(fast, 38) < default < fine


def test_layout_is_single_row_when_window_spans_short_side():
    layout = load().layout
    assert layout.get_shifts(256, 384) == [(0, 0)]
    assert layout.get_starts(384) == [0, 64, 128]
    assert len(load(working_size=0).layout.get_shifts(512, 512)) == 4


@pytest.mark.parametrize("shape", [(1, 2, 3), (20, 30), (9, 8, 3)])
def test_local_mean_matches_scipy_uniform_filter(shape):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.uniform_filter(image, 7, axes=(0, 1))
    np.testing.assert_allclose(compute_local_mean(image), expected, atol=1e-6)


def test_single_window_result_equals_model_output():
    model, image = make_random_model("vit_tiny"), make_image(32, 32) / np.float32(255)
    expected = make_apply_fn(model.module)(model.params, image[None])[0]
    np.testing.assert_allclose(Dehazer(model)(image), np.clip(expected, 0, 1), atol=1e-5)


def test_shipped_night_model_removes_haze_and_preserves_clear_image():
    night, hazy, clear = load(), HazyScenes(4, 256, seed=5), NightScenes(1, 256, seed=5)[0] / 255
    edge_gains = []
    for image in (hazy[i] / 255 for i in range(4)):
        result = night(image)
        assert compute_dark_channel(result) < 0.4 * compute_dark_channel(image)
        edge_gains.append(compute_edge_strength(result) / compute_edge_strength(image))
    assert min(edge_gains) > 1
    assert np.mean(edge_gains) > 1.4
    assert compute_psnr(night(clear), clear) > 24


def test_shipped_fog_model_removes_fog_and_preserves_clear_image():
    fog, clear = load("fog"), skimage.data.astronaut()[::2, ::2] / 255
    foggy = 0.3 * clear + 0.7 * 0.75
    assert compute_psnr(fog(foggy), clear) > compute_psnr(foggy, clear) + 6
    assert compute_psnr(fog(clear), clear) > 24


@pytest.mark.slow
@pytest.mark.parametrize("model", ["night", "fog.safetensors"])
def test_dehaze_command_needs_under_4_gb_and_no_training_library_for_50_megapixels(tmp_path, model):
    fog_model = make_random_model(get_architecture("fog").clone(rounds=1), 256, 512)
    save_model(fog_model, tmp_path / "fog.safetensors")
    save_image(tmp_path / "big.png", np.dstack([make_image(6000, 8400)]), compress_level=1)
    script = (
        "import resource, sys; from nighthaze_jax.cli import main;"
        f"main(['dehaze', 'big.png', '-o', 'out', '--model', '{model}']);"
        "assert not {'grain', 'orbax.checkpoint', 'scipy.ndimage', 'torch'} & set(sys.modules);"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    peak_rss = int(run_process(sys.executable, "-c", script, cwd=tmp_path).split()[-1])
    assert peak_rss * (1 if sys.platform == "darwin" else 1024) < 4e9
    assert Image.open(tmp_path / "out/big.png").size == (8400, 6000)
