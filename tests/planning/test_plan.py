import json

import jax
import numpy as np
import pytest
from helpers import run_cli

from nighthaze_jax import load_config
from nighthaze_jax.errors import UserError
from nighthaze_jax.planning.costs import count_flops
from nighthaze_jax.planning.plan import estimate_step, find_layout
from nighthaze_jax.planning.targets import parse_target


@pytest.mark.parametrize(
    ("name", "devices"), [("8xH100", 8), ("h200", 1), ("v5e-256", 256), ("2xv5p-128", 128)]
)
def test_parse_target_counts_devices(name, devices):
    assert parse_target(name)[1] == devices


@pytest.mark.parametrize("name", ["v5e", "0xH100", "H100-8", "v4-1", "8xRTX", ""])
def test_parse_target_rejects_invalid_name_with_examples(name):
    with pytest.raises(UserError, match="v5e-256"):
        parse_target(name)


def test_count_flops_counts_scan_iterations_and_skips_dead_code():
    def apply_scan(x):
        _ = x @ x
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=3)[0]

    assert count_flops(jax.make_jaxpr(apply_scan)(np.ones((5, 5))).jaxpr) == 3 * 2 * 5**3


def test_plan_reports_402_gflop_per_image_for_paper_prior(capsys):
    run_cli("plan", "--config=prior", "--target=8xH100")
    output = capsys.readouterr().out
    assert "data 8 x fsdp 1" in output
    assert float(output.split("Work per step: ")[1].split()[0]) == pytest.approx(0.402 * 128, 0.005)
    assert f"{2 * 7 / 8 * 2 * 0.329238784:.3g} GB sent" in output


def test_find_layout_raises_accumulation_until_step_fits():
    config, spec = load_config("prior:compact", {"batch_size": 512}), parse_target("v5e-4")[0]
    config.precision = "float32"
    small_spec = spec._replace(
        memory_bytes=estimate_step(config, 4, spec.platform).memory_bytes / 2
    )
    estimate = find_layout(config, small_spec, 4)
    assert estimate.config.accumulate == 4
    assert estimate.memory_bytes < small_spec.memory_bytes
    with pytest.raises(UserError, match="the smallest layout needs"):
        find_layout(load_config("prior:test"), spec._replace(memory_bytes=1), 8)


def test_json_has_the_estimate_and_no_compiled_section_without_compile(tmp_path):
    for target in ("v5e-4", "v5e-8"):  # The second report replaces the first.
        run_cli("plan", "--config=prior:test", "--target", target, "--json", tmp_path / "plan.json")
    record = json.loads((tmp_path / "plan.json").read_text())
    assert record["mesh"] == {"data": 8, "fsdp": 1}
    assert record["estimate"]["memory_bytes"] > record["estimate"]["state_bytes"] > 0
    assert "compiled" not in record


def test_compile_rejects_a_tpu_target():
    with pytest.raises(SystemExit, match="--compile needs an NVIDIA --target"):
        run_cli("plan", "--config=prior:test", "--target=v5e-8", "--compile")
