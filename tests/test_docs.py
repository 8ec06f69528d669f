"""Checks the manual's commands, example and links, and the generated reference pages."""

import collections
import itertools
import re
import runpy
import shlex
import sys
import urllib.parse
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    make_image,
    make_image_directory,
    make_random_model,
    read_metrics,
    run_cli,
    run_process,
    save_image,
)
from markdown_it import MarkdownIt

from nighthaze_jax import cli
from nighthaze_jax.cli.parser import load_config_from_arguments
from nighthaze_jax.main import main
from nighthaze_jax.models.mae import Mae
from nighthaze_jax.weights.model_file import save_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE_DIRECTORY = ROOT / "docs/reference"
# Assignments, installation, the tests themselves, and synopses, which have brackets.
SKIPPED_COMMAND = re.compile(r"DATA=|pip |pytest\b|bash \.ci|python docs/|.* \[")


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def list_code_blocks(page, language):
    return [token.content for token in parse_markdown(page) if token.info == language]


def list_commands(page):
    """Returns the argument list of each command in the page's `sh` blocks."""
    commands = []
    for block in list_code_blocks(page, "sh"):
        data_flags = re.search(r'^DATA="(.*?)"', block, re.MULTILINE | re.DOTALL)
        script = block.replace("$DATA", data_flags[1] if data_flags else "").replace("\\\n", " ")
        lines = re.split(r"\n|&&", script)
        commands += [
            shlex.split(line, comments=True)
            for line in lines
            if not SKIPPED_COMMAND.match(line.strip())
        ]
    return list(filter(None, commands))


def list_anchors(page):
    """Returns the anchors that GitHub generates for the page's headings."""
    anchors, counts = [], collections.Counter()
    for token, next_token in itertools.pairwise(parse_markdown(page)):
        if token.type == "heading_open":
            title = "".join(child.content for child in next_token.children)
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.append(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return anchors


def find_broken_links(page):
    """Returns the page's relative links and images whose file or anchor does not exist."""
    tokens = (child for token in parse_markdown(page) for child in token.children or ())
    broken_links = []
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in tokens)):
        url = urllib.parse.urlsplit(urllib.parse.unquote(link))
        if url.scheme:
            continue
        target = page.parent / url.path if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def use_test_variant(flags):
    return [re.sub(r"^(--config=[^:]*)(:\w+)?$", r"\1:test", flag) for flag in flags]


def is_training_command(command):
    return "nighthaze_jax.main" in command or command[:2] == ["nighthaze", "train"]


def save_vit(workdir):
    vit = make_random_model(Mae(width=768, depth=1, heads=12, decoder_depth=1), 224)
    save_model(vit, Path(workdir, "model.safetensors"))


def create_prerequisites(commands, request):
    """Creates the models and checkpoints that a page reads without training them."""
    page_trains = any(map(is_training_command, commands))
    for command in commands:
        match command:
            case ["nighthaze", "import", source, *_]:
                pytest.importorskip("torch", reason="needs the torch extra")
                save_vit("vit")
                run_cli("export", "vit", "-o", source)
            case ["nighthaze", "export", workdir, *_]:
                pytest.importorskip("torch", reason="needs the torch extra")
                if not page_trains:
                    save_vit(workdir)
            case ["nighthaze", "evaluate", *flags] if not {"--metrics", "--model"} & set(flags):
                request.getfixturevalue("clip_weights")
            case ["nighthaze", *flags] if not page_trains:
                for flag, value in itertools.pairwise(flags):
                    if flag == "--model" and value.startswith("runs/"):
                        save_model(make_random_model("fog_tiny"), Path(value, "model.safetensors"))


