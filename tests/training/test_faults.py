import os
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import psutil
import pytest
from helpers import (
    TRAIN_COMMAND,
    assert_trees_equal,
    make_image_directory,
    read_metrics,
    read_until,
    run_process,
    start_training,
    wait_for_exit,
)

from nighthaze_jax import load_config, train
from nighthaze_jax.errors import UserError
from nighthaze_jax.main import main
from nighthaze_jax.weights.model_file import load_model

LONG_RUN = {"steps": 300, "checkpoint_every": 35, "val_every": 300}
KILLS = int(os.environ.get("KILLS", 3))
STAGES = ["prior", "refine", "fog_gray", "fog_rgb", "fog_feedback"]


def make_flags(workdir, stage="prior", **fields):
    flags = (f"--config.{name}={value}" for name, value in fields.items())
    return [f"--config={stage}:test", f"--workdir={workdir}", *flags]


def assert_same_run(first, second):
    assert read_metrics(first) == read_metrics(second)
    assert_trees_equal(load_model(first).params, load_model(second).params)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train(load_config("prior:test", LONG_RUN), tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_resume_is_exact(reference_run, tmp_path, stop_signal, capsys):
    (process,) = start_training(*make_flags(tmp_path, **LONG_RUN))
    read_until(process, "step 10/")
    process.send_signal(stop_signal)
    assert "Stopped and saved at step" in wait_for_exit([process], status=130)[0]
    main(make_flags(tmp_path, **LONG_RUN))
    assert "Resuming from step" in capsys.readouterr().out
    assert_same_run(tmp_path, reference_run)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES if "KILLS" in os.environ else ["refine"])
def test_resume_is_exact_after_random_kills(tmp_path, stage):
    """`KILLS=5 pytest -m slow -k kills` kills each of the five stages five times."""
    fields = {"steps": 30 * KILLS, "checkpoint_every": 4, "log_every": 3}
    if stage != "prior":
        previous_stage = "prior" if stage == "refine" else "fog_gray"
        fields["init_from"] = train(load_config(f"{previous_stage}:test"), tmp_path / "earlier")
    uninterrupted_run = train(load_config(f"{stage}:test", fields), tmp_path / "uncut")
    killed_run, rng = tmp_path / "cut", np.random.default_rng(STAGES.index(stage))

    for kill in range(KILLS):
        saved = max(
            (int(p.name) for p in killed_run.glob("checkpoints/*") if p.name.isdigit()), default=0
        )
        (process,) = start_training(*make_flags(killed_run, stage, **fields))
        read_until(process, f"Resuming from step {saved} of" if saved else f"{stage}:test")
        read_until(process, "step ")
        time.sleep(rng.uniform(0, 0.3))
        while kill % 2 and not any(killed_run.glob("checkpoints/*tmp*")):  # During a save.
            assert process.poll() is None
        process.kill()
        wait_for_exit([process], status=-signal.SIGKILL)
    run_process(*TRAIN_COMMAND, *make_flags(killed_run, stage, **fields))
    assert_same_run(killed_run, uninterrupted_run)


def find_largest_file(directory):
    return max(filter(os.path.isfile, directory.rglob("*")), key=os.path.getsize)


