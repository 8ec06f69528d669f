import pytest
from ml_collections import ConfigDict

from nighthaze_jax.config.validation import validate_ranges
from nighthaze_jax.errors import UserError

RANGES = {"group.field": (0, 1)}


@pytest.mark.parametrize("value", [0, 1, (0, 1), (0.5, 0.5)])
def test_validate_ranges_accepts_inclusive_bounds(value):
    validate_ranges(ConfigDict({"group": {"field": value}}), RANGES)


@pytest.mark.parametrize("value", [-0.1, 1.1, float("nan"), (0, 2), (1, 0)])
def test_validate_ranges_names_field_value_and_bounds(value):
    with pytest.raises(UserError) as error:
        validate_ranges(ConfigDict({"group": {"field": value}}), RANGES)
    assert str(error.value).startswith(f"group.field is {value}; it must be from 0 to 1")
