import numpy as np
import pytest
from scipy import signal

from nighthaze_jax.ops.convolution import convolve_upsampled, convolve_valid, convolve_valid_plain
from nighthaze_jax.ops.image import pad_images


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("size", "stride", "inputs", "outputs"),
    [(3, 1, 4, 8), (3, 1, 48, 64), (3, 2, 48, 8), (4, 2, 1, 64), (7, 1, 64, 3)],
)
def test_convolve_valid_matches_scipy_correlation(size, stride, inputs, outputs):
    x, kernel = sample_normal(2, 25, 22, inputs), sample_normal(size, size, inputs, outputs)
    expected = signal.correlate(x[1], kernel[..., 2], "valid")[::stride, ::stride, 0]
    assert_close(convolve_valid(x, kernel, stride)[1, ..., 2], expected)


def test_convolve_upsampled_matches_convolution_of_upsampled_image():
    x, kernel = sample_normal(1, 5, 6, 4), sample_normal(3, 3, 4, 2)
    upsampled = pad_images(x.repeat(2, axis=1).repeat(2, axis=2), 1, "reflect")
    assert_close(convolve_upsampled(x, kernel), convolve_valid_plain(upsampled, kernel))
