import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

torch = pytest.importorskip("torch", reason="needs the torch extra")

from nighthaze_jax.benchmark.baselines import augmentation as torch_augmentation
from nighthaze_jax.night.augmentation import AugmentationConfig, sample_params

SAMPLE_COUNT = 2000
CROP_SIZE = 4


def test_torch_augmentation_samples_the_same_distributions_as_jax():
    torch.manual_seed(0)
    config = AugmentationConfig(severe_fraction=0.5, region_size=2)
    light_maps = np.random.default_rng(0).random((5, 2, 2, 3), np.float32)
    sample_batch = jax.vmap(
        lambda key: sample_params(key, CROP_SIZE, jnp.asarray(light_maps), config)
    )
    jax_params = jax.jit(sample_batch)(jax.random.split(jax.random.key(0), SAMPLE_COUNT))
    torch_params = torch_augmentation.sample_params(
        SAMPLE_COUNT, CROP_SIZE, torch.tensor(light_maps), config
    )
    for name, values in torch_params.items():
        actual, expected = (
            np.reshape(samples, (SAMPLE_COUNT, -1))[:, -1]
            for samples in (values.numpy(), getattr(jax_params, name))
        )
        assert stats.ks_2samp(actual, expected).pvalue > 1e-4, name
