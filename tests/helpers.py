import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import portpicker
import pytest
from PIL import Image

from nighthaze_jax import cli
from nighthaze_jax.errors import UserError
from nighthaze_jax.input_pipeline.synthetic.night_scenes import render_night_scene
from nighthaze_jax.models.architectures import get_architecture, get_param_shapes
from nighthaze_jax.weights.model_file import Model

ROOT = Path(__file__).parent.parent
TRAIN_COMMAND = (sys.executable, "-m", "nighthaze_jax.main")
OFFLINE_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "XLA_FLAGS": ""}


def make_image(height=40, width=56, seed=0):
    image = Image.fromarray(render_night_scene(np.random.default_rng(seed), 96) // 2 + 64)
    return np.array(image.resize((width, height)))


def save_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_image() if pixels is None else pixels).save(path, **options)
    return path


def make_image_directory(directory, count=4):
    for seed in range(count):
        save_image(directory / f"{seed}.png", make_image(60, 80, seed))
    return directory


def make_random_model(module, window=32, photo_size=48, seed=0):
    """Returns a model in which every parameter is random, so no layer is zero or the identity."""
    module = get_architecture(module) if isinstance(module, str) else module
    rng = np.random.default_rng(seed)

    def sample_leaf(path, leaf):
        stddev = 0.3 / np.sqrt(np.prod(leaf.shape[:-1])) if path[-1].key == "kernel" else 0.05
        return (path[-1].key == "scale") + float(stddev) * rng.standard_normal(leaf.shape, "f")

    params = jax.tree.map_with_path(sample_leaf, get_param_shapes(module, window))
    return Model(module, params, window, photo_size)


def lower_for(platform_name, jitted, *arguments):
    """Returns the StableHLO text of `jitted` for `cuda` or `tpu`."""
    return jitted.trace(*arguments).lower(lowering_platforms=(platform_name,)).as_text()


def fetch_or_skip(fetch):
    try:
        return fetch()
    except UserError as error:
        if "cannot get the weights" not in str(error):
            raise
        pytest.skip(f"needs the model hub: {error}")


def run_cli(*arguments):
    cli.main(list(map(str, arguments)))


def run_process(*command, cwd=None, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def start_training(*flags, hosts=1, cwd=None, **environment):
    """Starts the training command in `hosts` processes, which connect on loopback."""
    cluster_flags = [
        f"--coordinator=127.0.0.1:{portpicker.pick_unused_port()}",
        f"--num-processes={hosts}",
    ]
    return [
        subprocess.Popen(
            [
                *TRAIN_COMMAND,
                *map(str, flags),
                *([*cluster_flags, f"--process-id={host}"] if hosts > 1 else []),
            ],
            cwd=cwd[host] if cwd else None,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host in range(hosts)
    ]


def wait_for_exit(processes, status=0):
    """Returns each process's output, and checks its exit status."""
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs


def read_until(process, prefix):
    assert any(line.startswith(prefix) for line in process.stdout), f"no line {prefix!r}"


def read_metrics(workdir, timing=False):
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in x.items() if timing or k != "images_per_second"} for x in lines]


def assert_trees_equal(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)
