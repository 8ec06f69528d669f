import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_image, make_random_model

from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.models.compact import Compact
from nighthaze_jax.models.compact_fog import CompactFog
from nighthaze_jax.models.dino import DinoKeys
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.ops.attention import compute_attention
from nighthaze_jax.runtime.platforms import detect_platform


def compute_relative_error(actual, expected):
    actual, expected = (
        np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("module", "image_size", "token_count"),
    [
        pytest.param(Mae(16, 16, 2, 2, 16, 1, 2), 224, 197, id="mae_b_and_l"),
        pytest.param(Mae(14, 16, 2, 2, 16, 1, 2), 224, 257, id="mae_h"),
        pytest.param(DinoKeys(8, 64, 3), 224, 785, id="dino"),
        pytest.param(Compact(4, 1), 48, 9, id="compact"),
        pytest.param(CompactFog(4, 1), 48, 9, id="compact_fog"),
    ],
)
def test_token_padding_preserves_outputs_and_gradients(module, image_size, token_count):
    params = make_random_model(module, image_size).params
    images = np.stack([make_image(image_size, image_size, seed) for seed in range(2)]) / np.float32(
        255
    )

    def compute_output_and_gradients(token_multiple):
        predict = make_apply_fn(module.clone(token_multiple=token_multiple))

        def apply_vjp(params, images):
            output, vjp = jax.vjp(predict, params, images)
            return output, *vjp(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(apply_vjp).lower(params, images)
        length = token_count + token_multiple - 1
        assert f"x{length}x{length}xf32" in lowered.as_text()
        return lowered.compile()(params, images)

    for padded, unpadded in zip(*map(compute_output_and_gradients, (2, 1)), strict=True):
        assert compute_relative_error(padded, unpadded) < 1e-5


@pytest.mark.skipif(
    not detect_platform().has_cudnn_attention, reason="needs an NVIDIA GPU from Ampere on"
)
@pytest.mark.parametrize(
    ("key_count", "head_dim"), [(197, 64), (197, 32), (257, 80), (785, 64), (196, 64), (9, 16)]
)
def test_cudnn_attention_matches_float32_on_every_row(key_count, head_dim):
    shape = (4, 8, key_count + key_count % 2, 4, head_dim)
    *inputs, cotangent = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)

    def compute_output_and_gradients(dtype, fused):
        def apply_attention(*qkv):
            return compute_attention(*qkv, key_count=key_count, fused=fused)

        output, vjp = jax.vjp(apply_attention, *(x.astype(dtype) for x in inputs))
        return output, *vjp(cotangent.astype(dtype))

    jitted = jax.jit(compute_output_and_gradients, static_argnums=(0, 1))
    with jax.default_matmul_precision("highest"):
        expected = jitted(jnp.float32, False)
    # Freed buffers of NaNs expose any row that the kernel leaves unwritten.
    jax.block_until_ready([jnp.full(shape[1:], jnp.nan, jnp.bfloat16) for _ in range(64)])
    actual = jitted(jnp.bfloat16, True)

    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_array, expected_array) < 1e-2
    assert compute_relative_error(*(x[0][:, -1] for x in (actual, expected))) < 1e-2
    for key_or_value_gradient in actual[2:]:
        np.testing.assert_array_equal(key_or_value_gradient[:, key_count:].astype(float), 0)
