from pathlib import Path

import pytest
from absl import flags
from ml_collections import ConfigDict

from nighthaze_jax import load_config
from nighthaze_jax.config.overrides import apply_overrides
from nighthaze_jax.errors import UserError


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("steps", "50", 50),
        ("steps", 50, 50),
        ("steps", "1e4", 10_000),
        ("steps", "10_000", 10_000),
        ("seed", "-1", -1),
        ("optimizer.learning_rate", "5e-5", 5e-5),
        ("optimizer.learning_rate", 1 / 3, 1 / 3),
        ("optimizer.clip_norm", 0, 0.0),
        ("remat", "true", True),
        ("remat", True, True),
        ("data.min_max", "False", False),
        ("data.min_max", "0", False),
        ("data.clear", "2024", "2024"),
        ("data.clear", "a=b, c", "a=b, c"),
        ("data.clear", Path("images"), "images"),
        ("model.pretrained", "", ""),
        ("augment.t", "(0.5, 1)", (0.5, 1.0)),
        ("augment.t", "0.5,1", (0.5, 1.0)),
        ("augment.glow_count", [1, 3], (1, 3)),
    ],
)
def test_override_is_converted_to_field_type(field, value, expected):
    assert repr(load_config("prior:paper", {field: value})[field]) == repr(expected)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("steps", "many"),
        ("steps", 1.5),
        ("steps", "inf"),
        ("optimizer.learning_rate", "nan"),
        ("remat", "maybe"),
        ("augment.t", "0.5"),
        ("augment.t", "(0.5,"),
        ("augment.t", "(0.1, 0.2, 0.3)"),
        ("augment.t", "('a', 'b')"),
        ("augment.glow_count", (1.5, 3)),
    ],
)
def test_invalid_override_is_rejected_in_one_line(field, value):
    with pytest.raises(UserError, match=rf"\A{field} cannot be .*; expected a value like .*\Z"):
        load_config("prior:paper", {field: value})


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("batchsize", "did you mean 'batch_size'"),
        ("learning_rate", "did you mean 'optimizer.learning_rate'"),
        ("xyz", "the fields are accumulate, "),
    ],
)
def test_unknown_field_error_suggests_known_fields(field, message):
    with pytest.raises(UserError, match=message):
        load_config("prior:test", {field: 1})


def test_override_supports_none_and_list_defaults():
    config = ConfigDict({"limit": None, "widths": [8]})
    apply_overrides(config, {"limit": "3", "widths": "[16, 32]"})
    assert config.to_dict() == {"limit": 3, "widths": [16, 32]}


def test_lazy_reference_follows_overridden_batch_size():
    base = load_config("fog_gray:pod")
    config = load_config("fog_gray:pod", {"batch_size": str(4 * base.batch_size)})
    assert config.optimizer.learning_rate == pytest.approx(2 * base.optimizer.learning_rate)
    assert config.discriminator.learning_rate == config.optimizer.learning_rate


def test_override_replaces_lazy_reference():
    overrides = {"optimizer.learning_rate": "0.5", "optimizer.warmup_fraction": "0.25"}
    config = load_config("fog_gray:pod", overrides | {"batch_size": "64"})
    assert (config.optimizer.learning_rate, config.optimizer.warmup_fraction) == (0.5, 0.25)
    assert config.discriminator.learning_rate == 0.5


def test_overrides_leave_no_global_state():
    assert [load_config("prior:test", {"steps": steps}).steps for steps in (1, 2)] == [1, 2]
    assert load_config("prior:test").steps == 20
    assert "config" not in flags.FLAGS
