"""Real processes under `jax.distributed`, with their coordinator on loopback."""

import signal
import sys

import numpy as np
import pytest
from helpers import (
    make_image_directory,
    read_metrics,
    read_until,
    run_process,
    start_training,
    wait_for_exit,
)
from jax.flatten_util import ravel_pytree

from nighthaze_jax import load_config, train
from nighthaze_jax.weights.model_file import load_model


def assert_same_curve(first, second):
    for one, other in zip(read_metrics(first), read_metrics(second), strict=True):
        assert one == pytest.approx(other, rel=5e-3, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["prior", "refine", "fog_gray"])
def test_two_hosts_with_fsdp_accumulation_and_remat_match_one_device(prior_run, tmp_path, stage):
    fields = {"init_from": "" if "fog" in stage else prior_run, "batch_size": 16, "steps": 10}
    fields |= {"optimizer.learning_rate": 1e-3, "log_every": 5}
    one = train(load_config(f"{stage}:test", fields), tmp_path / "one")

    fields |= {"mesh.fsdp": 8, "accumulate": 2, "remat": True}
    flags = [f"--config={stage}:test", *(f"--config.{k}={v}" for k, v in fields.items())]
    first, second = wait_for_exit(
        start_training(*flags, f"--workdir={tmp_path / 'two'}", hosts=2, JAX_NUM_CPU_DEVICES="4")
    )
    assert f"{stage}:test on 8 x cpu over 2 hosts" in first
    assert "step 10/10" not in second
    assert_same_curve(tmp_path / "two", one)
    if not (initial_run := fields["init_from"]):
        unchanged = {"steps": 1, "optimizer.learning_rate": 0}
        initial_run = train(load_config(f"{stage}:test", unchanged), tmp_path / "initial")
    initial, expected, actual = (
        ravel_pytree(load_model(path).params)[0] for path in (initial_run, one, tmp_path / "two")
    )
    # Relative to the update, which is far smaller than the parameters.
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - initial)


@pytest.mark.slow
def test_run_resumes_on_other_hosts_and_meshes_after_signals(tmp_path):
    fields = {"data.clear": make_image_directory(tmp_path / "clear", 9), "model.name": "vit_tiny"}
    fields |= {"optimizer.learning_rate": 1e-5, "steps": 400, "val_every": 400}
    flags = ["--config=prior:test", f"--workdir={tmp_path / 'moved'}"]
    flags += [f"--config.{name}={value}" for name, value in fields.items()]

    for stop_signal, host, fsdp in ((signal.SIGTERM, 1, 2), (signal.SIGINT, 0, 1)):
        hosts = start_training(*flags, f"--config.mesh.fsdp={fsdp}", hosts=2)
        read_until(hosts[0], "step ")
        hosts[host].send_signal(stop_signal)
        assert "Stopped and saved at step" in wait_for_exit(hosts, status=130)[0]
    assert "Resuming from step" in wait_for_exit(start_training(*flags, JAX_NUM_CPU_DEVICES="8"))[0]
    assert_same_curve(
        tmp_path / "moved", train(load_config("prior:test", fields), tmp_path / "one")
    )


@pytest.mark.slow
def test_hosts_with_different_workdirs_or_images_are_refused(tmp_path):
    working_directories = [
        make_image_directory(tmp_path / str(host) / "clear", 4 + host).parent for host in range(2)
    ]
    for workdir, reason in (("run", "do not share run"), (tmp_path / "run", "inputs.clear was")):
        flags = "--config=prior:test", f"--workdir={workdir}", "--config.data.clear=clear"
        assert all(
            reason in output
            for output in wait_for_exit(start_training(*flags, hosts=2, cwd=working_directories), 1)
        )


def test_single_host_run_opens_no_connection(tmp_path):
    script = (
        "import sys, os, jax; from nighthaze_jax.main import main;"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo')"
        " and os._exit(3));"
        "main(); print(jax.distributed.is_initialized())"
    )
    output = run_process(sys.executable, "-c", script, "--config=prior:test", cwd=tmp_path)
    assert output.endswith("False\n")
