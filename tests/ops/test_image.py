import numpy as np
import pytest
from scipy import ndimage
from skimage import measure

from nighthaze_jax.ops.image import gaussian_blur, pool_images


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (20, 30), (130, 140)])
def test_gaussian_blur_matches_edge_normalized_scipy_filter(size):
    image = np.random.default_rng(0).random((*size, 3), np.float32)
    total, weight = (
        ndimage.gaussian_filter(x, (2, 2, 0), mode="constant") for x in (image, np.ones_like(image))
    )
    np.testing.assert_allclose(gaussian_blur(image, 2.0), total / weight, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "min", "max"])
def test_pool_images_reduces_blocks_and_drops_remainder(reduction):
    images = np.random.default_rng(0).random((2, 9, 14, 3), np.float32)
    expected = measure.block_reduce(images[:, :8, :12], (1, 4, 4, 1), getattr(np, reduction))
    np.testing.assert_allclose(pool_images(images, 4, reduction), expected, atol=1e-6)
