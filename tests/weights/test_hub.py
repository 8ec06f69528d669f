import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from nighthaze_jax.errors import UserError
from nighthaze_jax.weights.hub import fetch_weights

FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The empty snapshot directory of `owner/model` in a temporary hub cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, revision = tmp_path / "models--owner--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (repository / "snapshots" / revision).mkdir(parents=True)
    return repository / "snapshots" / revision


@pytest.fixture
def requested_names(monkeypatch):
    """The files requested from a hub that has none."""
    names = []

    def download_file(repository, name):
        names.append(name)
        raise EntryNotFoundError(name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return names


@pytest.mark.parametrize("cached_names", [FILE_NAMES, FILE_NAMES[1:]])
def test_fetch_returns_first_cached_name_without_request(snapshot, requested_names, cached_names):
    for name in cached_names:
        (snapshot / name).touch()
    assert fetch_weights("owner/model", FILE_NAMES, "retry") == snapshot / cached_names[0]
    assert not requested_names


def test_fetch_requests_every_name_when_none_is_cached(snapshot, requested_names):
    with pytest.raises(UserError, match=r"cannot get the weights 'owner/model'.*; retry"):
        fetch_weights("owner/model", FILE_NAMES, "retry")
    assert tuple(requested_names) == FILE_NAMES
