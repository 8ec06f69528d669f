"""The camera simulation for synthetic haze and fog: sensor noise, JPEG loss and quantization."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from nighthaze_jax.ops.image import gaussian_blur

_BLOCK_SIZE = 8
_DCT = scipy.fft.dct(np.eye(_BLOCK_SIZE, dtype=np.float32), axis=0, norm="ortho")
_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32
)


def simulate_camera(
    key: jax.Array, image: jax.Array, noise: jax.Array, step: jax.Array
) -> jax.Array:
    """Adds luma noise, low-frequency chroma noise and JPEG loss, and quantizes to 8 bits.

    Args:
        key: A random key.
        image: [h, w, 3] in [0, 1], as is the result.
        noise: The standard deviation of the luma noise.
        step: As in `simulate_jpeg`.
    """
    luma, chroma = jnp.split(jax.random.normal(key, (*image.shape[:2], 4)), [1], axis=-1)
    noisy = image + noise * (luma + 1.5 * gaussian_blur(chroma, 1.0))
    return round_to_8_bits(simulate_jpeg(jnp.clip(noisy, 0, 1), step))


def round_to_8_bits(image: jax.Array) -> jax.Array:
    """Clips to [0, 1] and quantizes, so a model cannot use precision that image files lack."""
    return jnp.round(jnp.clip(image, 0, 1) * 255) / 255


def simulate_jpeg(image: jax.Array, step: jax.Array) -> jax.Array:
    """Quantizes the DCT of each 8x8 block, more coarsely for chroma and for high frequencies.

    Args:
        image: [h, w, 3] in [0, 1].
        step: The quantization step of the luma DC coefficient, in 8-bit levels. It is about 8 at
            JPEG quality 75.
    """
    height, width, _ = image.shape
    padded = jnp.pad(image, ((0, -height % _BLOCK_SIZE), (0, -width % _BLOCK_SIZE), (0, 0)), "edge")
    blocks = padded.reshape(-1, _BLOCK_SIZE, padded.shape[1] // _BLOCK_SIZE, _BLOCK_SIZE, 3)
    frequencies = np.add.outer(np.arange(_BLOCK_SIZE), np.arange(_BLOCK_SIZE))
    scales = 1 + frequencies**1.5 / 8
    steps = (step + 1e-3) / 255 * scales[:, None, :, None] * np.array([1, 2, 2])

    quantized = jnp.round(_transform_blocks(blocks, _DCT, _RGB_TO_YCBCR) / steps) * steps
    decoded = _transform_blocks(quantized, _DCT.T, np.linalg.inv(_RGB_TO_YCBCR))
    return decoded.reshape(padded.shape)[:height, :width]


def _transform_blocks(blocks: jax.Array, basis: np.ndarray, color_matrix: np.ndarray) -> jax.Array:
    """Applies `basis` [8, 8] and `color_matrix` [3, 3] to `blocks` [rows, 8, columns, 8, 3]."""
    return jnp.einsum(
        "uy,vx,dc,aybxc->aubvd", basis, basis, color_matrix, blocks, precision="highest"
    )
