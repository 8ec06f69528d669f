import jax
import numpy as np
import pytest
from helpers import fetch_or_skip, make_image, make_random_model

from nighthaze_jax.models.architectures import get_architecture, get_param_shapes, make_apply_fn
from nighthaze_jax.models.mae import IMAGENET_MEAN, IMAGENET_STD
from nighthaze_jax.runtime.execution import ExecutionSettings
from nighthaze_jax.runtime.platforms import Platform
from nighthaze_jax.weights.convert.mae import MAE_HUB_NAMES, load_mae_checkpoint


@pytest.mark.parametrize(
    ("name", "count"), [("vit_b", 111_655_168), ("vit_l", 329_238_784), ("vit_h", 656_613_452)]
)
def test_vit_parameter_counts_match_mae(name, count):
    shapes = get_param_shapes(get_architecture(name), 224)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


@pytest.mark.slow
def test_pretrained_mae_matches_transformers():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    name = MAE_HUB_NAMES["vit_b"]
    model = fetch_or_skip(lambda: load_mae_checkpoint(name, ""))
    images = np.stack([make_image(224, 224, seed) for seed in range(2)]).astype(np.float32) / 255
    actual = jax.jit(make_apply_fn(model.module))(model.params, images)

    # The hub's config has BERT's epsilon of 1e-12. MAE was trained with 1e-6.
    reference = transformers.ViTMAEForPreTraining.from_pretrained(
        name, mask_ratio=0.0, layer_norm_eps=1e-6
    )
    normalized = torch.tensor((images - IMAGENET_MEAN) / IMAGENET_STD).permute(0, 3, 1, 2)
    with torch.no_grad():
        logits = reference(normalized, noise=torch.arange(196.0).expand(2, -1)).logits
    expected = reference.unpatchify(logits).permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose((actual - IMAGENET_MEAN) / IMAGENET_STD, expected, atol=1e-4, rtol=0)


def test_compact_model_is_identity_at_initialization():
    module, image = get_architecture("compact_tiny"), make_image(32, 48)[None] / np.float32(255)
    output, _ = jax.jit(module.init_with_output)(jax.random.key(0), image)
    np.testing.assert_allclose(output, image, atol=1e-5)


@pytest.mark.parametrize("name", ["vit_tiny", "compact_tiny"])
def test_bfloat16_with_remat_preserves_loss_and_float32_gradients(name):
    model, image = make_random_model(name), make_image(32, 32)[None] / np.float32(255)

    def compute_loss_and_grads(precision, remat):
        predict = make_apply_fn(
            ExecutionSettings(Platform("cpu"), precision, remat).configure_module(model.module)
        )
        loss = jax.jit(jax.value_and_grad(lambda p: ((predict(p, image) - image) ** 2).mean()))
        value, grads = loss(model.params)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(grads)} == {"float32"}
        return value, np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(grads)])

    (loss, grads), (bfloat16_loss, bfloat16_grads) = (
        compute_loss_and_grads("float32", False),
        compute_loss_and_grads("bfloat16", True),
    )
    assert 0 < abs(bfloat16_loss - loss) < 0.03 * loss
    assert np.linalg.norm(bfloat16_grads - grads) < 0.1 * np.linalg.norm(grads)
