import jax
import pytest
from helpers import ROOT

from nighthaze_jax import load_config
from nighthaze_jax.config.loading import list_stage_names
from nighthaze_jax.configs import VARIANTS
from nighthaze_jax.errors import UserError
from nighthaze_jax.models.architectures import get_architecture
from nighthaze_jax.runtime import platforms
from nighthaze_jax.weights.model_file import load_model

STAGES = ["fog_feedback", "fog_gray", "fog_rgb", "prior", "refine"]


def test_list_stage_names_excludes_helper_modules():
    assert list_stage_names() == STAGES


def test_default_variant_depends_on_data_and_platform(monkeypatch):
    assert load_config("prior").variant == "demo"
    assert load_config("prior", {"data.crop": 64}).variant == "demo"
    assert load_config("configs/prior.py", {"data.clear": "x"}).variant == "compact"
    monkeypatch.setattr(platforms, "detect_platform", lambda: platforms.Platform("tpu"))
    assert load_config("prior", {"data.clear": "x"}).variant == "paper"


def test_explicit_variant_takes_precedence_over_default_variant():
    assert load_config("prior", default_variant="pod").variant == "pod"
    assert load_config("prior:test", default_variant="pod").variant == "test"


@pytest.mark.parametrize(("suffix", "expected_variant"), [("", "demo"), (":test", "test")])
def test_load_config_accepts_path_with_colon(tmp_path, suffix, expected_variant):
    path = tmp_path / "a:b" / "custom.py"
    path.parent.mkdir()
    path.write_text("from nighthaze_jax.configs.refine import get_config")
    config = load_config(f"{path}{suffix}")
    assert (config.stage, config.variant) == ("refine", expected_variant)
    assert config.is_locked


def test_load_config_rejects_file_without_get_config(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(UserError, match=r"empty\.py must define get_config"):
        load_config(str(tmp_path / "empty.py"))


@pytest.mark.parametrize("stage", STAGES)
def test_all_variants_have_the_same_fields(stage):
    configs = [load_config(f"{stage}:{variant}") for variant in VARIANTS]
    assert len({jax.tree.structure(config.to_dict()) for config in configs}) == 1


@pytest.mark.parametrize(("model_name", "config_name"), [("night", "night"), ("fog", "fog_smoke")])
def test_shipped_model_matches_its_config(model_name, config_name):
    config = load_config(f"{ROOT}/configs/shipped/{config_name}.py")
    model = load_model(model_name)
    assert (model.window, model.photo_size) == (config.data.crop, config.data.photo_size)
    assert model.module == get_architecture(config.model.name)
