import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nighthaze_jax.image_io.arrays import (
    downscale_to_float,
    get_white_level,
    normalize_to_float,
    quantize_to_dtype,
    resize_array,
)
from nighthaze_jax.inference.guided_upsampling import upsample_guided
from nighthaze_jax.inference.tiling import TileLayout, predict_tiled

SIZES = st.tuples(st.integers(1, 50), st.integers(1, 50))


@given(st.lists(SIZES, max_size=4), st.integers(4, 16), st.booleans(), st.integers(1, 7))
def test_predict_tiled_reproduces_images_with_identity_and_fixed_batch_shape(
    sizes, stride, feather, batch_size
):
    images = [np.random.default_rng(0).random((*size, 3), np.float32) for size in sizes]

    def predict_identity(windows):
        assert windows.shape == (batch_size, 16, 16, 3)
        return windows

    layout = TileLayout(16, stride, feather, grid=4, shifts=((0, 0), (1, 3), (2, 0)))
    results = predict_tiled(predict_identity, images, layout, batch_size)
    for result, image in zip(results, images, strict=True):
        np.testing.assert_allclose(result.mean, image, atol=1e-5)


@pytest.mark.parametrize("stride", [32, 160])
def test_feathering_removes_seams_between_windows(stride):
    ramp = np.linspace(0, 1, 700, dtype=np.float32)[None, :, None].repeat(224, 0)

    def predict_mean(windows):
        return np.broadcast_to(windows.mean(axis=(1, 2), keepdims=True), windows.shape)

    def compute_max_gradient(feather):
        (result,) = predict_tiled(predict_mean, [ramp], TileLayout(224, stride, feather), 8)
        return abs(np.diff(result.mean, axis=1)).max()

    assert compute_max_gradient(feather=True) < 3 / 700 < compute_max_gradient(feather=False)


def test_predict_tiled_reads_images_lazily():
    read_indices = []
    images = (read_indices.append(i) or np.zeros((8, 8, 3), np.float32) for i in range(100))
    for completed_count, _ in enumerate(predict_tiled(lambda x: x, images, TileLayout(8, 4), 4)):
        assert len(read_indices) - completed_count <= 8


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_guided_upsampling_restores_full_resolution_detail(dtype):
    rng = np.random.default_rng(0)
    coarse = resize_array(rng.uniform(0.2, 0.8, (30, 40, 3)).astype("f"), 301, 403)
    clear = coarse + rng.uniform(-0.1, 0.1, coarse.shape).astype("f")
    hazy = quantize_to_dtype((0.4 * clear + 0.5) * get_white_level(np.dtype(dtype)), dtype)
    model_input, model_output = (downscale_to_float(image, 60, 80) for image in (hazy, clear))
    restored = upsample_guided(hazy, model_input, model_output)
    assert restored.dtype == dtype
    assert abs(normalize_to_float(restored) - clear).mean() < 0.01 < abs(coarse - clear).mean() / 4
