import argparse
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_trees_equal, make_image, run_cli, run_process

from nighthaze_jax.models.architectures import make_apply_fn
from nighthaze_jax.models.mae import Mae, compute_sincos_positions
from nighthaze_jax.weights.model_file import load_model

torch = pytest.importorskip("torch", reason="needs the torch extra")
vit = pytest.importorskip("nighthaze_jax.benchmark.baselines.vit")


@pytest.fixture(scope="module")
def torch_model():
    """ViT-B's widths with one block in each half, as PyTorch initializes them."""
    torch.manual_seed(0)
    model = vit.Vit(Mae(width=768, depth=1, heads=12, decoder_depth=1), 224)
    for table in (model.pos_embed, model.decoder_pos_embed):
        table.copy_(torch.tensor(compute_sincos_positions(14, 14, table.shape[2])))
    return model


@pytest.fixture
def authors_file(torch_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = {f"module.{name}": value for name, value in torch_model.state_dict().items()}
    torch.save({"epoch": 3, "step": 20_000, "Dehaze": weights}, "authors.pth.tar")
    return Path("authors.pth.tar")


def test_import_matches_torch_output_and_export_round_trips(torch_model, authors_file):
    run_cli("import", authors_file, "-o", "imported.safetensors")
    model, image = load_model("imported.safetensors"), make_image(224, 224)[None] / np.float32(255)
    with torch.no_grad():
        expected = torch_model(torch.tensor(image).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    actual = jax.jit(make_apply_fn(model.module))(model.params, image)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)

    run_cli("export", "imported.safetensors", "-o", "exported.pth.tar")
    exported, original = (
        torch.load(name, weights_only=True) for name in ("exported.pth.tar", authors_file)
    )
    assert exported.keys() == original.keys()
    torch.testing.assert_close(exported["Dehaze"], original["Dehaze"], atol=0, rtol=0)


def test_import_reads_mae_training_checkpoint(torch_model, authors_file):
    content = {"model": torch_model.state_dict(), "args": argparse.Namespace(epochs=1)}
    torch.save(content, "mae.pth")
    run_cli("import", "mae.pth", "-o", "a")
    run_cli("import", authors_file, "-o", "b")
    assert_trees_equal(load_model("a").params, load_model("b").params)


def test_import_reads_pytorch_model_bin_when_torch_is_not_importable(torch_model, tmp_path):
    torch.save(torch_model.state_dict(), tmp_path / "pytorch_model.bin")
    program = "import sys; sys.modules['torch'] = None; from nighthaze_jax import cli; cli.main()"
    run_process(sys.executable, "-c", program, "import", tmp_path, "-o", tmp_path / "imported")
    actual = load_model(tmp_path / "imported").params["cls_token"]
    np.testing.assert_array_equal(np.ravel(actual), torch_model.cls_token.detach().ravel())


def test_import_reports_each_kind_of_invalid_file(torch_model, authors_file):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    Path("truncated").write_bytes(authors_file.read_bytes()[:100_000])
    Path("page").write_text("\n<!DOCTYPE html><title>Virus scan warning</title>")
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(), "other")
    torch.save({k: v for k, v in torch_model.state_dict().items() if "decoder" not in k}, "encoder")
    torch.save({"Dehaze": DirectoryCreator()}, "program")
    torch.save(torch_model.state_dict(), "old", _use_new_zipfile_serialization=False)
    messages = {
        "old": "before PyTorch 1.6",
        "truncated": "is truncated or corrupt",
        "page": "a web page",
        "other": "another architecture",
    }
    for name, message in (
        messages | {"encoder": "without MAE's decoder", "program": "run code"}
    ).items():
        with pytest.raises(SystemExit, match=message):
            run_cli("import", name, "-o", "out")
    assert not Path("executed").exists()
    assert not Path("out").exists()


def test_import_and_export_reject_overwrite_and_non_vit_model(authors_file, tiny_model):
    with pytest.raises(SystemExit, match="never replaced"):
        run_cli("import", authors_file, "-o", authors_file, "--overwrite")
    with pytest.raises(SystemExit, match="add --overwrite"):
        run_cli("export", tiny_model, "-o", authors_file)
    with pytest.raises(SystemExit, match="only MAE's ViT"):
        run_cli("export", tiny_model, "-o", "new.pth.tar")
