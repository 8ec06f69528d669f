import dataclasses

import flax.linen as nn
import numpy as np
import pytest
from helpers import make_image, make_random_model

from nighthaze_jax import load
from nighthaze_jax.errors import UserError
from nighthaze_jax.inference.dehazer import Dehazer
from nighthaze_jax.models.architectures import get_architecture
from nighthaze_jax.models.compact import Compact
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.models.inference_defaults import InferenceDefaults, get_inference_defaults
from nighthaze_jax.models.patchgan import PatchGan
from nighthaze_jax.weights.model_file import Model, load_model, save_model


class UndeclaredNetwork(nn.Module):
    def __call__(self, images):
        return images


class DeclaredNetwork(UndeclaredNetwork):
    inference_defaults = InferenceDefaults(preset="balanced", grayscale_output=True)

    def __call__(self, images):
        return images.mean(axis=-1, keepdims=True).repeat(3, axis=-1)


class CustomFog(FogNetwork):
    pass


class CustomCompact(Compact):
    pass


@pytest.mark.parametrize(
    ("module", "photo_size", "preset"),
    [
        (get_architecture("vit_l"), 224, "fine"),
        (get_architecture("compact"), 512, "balanced"),
        (get_architecture("compact"), 224, "fast"),
        (get_architecture("fog_compact"), 224, "balanced"),
        (get_architecture("fog"), 512, "fast"),
        (UndeclaredNetwork(), 224, "fine"),
        (DeclaredNetwork(), 224, "balanced"),
        (CustomFog(), 224, "fine"),
        (CustomCompact(), 224, "fine"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else None,
)
def test_dehazer_uses_default_preset_of_module(module, photo_size, preset):
    model = Model(module, {}, 224, photo_size)
    assert Dehazer(model).layout == Dehazer(model, preset).layout
    assert "inference_defaults" not in {field.name for field in dataclasses.fields(module)}


def test_dehazer_honors_declared_grayscale_output():
    result = Dehazer(Model(DeclaredNetwork(), {}, 32, 48))(make_image(200, 150))
    assert np.ptp(result, axis=2).max() == 0 < np.ptp(result)


def test_fog_subclass_inherits_capabilities_and_loads_stage_fields(tmp_path):
    trained = CustomFog(4, 1, grey=True, multiplier=False, rounds=1)
    save_model(make_random_model(trained), tmp_path / "model.safetensors")
    module = load_model(tmp_path, CustomFog(4, 1)).module
    assert module == trained
    defaults = get_inference_defaults(module)
    assert (defaults.grayscale_output, defaults.has_uncertainty) == (True, True)
    assert defaults.max_rounds == 8


def test_load_rejects_discriminator(tmp_path):
    save_model(make_random_model(PatchGan(4)), tmp_path / "discriminator")
    with pytest.raises(UserError, match="PatchGan, which does not restore images"):
        load(tmp_path / "discriminator")
