"""The networks that a fog stage exports, and that the next stage is initialized from."""

import logging
import os
from typing import NamedTuple

import flax.linen as nn
from ml_collections import ConfigDict

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import get_architecture, get_param_shapes
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.weights.model_file import Model, load_model, locate_model

_log = logging.getLogger(__name__)


class Networks(NamedTuple):
    """The models in a workdir. Each is stored as `FIELD.safetensors`.

    Attributes:
        model: The generator.
        grey: The frozen grayscale network.
        discriminator: The discriminator.
    """

    model: Model
    grey: Model | None = None
    discriminator: Model | None = None


def load_networks(source: str | os.PathLike[str], module: nn.Module | None = None) -> Networks:
    """Loads a generator, and the other two networks if its directory contains them.

    Args:
        source: A workdir or a model file.
        module: The custom `FogNetwork` that the generators were trained with, if any.
    """
    model_path = locate_model(source)
    model = load_model(model_path, module)
    if not isinstance(model.module, FogNetwork):
        raise UserError(
            f"init_from={source} must contain a FogNetwork, got {type(model.module).__name__}; "
            "use the workdir of a fog stage."
        )

    def load_sibling_model(name: str, custom_module: nn.Module | None) -> Model | None:
        path = model_path.parent / f"{name}.safetensors"
        return load_model(path, custom_module) if path.is_file() else None

    grayscale_model = model if model.module.grey else load_sibling_model("grey", module)
    discriminator = load_sibling_model("discriminator", None)
    if discriminator is None:
        _log.info(
            "discriminator.safetensors not found in %s; initializing a new discriminator.",
            model_path.parent,
        )
    return Networks(model, grayscale_model, discriminator)


def make_abstract_networks(config: ConfigDict) -> Networks:
    """Returns the result of `fog_gray` for `model.name`, with shapes in place of parameters."""
    module, crop_size = get_architecture(config.model.name), config.data.crop
    if not isinstance(module, FogNetwork):
        raise UserError(f"model.name must be fog or fog_compact, got {config.model.name!r}.")
    module = module.clone(grey=True)
    model = Model(module, get_param_shapes(module, crop_size), crop_size, config.data.photo_size)
    return Networks(model, grey=model)