def run_documented_command(command):
    """Runs training at test size, and a launch script as a dry run."""
    is_shipped_config = any("configs/shipped/" in argument for argument in command)
    match command:
        case ["python", "-m", "nighthaze_jax.main", *flags] | ["nighthaze", "train", *flags] if (
            is_shipped_config
        ):
            # These configs have no test variant, so they are loaded but not trained.
            flags = [flag.replace("configs/shipped/", f"{ROOT}/configs/shipped/") for flag in flags]
            load_config_from_arguments(cli.create_parser().parse_args(["train", *flags]))
        case ["python" | "nighthaze", *flags] if {"--help", "--version"} & set(flags):
            with pytest.raises(SystemExit, match=r"^0$"):
                main(flags[2:]) if command[0] == "python" else run_cli(*flags)
        case ["python", "-m", "nighthaze_jax.main", *flags]:
            main(use_test_variant(flags))
        case ["nighthaze", "train", *flags]:
            run_cli("train", *use_test_variant(flags))
        case ["nighthaze", "severity", *flags]:
            run_cli("severity", *use_test_variant(flags), "--percent=50", "--metrics=edges")
        case ["nighthaze", "plan", *flags] if "--compile" in flags:
            pytest.importorskip("jax_cuda13_plugin", reason="needs the cuda extra")
            run_cli("plan", *use_test_variant(flags))
        case ["nighthaze", *flags]:
            run_cli(*flags)
        case [script, *flags]:
            run_process(ROOT / script, "--dry-run", *flags)


@pytest.fixture
def example_data(tmp_path, monkeypatch):
    """Fills the working directory with small images at the paths that the manual uses."""
    monkeypatch.chdir(tmp_path)
    for name in ("photo.jpg", "foggy.jpg"):
        save_image(tmp_path / name)
    for name in ("ours", "theirs", "hazy", "clear", "photos/clear", "photos/day"):
        make_image_directory(tmp_path / name)
    for split, role in itertools.product(("train", "val"), ("hazy", "GT")):
        make_image_directory(tmp_path / "pairs" / split / role)
    for name in ("hazy", "foggy"):
        save_image(tmp_path / "photos" / name / "dense.png", make_image(256, 256) // 64 + 120)
        save_image(tmp_path / "photos" / name / "thin.png", make_image(256, 256) // 4 + 90)
    for index in (1, 2, 46, 51):
        save_image(tmp_path / f"NH-HAZE/{index:02}_GT.png", make_image(seed=index))
        save_image(tmp_path / f"NH-HAZE/{index:02}_hazy.png", make_image(seed=index) // 2 + 100)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(list_commands, PAGES)), ids=get_page_id)
def test_documented_commands_run_in_order(page, example_data, request):
    commands = list_commands(page)
    create_prerequisites(commands, request)
    for command in commands:
        run_documented_command(command)


@pytest.mark.slow
def test_documented_example_trains_and_loads_custom_module(tmp_path):
    blocks = (block for page in PAGES for block in list_code_blocks(page, "python"))
    example = next(block for block in blocks if "(nn.Module)" in block and ".train(" in block)
    assert run_process(sys.executable, "-c", example, cwd=tmp_path).strip() == "(100, 150, 3) uint8"
    (workdir,) = tmp_path.glob("runs/*")
    first_record, *_, last_record = read_metrics(workdir)
    assert last_record["loss"] < first_record["loss"]


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `a.b` field\n## Results\n## Results\n"
        "[a](#the-ab-field) [b](page.md#results-1) [c](https://example.com) `[d](code.md)`\n\n"
        "| [e](#results-2) | ![f](absent.png) |\n|---|---|\n"
    )
    assert find_broken_links(page) == ["#results-2", "absent.png"]


@pytest.mark.parametrize(("columns", "colors"), [("40", "1"), ("200", "0")])
def test_reference_pages_are_up_to_date_in_any_terminal(monkeypatch, columns, colors):
    monkeypatch.setenv("COLUMNS", columns)
    monkeypatch.setenv("PYTHON_COLORS", colors)
    expected_pages = runpy.run_path(str(REFERENCE_DIRECTORY / "generate.py"))["render_pages"]()
    stale_pages = [
        name
        for name, text in expected_pages.items()
        if (REFERENCE_DIRECTORY / name).read_text(encoding="utf-8") != text
    ]
    assert not stale_pages, f"{stale_pages} are stale; run `python docs/reference/generate.py`."
