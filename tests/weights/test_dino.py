import jax
import numpy as np
import pytest
from helpers import fetch_or_skip, make_image

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.models.mae import IMAGENET_MEAN, IMAGENET_STD
from nighthaze_jax.weights.convert.dino import load_dino_checkpoint

torch = pytest.importorskip("torch", reason="needs the torch extra")


def assert_keys_match(source, reference, norm, project, size, **options):
    """`project` makes the keys from the output of `norm`, the first layer of the last block."""
    images, norm_outputs = make_image(size, size)[None] / np.float32(255), []
    norm.register_forward_hook(lambda *arguments: norm_outputs.append(arguments[-1]))
    with torch.no_grad():
        reference.eval()(
            torch.tensor((images - IMAGENET_MEAN) / IMAGENET_STD).movedim(3, 1), **options
        )
        expected = project(norm_outputs[0])
    module, params = load_dino_checkpoint(str(source), size, "")
    actual = jax.jit(make_apply_fn(module))(params, images)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def find_key_layer(block):
    (layer,) = (m for name, m in block.named_modules() if name.endswith((".key", ".k_proj")))
    return layer


def get_last_block(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[-1]


def perturb_weights(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("size", [32, 48])
def test_keys_match_transformers_vit_with_random_weights(tmp_path, size):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 512, "image_size": 32, "patch_size": 8, "layer_norm_eps": 1e-6}
    model = perturb_weights(transformers.ViTModel(transformers.ViTConfig(**sizes)))
    model.save_pretrained(tmp_path)
    block = get_last_block(model)
    layers = block.layernorm_before, find_key_layer(block)
    assert_keys_match(tmp_path, model, *layers, size, interpolate_pos_encoding=True)


@pytest.mark.slow
def test_keys_match_timm_vit_b_8_with_random_weights(tmp_path):
    timm = pytest.importorskip("timm", reason="needs the dev extra")
    model = timm.create_model("vit_base_patch8_224.dino", pretrained=False)
    torch.save(model.state_dict(), tmp_path / "dino.pth")
    block = model.blocks[-1]
    keys = block.norm1, lambda x: block.attn.qkv(x).chunk(3, -1)[1]
    assert_keys_match(tmp_path / "dino.pth", model, *keys, 224)


@pytest.mark.slow
@pytest.mark.parametrize("size", [84, 224])
def test_keys_match_transformers_with_pretrained_dinov2(size):
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    fetch_or_skip(lambda: load_dino_checkpoint(name, size, ""))
    model = transformers.Dinov2Model.from_pretrained(name)
    block = get_last_block(model)
    assert_keys_match(name, model, block.norm1, find_key_layer(block), size)


def test_load_dino_checkpoint_rejects_other_architecture(tmp_path):
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), tmp_path / "other")
    with pytest.raises(UserError, match="not DINO's ViT"):
        load_dino_checkpoint(str(tmp_path / "other"), 224, "")
