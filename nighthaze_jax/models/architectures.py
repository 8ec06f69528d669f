"""The built-in architectures by name, their serialization, and pure functions of a module."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nighthaze_jax.errors import UserError
from nighthaze_jax.models.compact import Compact
from nighthaze_jax.models.compact_fog import CompactFog
from nighthaze_jax.models.fog import FogNetwork
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.models.patchgan import PatchGan
from nighthaze_jax.runtime.execution import MODULE_FIELDS

ARCHITECTURES: dict[str, nn.Module] = {
    "vit_b": Mae(width=768, depth=12, heads=12),
    "vit_l": Mae(),
    "vit_h": Mae(patch=14, width=1280, depth=32, heads=16),
    "vit_tiny": Mae(8, 32, 2, 2, decoder_width=32, decoder_depth=1, decoder_heads=2),
    "compact": Compact(),
    "compact_tiny": Compact(width=8, depth=1),
    "fog": FogNetwork(),
    "fog_tiny": FogNetwork(width=4, depth=1),
    "fog_compact": CompactFog(),
}
# Stored in model files, so these names never change.
_FAMILIES: dict[str, type[nn.Module]] = {
    "mae": Mae,
    "compact": Compact,
    "fog": FogNetwork,
    "compact_fog": CompactFog,
    "patchgan": PatchGan,
}


def get_architecture(name: str) -> nn.Module:
    """Returns the built-in module that the config field `model.name` selects."""
    if name not in ARCHITECTURES:
        raise UserError(f"model.name is {name!r}; use one of {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def serialize_module(module: nn.Module) -> dict[str, Any]:
    """Returns the family and the fields that define the module's function, as JSON values."""
    fields = {
        field.name: value
        for field in dataclasses.fields(module)
        if field.name not in (*MODULE_FIELDS, "parent", "name")
        and isinstance(value := getattr(module, field.name), int | float | str)
    }
    for family, module_class in _FAMILIES.items():
        if type(module) is module_class:
            return {"family": family, "fields": fields}
    return {"family": "custom", "class": type(module).__name__, "fields": fields}


def deserialize_module(description: dict[str, Any], origin: str) -> nn.Module:
    """Inverts `serialize_module` for a built-in family. `origin` names the file in errors."""
    if description["family"] == "custom":
        raise UserError(
            f"{origin} holds the custom module {description['class']}; in Python, pass it with "
            f"`nighthaze_jax.load(path, module={description['class']}(...))`."
        )
    return _FAMILIES[description["family"]](**description["fields"])


def make_apply_fn(module: nn.Module, method: str = "__call__") -> Callable[[Any, Any], jax.Array]:
    """Returns `method` of the module as a function from (params, images) to float32 images."""
    return lambda params, images: jnp.asarray(
        module.apply({"params": params}, images, method=method), "float32"
    )


def init_params(module: nn.Module, key: jax.Array, window: int) -> dict[str, Any]:
    """Returns initial parameters for RGB inputs of `window` x `window` pixels."""
    variables = module.init(key, jnp.zeros((1, window, window, 3)))
    if set(variables) != {"params"}:
        raise UserError(
            f"{type(module).__name__} has the collections {sorted(variables)}; a model needs "
            "`params` and no others, so replace batch norm by layer norm."
        )
    return dict(variables["params"])


def get_param_shapes(module: nn.Module, window: int) -> dict[str, Any]:
    """Returns the result of `init_params` as `jax.ShapeDtypeStruct`s, without computing it."""
    return jax.eval_shape(lambda: init_params(module, jax.random.key(0), window))
