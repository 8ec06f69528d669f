import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import make_image, run_cli, save_image
from skimage import metrics

NAME_WITH_MARKUP = "<img src=x onerror=document.title=1> [bold]'\".png"
NAMES = ("a.png", NAME_WITH_MARKUP, "sub/c.png")


@pytest.fixture(autouse=True)
def image_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, error) in enumerate(zip(NAMES, (2, 20, 8), strict=True)):
        clear = make_image(120, 160, seed) - 60
        save_image(Path("clear", name).with_suffix(".BMP"), clear)
        save_image(Path("hazy", name), clear // 2 + 100)
        save_image(Path("proposed", name), clear + error)
        save_image(Path("baseline", name), clear + 30)


def run_evaluate(*arguments):
    run_cli("evaluate", *arguments, "--json", "scores.json")
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize(("flag", "name"), [("--json", "config.json"), ("--html", "index.html")])
def test_evaluate_replaces_only_its_own_report_without_overwrite(flag, name):
    arguments = "evaluate", "proposed", "--metrics=edges", flag, name
    Path(name).write_text('{"format_version": 1}')
    with pytest.raises(SystemExit, match=f"{name} exists; add --overwrite"):
        run_cli(*arguments)
    assert Path(name).read_text() == '{"format_version": 1}'
    run_cli(*arguments, "--overwrite")
    run_cli(*arguments, "--metrics=contrast")
    assert "RMS contrast" in Path(name).read_text()


def test_evaluate_pairs_images_by_name_and_reports_protocol(capsys):
    metric_names = "psnr,ssim,dark_channel,edges,lamps"
    result = run_evaluate(
        "proposed",
        "baseline",
        "--reference",
        "clear",
        "--inputs",
        "hazy",
        "--metrics",
        metric_names,
    )
    clear = make_image(120, 160, 2) - 60
    expected = metrics.peak_signal_noise_ratio(clear, clear + 8)
    assert result["images"]["sub/c.png"]["psnr"] == pytest.approx(expected, abs=1e-4)
    assert result["mean"]["psnr"] == pytest.approx(
        np.mean(20 * np.log10(255 / np.array([2, 20, 8])))
    )
    assert result["methods"]["baseline"]["mean"]["psnr"] == pytest.approx(20 * np.log10(255 / 30))
    assert result["mean"]["edges_ratio"] == pytest.approx(2, rel=0.03)
    assert result["mean"]["lamps"] is None
    assert result["protocol"]["size"] == "original"

    lines = capsys.readouterr().out.splitlines()
    assert ["metric", "(inputs)", "proposed", "baseline"] in map(str.split, lines)
    assert any(line.startswith("color space: RGB") for line in lines)


def test_evaluate_reports_failed_image_and_excludes_it_from_means(capsys):
    save_image(Path("proposed/a.png"), make_image(30, 30))
    with pytest.raises(SystemExit, match=r"\b1 image"):
        run_evaluate("proposed", "--reference", "clear", "--metrics", "psnr")
    assert "is 30x30, but its match in --reference is 160x120" in capsys.readouterr().out
    assert set(json.loads(Path("scores.json").read_text())["images"]) == set(NAMES[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("proposed --metrics psnr", "add --reference"),
        ("proposed --metrics sharpness", "unknown metric 'sharpness'"),
        ("proposed --reference clear/sub", "no match for"),
        ("proposed --clip-weights hazy", "cannot get the weights"),
        ("proposed --metrics musiq", "install the `iqa` extra"),
        ("proposed --html proposed/a.png", "a.png exists; add --overwrite"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiqa", None)
    with pytest.raises(SystemExit, match=message):
        run_evaluate(*arguments.split())


@pytest.mark.slow
def test_evaluate_defaults_to_clip_iqa_and_reports_its_weights(clip_weights):
    result = run_evaluate("proposed")
    assert 0 < result["mean"]["clipiqa"] < 1
    assert "resnet50_clip" in result["protocol"]["metrics"]["clipiqa"]


def test_html_report_embeds_results_and_inputs_with_their_scores():
    run_evaluate("proposed", "--inputs", "hazy", "--metrics", "edges", "--html", "p.html")
    page = Path("p.html").read_text()
    scores = json.loads(Path("scores.json").read_text())
    assert page.count('src="data:image/jpeg;base64,') == 2 * len(NAMES)
    assert f"<td>{scores['mean']['edges']:.4f}</td>" in page
    assert f"<dd>{scores['images']['a.png']['edges']:.4f}</dd>" in page
    assert "worst edges first" in page
    assert "<img src=x" not in page


@pytest.fixture
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in disabled_features)]
    for flag in flags + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def test_html_report_is_self_contained_sortable_and_escapes_names(browser):
    run_evaluate(
        "proposed",
        "--reference",
        "clear",
        "--inputs",
        "hazy",
        "--metrics",
        "psnr",
        "--html",
        "p.html",
    )
    for directory in ("proposed", "hazy", "clear"):
        shutil.rmtree(directory)
    browser.get(Path("p.html").resolve().as_uri())

    def select_elements(selector):
        return browser.find_elements("css selector", selector)

    assert [name.text for name in select_elements("figure b")] == [
        NAME_WITH_MARKUP,
        "sub/c.png",
        "a.png",
    ]
    assert browser.title == "NightHaze evaluation"
    assert [image.get_property("naturalWidth") for image in select_elements("img")] == [160] * 6
    select_elements("option")[1].click()
    assert [name.text for name in select_elements("figure b")] == [
        "a.png",
        "sub/c.png",
        NAME_WITH_MARKUP,
    ]

    initial_clip_path = select_elements(".before")[0].value_of_css_property("clip-path")
    select_elements("input")[0].send_keys("\ue011")  # The Home key.
    assert "50%" in initial_clip_path
    assert "100%" in select_elements(".before")[0].value_of_css_property("clip-path")
