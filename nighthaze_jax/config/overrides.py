"""Applies `--config.FIELD=VALUE` overrides through `ml_collections.config_flags`."""

import ast
import contextlib
import difflib
import math
from collections.abc import Mapping
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from nighthaze_jax.errors import UserError


def flatten_config(config: ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Returns the values by dotted field name, in sorted order, with lazy references resolved."""
    # `flax.traverse_util` would import JAX, which `--help` must not wait for.
    fields: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            fields |= flatten_config(value, f"{prefix}{name}.")
        else:
            fields[prefix + name] = value
    return fields


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Sets fields in place. `overrides` maps dotted names to values or their command-line text."""
    defaults = flatten_config(config)
    for field, value in overrides.items():
        # The errors of config_flags span several lines, and suggest only sibling fields.
        if field not in defaults:
            raise UserError(f"unknown config field {field!r}; {_suggest_field(field, defaults)}")
        try:
            _set_field(config, field, value, defaults[field])
        except (flags.Error, ValueError, TypeError, SyntaxError, OverflowError) as error:
            raise UserError(
                f"{field} cannot be {value!r}; expected a value like {defaults[field]!r}."
            ) from error


def _set_field(config: ConfigDict, field: str, value: Any, default: Any) -> None:
    if isinstance(default, bool | int | float | str):
        _parse_flag(config, field, _format_scalar(value, default))
        return
    # config_flags has no parser for None or a list. Its tuple parser checks neither the length
    # nor the element types, so the value would fail only when the step is traced.
    literal = ast.literal_eval(value) if isinstance(value, str) else value
    config.update_from_flattened_dict({field: _cast_literal(literal, default)})


def _parse_flag(config: ConfigDict, field: str, text: str) -> None:
    """Parses `--config.FIELD=TEXT` into `config`."""
    argv = ["nighthaze", f"--config.{field}={text}"]
    flag_values = flags.FlagValues()  # The global FLAGS allows one definition per process.
    config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
    flag_values(argv)


def _format_scalar(value: Any, default: bool | float | str) -> str:
    """Returns flag text. absl's parsers reject `1e4` for an integer and accept NaN for a float."""
    text = str(value)
    if type(default) is int:
        with contextlib.suppress(ValueError):
            if not text.isdecimal() and float(text).is_integer():
                return str(int(float(text)))
    if isinstance(default, float) and math.isnan(float(text)):
        raise ValueError("NaN is not a valid value")
    return text


def _cast_literal(literal: Any, default: Any) -> Any:
    """Returns `literal` in the type of `default`, or raises if the cast would change it."""
    if default is None:
        return literal
    if isinstance(default, tuple):
        return tuple(_cast_literal(*pair) for pair in zip(literal, default, strict=True))
    if (converted := type(default)(literal)) != literal:
        raise ValueError(f"{literal!r} is not of type {type(default).__name__}")
    return converted


def _suggest_field(field: str, known_fields: Mapping[str, Any]) -> str:
    suffix = "." + field.rpartition(".")[2]
    matches = [name for name in known_fields if name.endswith(suffix)]
    matches = matches or difflib.get_close_matches(field, known_fields, n=1)
    if matches:
        return f"did you mean {matches[0]!r}?"
    return f"the fields are {', '.join(known_fields)}."
