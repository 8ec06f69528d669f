import shlex
import sys
import tomllib

import pytest
from helpers import ROOT, run_cli, run_process

from nighthaze_jax import cli, load_config
from nighthaze_jax.cli.parser import get_overrides, load_config_from_arguments
from nighthaze_jax.main import main


def parse_arguments(command_line):
    return cli.create_parser().parse_args(shlex.split(command_line))


def capture_output(capsys, entry_point, command_line):
    """Returns the output of a command line that exits with status 0 while it is parsed."""
    with pytest.raises(SystemExit) as exit_info:
        entry_point(shlex.split(command_line))
    assert exit_info.value.code == 0
    return capsys.readouterr().out


@pytest.fixture(autouse=True)
def disable_color(monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")


@pytest.mark.parametrize(
    ("flags", "field", "expected"),
    [
        ("--config.steps=7", "steps", 7),
        ("--config.steps 7", "steps", 7),
        ("--config.steps=3 --config.steps 7", "steps", 7),
        ("--config.remat", "remat", True),
        ("--config.gate.enabled false", "gate.enabled", False),
        ("--config.gate.threshold -1e-3", "gate.threshold", -1e-3),
        ("--config.augment.t=0,1 --config.augment.t '(0.1, 0.2)'", "augment.t", (0.1, 0.2)),
        ("'--config.data.hazy=night images/a=b'", "data.hazy", "night images/a=b"),
        ("--config.gate.clip_weights=", "gate.clip_weights", ""),
    ],
)
def test_override_flag_sets_field_before_or_after_config(flags, field, expected):
    for command_line in (f"--config refine:test {flags}", f"{flags} --config=refine:test"):
        config = load_config_from_arguments(parse_arguments(f"train {command_line}"))
        assert config[field] == expected


def test_override_value_is_not_parsed_as_positional_argument():
    arguments = parse_arguments("severity --config.steps 5 hazy -o out")
    assert (arguments.hazy.name, get_overrides(arguments)) == ("hazy", {"steps": "5"})


def test_plan_defaults_to_paper_variant():
    arguments = parse_arguments("plan --config=prior --target=8xH100")
    assert load_config_from_arguments(arguments).variant == "paper"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("dehaze a.png -o out --config.steps=1", "unrecognized arguments: --config.steps=1"),
        ("train", "required: --config"),
        ("train --config=prior:test --process-id=0", "must be set together"),
    ],
)
def test_usage_error_exits_with_status_2(capsys, command_line, message):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*command_line.split())
    assert exit_info.value.code == 2
    assert message in capsys.readouterr().err


def test_version_matches_pyproject(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capture_output(capsys, cli.main, "--version") == f"nighthaze {version}\n"


def test_train_command_and_main_module_have_the_same_options(capsys):
    command_help = capture_output(capsys, cli.main, "train --help")
    module_help = capture_output(capsys, main, "--help")
    assert "--workdir" in command_help
    assert command_help.partition("\n\n")[2] == module_help.partition("\n\n")[2]


def test_help_lists_fields_as_flags_that_reproduce_the_config(capsys):
    output = capture_output(capsys, main, "--help --config=prior:pod --config.batch_size=64")
    field_flags = output.partition("(variant pod):\n")[2]
    assert "  --config.batch_size=64\n" in field_flags
    config = load_config_from_arguments(parse_arguments(f"train --config=prior:test {field_flags}"))
    assert config.to_dict() == load_config("prior:pod", {"batch_size": 64}).to_dict()


def test_help_reports_unknown_config_in_one_line():
    with pytest.raises(SystemExit, match="error: unknown config 'prier'"):
        main(["--config=prier", "--help"])


def test_help_with_config_imports_no_heavy_library():
    script = (
        "import atexit, sys; from nighthaze_jax import cli;"
        "atexit.register(lambda: print(*sys.modules)); cli.main()"
    )
    output = run_process(sys.executable, "-c", script, "train", "--config=prior", "--help")
    modules = set(output.splitlines()[-1].split())
    assert "ml_collections" in modules
    assert not {"jax", "numpy", "pyvips"} & modules
