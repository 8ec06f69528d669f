"""Random sampling for the haze and fog simulations."""

import math

import jax
import jax.numpy as jnp

Range = tuple[float, float]


class UniformSampler:
    """Serves slices of one `jax.random.uniform(key, (count,))`, so XLA compiles one RNG kernel.

    Each method consumes `math.prod(shape)` of the `count` values, and returns an array of `shape`.
    """

    def __init__(self, key: jax.Array, count: int) -> None:
        self._values = jax.random.uniform(key, (count,))
        self._offset = 0

    def sample_uniform(self, low: float = 0, high: float = 1, *shape: int) -> jax.Array:
        """Samples uniformly from [low, high)."""
        start, self._offset = self._offset, self._offset + math.prod(shape)
        return low + (high - low) * self._values[start : self._offset].reshape(shape)

    def sample_log_uniform(self, low: float, high: float, *shape: int) -> jax.Array:
        """Samples from [low, high) with a uniformly distributed logarithm."""
        return jnp.exp(self.sample_uniform(math.log(low), math.log(high), *shape))

    def sample_bernoulli(self, probability: float | jax.Array, *shape: int) -> jax.Array:
        """Samples booleans that are true with `probability`."""
        return self.sample_uniform(0, 1, *shape) < probability


def sample_smooth_noise(key: jax.Array, height: int, width: int, count: int) -> jax.Array:
    """Returns three-octave noise [height, width, count], with mean 0 and a deviation near 1."""
    coarse, medium, fine = jax.random.normal(key, (3, 16, 16, count))
    base = jax.image.resize(coarse[:3, :3], fine.shape, "cubic")
    detail = 0.4 * jax.image.resize(medium[:7, :7], fine.shape, "cubic") + 0.12 * fine
    return jax.image.resize(base + detail, (height, width, count), "cubic")