def flip_one_bit(directory):
    content = bytearray(
        (file := find_largest_file(directory / "state/ocdbt.process_0")).read_bytes()
    )
    content[len(content) // 2] ^= 4
    file.write_bytes(content)


CORRUPTIONS = {
    "truncated": lambda directory: os.truncate(
        find_largest_file(directory / "state/ocdbt.process_0"), 100
    ),
    "changed": flip_one_bit,
    "no log": lambda directory: shutil.rmtree(directory / "log"),
    "empty files": lambda directory: [
        os.truncate(p, 0) for p in directory.rglob("*") if p.is_file()
    ],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_restore_falls_back_to_previous_checkpoint_when_latest_is_corrupt(
    reference_run, tmp_path, capsys, corruption
):
    copy = shutil.copytree(reference_run, tmp_path / "run")
    CORRUPTIONS[corruption](copy / "checkpoints/300")
    main(make_flags(copy, **LONG_RUN))
    output = capsys.readouterr().out
    assert "Checkpoint 300 is corrupt" in output
    assert "Resuming from step 280" in output
    assert_same_run(copy, reference_run)


def test_restore_changes_nothing_when_all_checkpoints_are_corrupt(reference_run, tmp_path):
    copy = shutil.copytree(reference_run, tmp_path / "run")
    for directory in copy.glob("checkpoints/*"):
        CORRUPTIONS["truncated"](directory)
    with pytest.raises(SystemExit, match=r"no checkpoint in .* can be read"):
        main(make_flags(copy, **LONG_RUN))
    assert {directory.name for directory in copy.glob("checkpoints/*")} == {"280", "300"}
    assert_same_run(copy, reference_run)


SMALL_DISK_SCRIPT = """
mount -t tmpfs -o size=8m disk "$1" && cp -r "$2"/. "$1" && disk=$1 copy=$2 && shift 2 || exit
head -c "$(($(df -B1 --output=avail "$disk" | tail -1) - 200000))" /dev/zero >"$disk/filler"
"$@"; status=$?
rm -r "$copy" && cp -r "$disk" "$copy" && exit $status
"""
UNSHARE_COMMAND = ("unshare", "--map-root-user", "--mount")


@pytest.mark.parametrize("limit", ["disk", pytest.param("quota", marks=pytest.mark.slow)])
def test_full_disk_raises_clear_error_and_keeps_last_checkpoint(
    reference_run, tmp_path, capsys, limit
):
    copy, longer = shutil.copytree(reference_run, tmp_path / "run"), LONG_RUN | {"steps": 320}
    if limit == "quota":
        limited = [
            "sh",
            "-c",
            'ulimit -f 100 && exec "$@"',
            "sh",
            *TRAIN_COMMAND,
            *make_flags(copy, **longer),
        ]
    elif shutil.which("unshare") and subprocess.call([*UNSHARE_COMMAND, "true"]) == 0:
        (disk := tmp_path / "disk").mkdir()
        limited = [*UNSHARE_COMMAND, "sh", "-c", SMALL_DISK_SCRIPT, "sh", disk, copy]
        limited += [*TRAIN_COMMAND, *make_flags(disk, **longer)]
    else:
        pytest.skip("needs a mount namespace for a small disk")
    with pytest.raises(AssertionError, match="error: cannot save a checkpoint") as failure:
        run_process(*limited, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="1000")
    assert limit == "quota" or "Traceback" not in str(failure.value)
    main(make_flags(copy, **longer))
    assert "Resuming from step 300" in capsys.readouterr().out


def test_non_finite_step_is_skipped_and_counted(tmp_path, caplog):
    def degrade_with_random_nans(key, clear, maps):
        return jax.numpy.where(jax.random.bernoulli(key, 0.04), np.nan, clear / 2)

    train(load_config("prior:test", {"log_every": 1}), tmp_path, degrade=degrade_with_random_nans)
    lines = read_metrics(tmp_path)
    assert [line["skipped"] for line in lines] == [line["loss"] is None for line in lines]
    assert 2 < caplog.text.count("Skipped 1 steps") == sum(line["skipped"] for line in lines) < 12
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(load_model(tmp_path).params))


def test_ten_consecutive_non_finite_steps_stop_training(tmp_path):
    with pytest.raises(SystemExit, match="not finite in 10 steps in a row, up to step 11"):
        main(make_flags(tmp_path, **{"optimizer.learning_rate": 1e30}))
    assert not [*tmp_path.glob("*.safetensors"), *tmp_path.glob("checkpoints/[0-9]*")]


def test_corrupt_images_are_replaced_deterministically_until_they_are_the_majority(
    tmp_path, capsys
):
    directory = make_image_directory(tmp_path / "clear", 6)
    (directory / "2.png").write_text("corrupt")
    for name, threads in (("first", 1), ("second", 4)):
        main(make_flags(tmp_path / name, **{"data.clear": directory, "loader.threads": threads}))
        assert capsys.readouterr().out.count("2.png") == 1
    assert_same_run(tmp_path / "first", tmp_path / "second")

    for name in "34":
        (directory / f"{name}.png").write_text("corrupt")
    with pytest.raises(SystemExit, match="most of the 5 images are corrupt"):
        main(make_flags(tmp_path / "third", **{"data.clear": directory}))
    (directory / "4.png").unlink()
    with pytest.raises(UserError, match=r"inputs\.clear was '5 photos.* now '4 photos"):
        train(load_config("prior:test", {"data.clear": directory}), tmp_path / "first")


@pytest.mark.slow
def test_host_memory_stays_flat_over_20000_steps(tmp_path):
    small = {"batch_size": 1, "data.crop": 16, "model.name": "vit_tiny", "log_every": 100}
    fields = small | {"steps": 20_000, "val_every": 500, "checkpoint_every": 500}
    (process,) = start_training(*make_flags(tmp_path, **fields))
    resident_bytes = []
    for step in (4_200, 19_200):
        read_until(process, f"step {step}/")
        resident_bytes.append(psutil.Process(process.pid).memory_info().rss)
    wait_for_exit([process])
    assert resident_bytes[1] - resident_bytes[0] < 20 * 2**20
