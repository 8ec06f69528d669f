import sys

import jax
import pytest
from helpers import (
    OFFLINE_ENVIRONMENT,
    ROOT,
    TRAIN_COMMAND,
    make_image_directory,
    read_metrics,
    run_cli,
    run_process,
)

from nighthaze_jax.main import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=prior:test --config.data.clear=absent", "absent does not exist; give"),
        ("--config=prior:test --config.data.clear=empty", "no images in empty; give"),
        ("--config=prior:test --config.data.hazy=empty", "data.hazy: no images"),
        ("--config=prior:test --config.data.daytime=empty", "data.daytime: no images"),
        ("--config=prior:compact", "add --config.data.clear=DIRECTORY"),
        ("--config=prior:test --config.batchsize=4", "did you mean 'batch_size'"),
        ("--config=prior:test --config.learning_rate=1", "did you mean 'optimizer.learning_rate'"),
        ("--config=prior:test --config.steps=many", "expected a value like 20"),
        ("--config=prior:test --config.steps=0", "must be at least 1"),
        ("--config=prior:test --config.accumulate=3", "such as --config.batch_size=9"),
        ("--config=prior:test --config.data.crop=40", "needs a multiple of 16"),
        ("--config=prior:test --config.init_from=absent", "no model at absent"),
        ("--config=prior:test --config.model.pretrained=empty", "cannot get the weights.*none"),
        ("--config=prior:huge", "unknown variant 'huge'; use paper"),
        ("--config=prier", "unknown config 'prier'"),
        ("--config=prior:test --steps=3", "set fields with --config.FIELD"),
    ],
)
def test_main_reports_invalid_input_in_one_line_before_compiling(
    tmp_path, monkeypatch, caplog, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with jax.log_compiles(), pytest.raises(SystemExit, match=message) as exit_info:
        main(flags.split())
    assert "\n" not in str(exit_info.value)
    assert "Compiling" not in caplog.text


def test_train_command_runs_training(tmp_path):
    run_cli("train", "--config=prior:test", "--workdir", tmp_path, "--config.steps", 2)
    assert read_metrics(tmp_path)[-1]["step"] == 2


def test_main_fails_when_pretrained_weights_are_unavailable(tmp_path):
    flags = [
        "--config=prior:paper",
        f"--config.data.clear={make_image_directory(tmp_path / 'clear')}",
    ]
    with pytest.raises(
        AssertionError, match=r"error: cannot get the weights 'facebook/vit-mae-large'"
    ):
        run_process(
            *TRAIN_COMMAND,
            *flags,
            cwd=tmp_path,
            HF_HUB_OFFLINE="1",
            HF_HUB_CACHE=str(tmp_path / "hub"),
        )


@pytest.mark.slow
def test_refine_without_init_from_trains_prior_and_reports_substitute_metric(tmp_path):
    output = run_process(*TRAIN_COMMAND, f"--config={ROOT}/configs/refine.py:test", cwd=tmp_path)
    assert output.startswith("refine:test on 1 x cpu")
    assert "replaces CLIP-IQA" in output
    assert "--config.data.hazy" in output.splitlines()[-1]
    assert read_metrics(tmp_path / "runs/refine-test/prior")[-1]["step"] == 20
    assert read_metrics(tmp_path / "runs/refine-test")[-1]["step"] == 40


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_ignores_user_modules_with_the_same_names(tmp_path, source):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_process(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = tmp_path.glob("dist/*.whl")
    site, project = tmp_path / "site", tmp_path / "project"
    run_process(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "nighthaze_jax"}

    (project / "configs").mkdir(parents=True)
    for name in ("configs/__init__.py", "configs/prior.py", "input_pipeline.py"):
        (project / name).write_text("raise SystemExit('imported a user module')")
    options = {"cwd": project, "PYTHONPATH": str(site)}
    package_path = run_process(
        sys.executable, "-c", "import nighthaze_jax as n; print(n.__file__)", **options
    )
    assert package_path.startswith(str(site))
    run_process(*TRAIN_COMMAND, "--config=prior:test", **options)
    assert read_metrics(project / "runs/prior-test")[-1]["step"] == 20
    run_process(site / "bin/nighthaze", "dehaze", "runs/prior-test/samples", "-o", "out", **options)
    assert (project / "out/000020.png").exists()


@pytest.mark.slow
def test_default_demo_exceeds_input_and_flat_color_psnr_by_3_db(tmp_path):
    output = run_process(
        *TRAIN_COMMAND, "--config=configs/prior.py", cwd=tmp_path, **OFFLINE_ENVIRONMENT
    )
    metrics = read_metrics(tmp_path / "runs/prior-demo")[-1]
    assert metrics["val/psnr"] > max(metrics["val/psnr_input"], metrics["val/psnr_flat"]) + 3
    assert "runs/prior-demo/samples" in output
    assert "--config.data.clear" in output.splitlines()[-1]
