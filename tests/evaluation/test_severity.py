import json

import pytest
from helpers import make_image_directory, read_metrics, run_cli


def run_severity(tmp_path, *flags):
    common_flags = ("-o", tmp_path / "out", "--config", "prior:test", "--metrics", "contrast")
    run_cli("severity", tmp_path / "hazy", *common_flags, *flags)


@pytest.mark.slow
def test_severity_trains_each_percentage_once_and_reports_one_column_each(tmp_path, capsys):
    make_image_directory(tmp_path / "hazy", 2)
    flags = ("--percent", "100,0", "--config.steps=10", "--json", tmp_path / "table.json")
    run_severity(tmp_path, *flags)
    methods = json.loads((tmp_path / "table.json").read_text())["methods"]
    assert list(methods) == ["0-percent", "100-percent"]
    assert all(list(method["images"]) == ["0.png", "1.png"] for method in methods.values())
    mild_loss, severe_loss = (
        read_metrics(tmp_path / "out/runs" / name)[-1]["loss"] for name in methods
    )
    assert mild_loss < severe_loss

    capsys.readouterr()
    run_severity(tmp_path, *flags)
    assert capsys.readouterr().out.count("Resuming from step 10 of 10") == 2
    assert json.loads((tmp_path / "table.json").read_text())["methods"] == methods


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--percent 0,150", "from 0 to 100"),
        ("--percent 0.5", "must list integers"),
        ("--metrics psnr", "compares two images"),
        ("--config refine:test", "only a prior"),
        ("--config.street.share=1", "only a prior"),
        ("--config.augment.severe_fraction=0.5", "use --percent"),
        ("-o hazy/out", "outside"),
    ],
)
def test_severity_rejects_invalid_arguments_before_training(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    make_image_directory(tmp_path / "hazy", 1)
    with pytest.raises(SystemExit, match=message):
        run_severity(tmp_path, *flags.split())
    assert not list(tmp_path.rglob("out"))
