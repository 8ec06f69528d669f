import numpy as np
import pytest

from nighthaze_jax.image_io.arrays import resize_array


@pytest.mark.parametrize("size", [(20, 28), (13, 17), (1, 1), (80, 112), (97, 31)])
def test_resize_array_does_not_shift_image(size):
    ramp = np.add.outer(np.arange(40) * 2, np.arange(56)).astype(np.uint8)[..., None]
    resized = resize_array(ramp, *size)
    assert resized.shape == (*size, 1)
    assert resized.mean() == pytest.approx(ramp.mean(), abs=0.6)
