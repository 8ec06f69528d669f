"""`gs://` paths, with Orbax, TensorStore, gcsfs and ArrayRecord as clients of a loopback server."""

import asyncio
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import types

import fsspec.config
import jax.numpy as jnp
import numpy as np
import portpicker
import pytest
import safetensors.numpy
from gcs_server import BUCKET, DISCONNECT, TRUNCATE, GcsServer
from helpers import (
    assert_trees_equal,
    make_image,
    make_image_directory,
    read_metrics,
    run_cli,
    run_process,
    save_image,
    start_training,
    wait_for_exit,
)
from orbax.checkpoint._src.serialization import tensorstore_utils

from nighthaze_jax import load_config, train
from nighthaze_jax.errors import StorageError, UserError
from nighthaze_jax.input_pipeline import splits
from nighthaze_jax.input_pipeline.layouts.dataset_detection import list_unpaired_files
from nighthaze_jax.input_pipeline.layouts.file_discovery import require_images
from nighthaze_jax.input_pipeline.layouts.tfds_reader import (
    KIND_CITYSCAPES,
    KIND_PAIRS,
    read_prepared_dataset,
)
from nighthaze_jax.input_pipeline.sources.images import ImageSource
from nighthaze_jax.main import main
from nighthaze_jax.runtime.file_writes import write_atomically
from nighthaze_jax.runtime.paths import parse_path
from nighthaze_jax.training import locking, logs
from nighthaze_jax.training.checkpoints import Checkpoints
from nighthaze_jax.training.datasets import load_train_and_val
from nighthaze_jax.training.locking import lock_workdir
from nighthaze_jax.weights.hub import fetch_weights
from nighthaze_jax.weights.model_file import load_model
from nighthaze_jax.weights.tensor_files import read_tensors

ROOT = f"gs://{BUCKET}"
FAILURES = [429, 502, 503, DISCONNECT]  # gcsfs raises an OSError for a 502, but not for a 503.
FIELDS = {"steps": 30, "checkpoint_every": 10, "val_every": 30}


@pytest.fixture(scope="module")
def running_server():
    with GcsServer() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in server.get_environment().items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})  # fsspec is imported already.
        import gcsfs

        assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem, "gcsfs was imported too early"
        # The libraries' own retries run, with a shorter backoff.
        short_backoff = types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0.001))
        patch.setattr(gcsfs.retry, "asyncio", short_backoff)
        retries = {"max_retries": 5, "initial_delay": "1ms", "max_delay": "2ms"}
        for name in ("_BASE_TS_CONTEXT", "_DEFAULT_OCDBT_TS_CONTEXT"):
            patch.setitem(getattr(tensorstore_utils, name), "gcs_request_retries", retries)
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def server(running_server, monkeypatch, tmp_path):
    """An empty bucket. Every test must leave its working directory empty."""
    for collection in ("objects", "faults", "foreign_requests"):
        getattr(running_server, collection).clear()
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.25)
    (working_directory := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(working_directory)
    yield running_server
    assert not list(working_directory.iterdir())
    assert not running_server.foreign_requests


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return train(load_config("prior:test", FIELDS), tmp_path_factory.mktemp("reference"))


def get_path(name):
    return parse_path(f"{ROOT}/{name}")


def make_flags(**fields):
    overrides = (f"--config.{name}={value}" for name, value in (FIELDS | fields).items())
    return ["--config=prior:test", f"--workdir={ROOT}/run", *overrides]


def upload_directory(server, directory, prefix):
    for path in directory.rglob("*"):
        if path.is_file():
            server.put_object(f"{prefix}/{path.relative_to(directory)}", path.read_bytes())


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timeout after {timeout} s"
        time.sleep(0.01)


def assert_same_run(actual, expected):
    assert read_metrics(actual) == read_metrics(expected)
    assert_trees_equal(load_model(actual).params, load_model(expected).params)


# Training and inference


@pytest.mark.slow
def test_killed_run_resumes_from_another_directory_and_its_model_loads(
    server, reference_run, tmp_path, capsys
):
    # The commit of step 20 stalls, so the kill leaves that checkpoint unfinished.
    stalled_commit = server.inject_fault(503, "POST run/checkpoints/20/commit_success.txt")
    (first_directory := tmp_path / "first").mkdir()
    (process,) = start_training(*make_flags(), cwd=[first_directory])
    try:
        wait_until(lambda: stalled_commit.hit_count or process.poll() is not None)
    finally:
        process.kill()
    wait_for_exit([process], status=-signal.SIGKILL)
    assert not list(first_directory.iterdir())
    assert "run/.lock" in server.objects
    assert read_metrics(get_path("run"))[-1]["step"] >= 20

    server.faults.clear()
    main(make_flags())
    assert "Resuming from step 10 " in capsys.readouterr().out
    assert_same_run(get_path("run"), reference_run)
    assert {path.name for path in get_path("run/checkpoints").iterdir()} == {"20", "30"}
    assert "run/samples/000030.png" in server.objects
    assert any(stored.content for stored in server.get_objects("run/events.").values())

    image = save_image(tmp_path / "input.png")
    run_cli("dehaze", image, "-o", tmp_path / "expected", "--model", reference_run)
    command = ("dehaze", image, "-o", tmp_path / "actual", "--model", f"{ROOT}/run")
    run_process(sys.executable, "-m", "nighthaze_jax.cli", *command)
    actual, expected = (tmp_path / name / image.name for name in ("actual", "expected"))
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.slow
def test_data_and_init_from_in_gcs_give_the_same_run_as_local_ones(server, reference_run, tmp_path):
    upload_directory(server, make_image_directory(tmp_path / "clear"), "clear")
    upload_directory(server, make_image_directory(tmp_path / "val", 1), "val")
    server.put_object("prior/model.safetensors", (reference_run / "model.safetensors").read_bytes())
    run_cli("prepare", f"{ROOT}/clear", "-o", f"{ROOT}/prepared")

    def train_on(clear, val, init_from, name):
        fields = {"steps": 10, "data.clear": clear, "data.val": val, "init_from": init_from}
        return train(load_config("prior:test", fields), tmp_path / "runs" / name)

    expected = train_on(tmp_path / "clear", tmp_path / "val", reference_run, "local")
    for name in ("clear", "prepared"):
        assert_same_run(train_on(f"{ROOT}/{name}", f"{ROOT}/val", f"{ROOT}/prior", name), expected)


@pytest.mark.slow
def test_training_survives_transient_failures_and_a_log_outage(
    server, reference_run, monkeypatch, capsys
):
    monkeypatch.setattr(logs, "_UPLOAD_INTERVAL_SECONDS", 0)
    faults = [
        server.inject_fault(429, "POST run/config.json", limit=2),
        server.inject_fault(503, "POST run/metrics.jsonl", limit=12),  # Two uploads of 6 attempts.
        server.inject_fault(502, "POST run/samples/"),
        server.inject_fault(DISCONNECT, "POST run/checkpoints/20/state/ocdbt", limit=2),
        server.inject_fault(429, "POST run/checkpoints/30/state/manifest", limit=2),
        server.inject_fault(500, "POST run/checkpoints/30/log/", limit=2),
        server.inject_fault(TRUNCATE, "POST run/model.safetensors", limit=2),
    ]
    main(make_flags())
    output = capsys.readouterr().out
    assert all(fault.hit_count for fault in faults)
    assert "Cannot upload the logs to" in output
    assert f"Cannot upload {ROOT}/run/samples/" in output
    assert_same_run(get_path("run"), reference_run)


@pytest.mark.slow
def test_only_the_last_checkpoint_is_saved_while_logs_cannot_be_uploaded(server, capsys):
    server.inject_fault(429, "POST run/metrics.jsonl")
    main(make_flags())
    assert "Cannot upload the logs at step 10" in capsys.readouterr().out
    assert [path.name for path in get_path("run/checkpoints").iterdir()] == ["30"]
    assert "run/model.safetensors" in server.objects


@pytest.mark.slow
def test_outage_during_resume_is_a_one_line_error_and_changes_nothing(server, capfd, caplog):
    main(make_flags())
    expected = {name: stored.content for name, stored in server.get_objects("run/").items()}
    for failure, pattern in [
        (503, ""),
        (DISCONNECT, "GET run/config.json"),
        (502, "GET run/checkpoints/30/?$"),
        (429, "GET run/checkpoints/30/commit_success.txt"),
        (503, "GET run/checkpoints/30/state/.*d/"),
        (DISCONNECT, "GET run/metrics.jsonl"),
    ]:
        server.faults.clear()
        server.inject_fault(failure, pattern)
        with pytest.raises(SystemExit, match=r"\Aerror: GCS request failed [^\n]+\Z"):
            main(make_flags())
        assert {name: stored.content for name, stored in server.objects.items()} == expected
    assert "Traceback" not in capfd.readouterr().err
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


FAILING_HOST_SCRIPT = """
import sys
from nighthaze_jax.errors import StorageError, UserError
from nighthaze_jax.runtime.paths import parse_path
from nighthaze_jax.training import multihost

def read_shard():
    if multihost.is_primary_host():
        raise UserError("corrupt")
    parse_path(sys.argv[3]).read_bytes()

multihost.connect_hosts(sys.argv[1], 2, int(sys.argv[2]))
try:
    multihost.run_on_all_hosts(read_shard)
except StorageError as error:
    print(error)
"""


@pytest.mark.slow
def test_request_failure_on_one_host_is_a_storage_error_on_all_hosts(server):
    server.inject_fault(403, "GET shard")
    command = [sys.executable, "-c", FAILING_HOST_SCRIPT]
    command.append(f"127.0.0.1:{portpicker.pick_unused_port()}")
    processes = [
        subprocess.Popen([*command, index, f"{ROOT}/shard"], stdout=subprocess.PIPE, text=True)
        for index in "01"
    ]
    assert all("on host 1" in output for output in wait_for_exit(processes))


@pytest.mark.slow
def test_two_hosts_save_and_one_host_resumes(server, capsys):
    wait_for_exit(start_training(*make_flags(**{"steps": 10, "mesh.fsdp": 2}), hosts=2))
    assert server.get_objects("run/checkpoints/10/state/ocdbt.process_1/")
    main(make_flags(steps=20))
    assert "Resuming from step 10 " in capsys.readouterr().out


# Checkpoints


def make_state(step):
    return {"weights": jnp.asarray(np.random.default_rng(step).random(4096, np.float32))}


def restore_step():
    with Checkpoints(get_path("checkpoints")) as checkpoints:
        state, pending_metrics = checkpoints.restore_latest(make_state(0))
    assert_trees_equal(state, make_state(step := pending_metrics[0]["step"]))
    return step


@pytest.fixture(scope="module")
def checkpoint_objects(running_server):
    running_server.faults.clear()
    running_server.objects.clear()
    with Checkpoints(get_path("checkpoints")) as checkpoints:
        for step in (1, 2):
            checkpoints.save_state(step, make_state(step), [{"step": step}])
    return running_server.get_objects("checkpoints/")


@pytest.fixture
def saved_checkpoints(server, checkpoint_objects):
    server.objects.update(checkpoint_objects)
    return checkpoint_objects


@pytest.mark.parametrize("failure", [*FAILURES, TRUNCATE])
def test_restore_retries_transient_failures(server, saved_checkpoints, failure):
    names = ("commit_success.txt", "log/metadata", "state/manifest", "state/ocdbt.process_0/d/")
    faults = [server.inject_fault(failure, f"GET checkpoints/2/{name}", 2) for name in names]
    assert restore_step() == 2
    assert [fault.hit_count for fault in faults] == [2] * len(names)
    assert server.objects == saved_checkpoints


@pytest.mark.parametrize(
    "failure",
    [503, *(pytest.param(x, marks=pytest.mark.slow) for x in (401, 403, 429, 502, DISCONNECT))],
)
def test_outage_of_any_object_never_quarantines_a_checkpoint(server, saved_checkpoints, failure):
    error_count = 0
    for name in server.get_objects("checkpoints/2/"):
        server.faults.clear()
        server.inject_fault(failure, f"GET {name}")
        try:
            assert restore_step() == 2  # Restoring does not read every object.
        except StorageError:
            error_count += 1
        assert server.objects == saved_checkpoints
    assert error_count >= 5


CORRUPTIONS = {
    "truncated": lambda content: content[:100],
    "empty": lambda content: b"",
    "modified": lambda content: content[:5000] + bytes([content[5000] ^ 4]) + content[5001:],
    "missing": lambda content: None,
}


def corrupt_checkpoint(server, corruption):
    objects = server.get_objects("checkpoints/2/state/ocdbt.process_0/")
    name = max(objects, key=lambda name: len(objects[name].content))
    if (content := CORRUPTIONS[corruption](server.objects.pop(name).content)) is not None:
        server.put_object(name, content)


def get_contents(server, prefix):
    objects = server.get_objects(prefix)
    return {name.split("/", 2)[2]: stored.content for name, stored in objects.items()}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_is_quarantined(server, saved_checkpoints, corruption):
    corrupt_checkpoint(server, corruption)
    expected = get_contents(server, "checkpoints/2/")
    assert restore_step() == 1
    assert not server.get_objects("checkpoints/2/")
    assert get_contents(server, "checkpoints/damaged-2-") == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "DELETE checkpoints/2/state",
        pytest.param("POST checkpoints/2/state", marks=pytest.mark.slow),
    ],
)
def test_interrupted_quarantine_is_recovered(server, saved_checkpoints, pattern):
    corrupt_checkpoint(server, "truncated")
    expected = get_contents(server, "checkpoints/2/")
    server.inject_fault(503, pattern)
    with pytest.raises(StorageError):
        restore_step()
    server.faults.clear()
    assert restore_step() == 1
    with Checkpoints(get_path("checkpoints")) as checkpoints:
        checkpoints.save_state(2, make_state(2), [{"step": 2}])
    assert restore_step() == 2
    assert get_contents(server, "checkpoints/damaged-2-") == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log/", "state/ocdbt", "commit_success.txt"])
def test_outage_during_save_keeps_the_previous_checkpoint(server, saved_checkpoints, name):
    server.inject_fault(503, f"POST checkpoints/3/{name}")
    with pytest.raises(StorageError), Checkpoints(get_path("checkpoints")) as checkpoints:
        checkpoints.save_state(3, make_state(3), [{"step": 3}])
    assert restore_step() == 2


# The lock and the logs


def test_lock_replaces_a_stale_lock_and_rejects_a_second_run(server):
    server.put_object("run/.lock", b"left by a killed run")
    workdir = get_path("run")
    with (
        lock_workdir(workdir),
        pytest.raises(UserError, match="another run"),
        lock_workdir(workdir),
    ):
        pass
    assert not server.objects


@pytest.mark.parametrize("failure", FAILURES)
def test_heartbeat_continues_after_an_outage(server, monkeypatch, failure):
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.01)
    with lock_workdir(get_path("run")):
        fault = server.inject_fault(failure, "POST run/.lock")
        wait_until(lambda: fault.hit_count > 12, timeout=30)  # More than two exhausted retries.
        previous = server.objects["run/.lock"]
        server.faults.clear()
        wait_until(lambda: server.objects["run/.lock"] != previous, timeout=30)
        server.inject_fault(failure)  # Releasing the lock must not raise either.
    assert "run/.lock" in server.objects


@pytest.mark.parametrize("failure", FAILURES)
def test_log_upload_catches_up_after_an_outage(server, monkeypatch, caplog, failure):
    monkeypatch.setattr(logs, "_UPLOAD_INTERVAL_SECONDS", 0)
    log_files = logs.LogFiles(get_path("run"), 0)
    server.inject_fault(failure)
    log_files.write_metrics(1, {"loss": 0.5})
    assert "Cannot upload the logs" in caplog.text
    server.faults.clear()
    log_files.write_metrics(2, {"loss": 0.25})
    log_files.close()
    assert [line["step"] for line in read_metrics(get_path("run"))] == [1, 2]


# Files


@pytest.mark.parametrize("failure", [*FAILURES, 403])
def test_outage_is_not_reported_as_a_missing_file(server, failure):
    server.put_object("run/metrics.jsonl", b'{"step": 1}\n')
    workdir = get_path("run")
    server.inject_fault(failure)
    for query in (
        workdir.exists,
        workdir.is_dir,
        (workdir / "metrics.jsonl").is_file,
        lambda: list(workdir.glob("*.jsonl")),
        lambda: list(workdir.iterdir()),
        lambda: logs.LogFiles(workdir, 1),
        lambda: Checkpoints(workdir / "checkpoints"),
    ):
        with pytest.raises(StorageError):
            query()


def test_failed_upload_of_a_large_file_keeps_the_previous_object(server):
    content = os.urandom(6 * 2**20)  # Above gcsfs's threshold for a resumable upload.
    write_atomically(get_path("large"), content)
    server.inject_fault(TRUNCATE, "POST large", limit=1)
    server.inject_fault(503, "POST large")
    with pytest.raises(StorageError):
        write_atomically(get_path("large"), content[::-1])
    assert get_path("large").read_bytes() == content


def test_weights_load_from_gcs(server):
    tensors = {"kernel": np.arange(6, dtype=np.float32)}
    server.put_object("valid.safetensors", content := safetensors.numpy.save(tensors))
    server.put_object("truncated.safetensors", content[:-4])
    assert_trees_equal(read_tensors(get_path("valid.safetensors")), tensors)
    with pytest.raises(UserError, match=f"{ROOT}/truncated.safetensors is truncated"):
        read_tensors(get_path("truncated.safetensors"))


def test_export_never_replaces_its_source(server, tiny_model):
    server.put_object("run/model.safetensors", tiny_model.read_bytes())
    with pytest.raises(SystemExit, match="is the input"):
        run_cli("export", f"{ROOT}/run", "-o", f"{ROOT}/run/model.safetensors", "--overwrite")


@pytest.mark.parametrize("arguments", [(f"{ROOT}/in", "-o", "out"), ("in", "-o", f"{ROOT}/out")])
def test_dehaze_rejects_gcs_inputs_and_outputs(capsys, arguments):
    with pytest.raises(SystemExit):
        run_cli("dehaze", *arguments)
    assert "must be a local path" in capsys.readouterr().err


@pytest.mark.slow
def test_evaluate_and_light_maps_accept_gcs_paths(server, tmp_path):
    upload_directory(server, make_image_directory(tmp_path / "images", 2), "images")
    images = f"{ROOT}/images"
    run_cli("evaluate", images, "--reference", images, "--metrics=ssim", f"--json={ROOT}/a.json")
    assert json.loads(server.objects["a.json"].content)["mean"]["ssim"] == pytest.approx(1)
    run_cli("light-maps", "-o", f"{ROOT}/maps")
    assert "maps/0000.png" in server.objects


# Data


@pytest.fixture
def image_directory(server, tmp_path):
    directory = make_image_directory(tmp_path / "clear")
    save_image(directory / "0/nested #1.png", make_image(seed=5))
    save_image(directory / ".hidden/other.png")
    upload_directory(server, directory, "clear")
    server.put_object("clear/0/", b"")  # The console's placeholder for a directory.
    return directory


def test_gcs_listing_has_the_order_of_the_local_one(image_directory):
    actual, expected = (
        [str(path.relative_to(root)) for path in require_images(root, "data.clear")]
        for root in (get_path("clear"), image_directory)
    )
    assert actual == expected


@pytest.mark.parametrize("failure", [*FAILURES, 403])
def test_outage_is_not_reported_as_a_corrupt_image(server, image_directory, failure):
    images = ImageSource(list_unpaired_files(get_path("clear"), "data.clear"), 32)
    server.inject_fault(failure, "GET clear/1.png")
    with pytest.raises(StorageError):
        images[1]
    server.faults.clear()
    np.testing.assert_array_equal(images[1], ImageSource([image_directory / "1.png"], 32)[0])


@pytest.mark.slow
@pytest.mark.parametrize("failure", [429, 503, DISCONNECT, TRUNCATE])
def test_prepared_records_are_retried_and_never_replaced(server, image_directory, failure):
    run_cli("prepare", image_directory, "-o", f"{ROOT}/prepared")
    images = ImageSource(list_unpaired_files(get_path("prepared"), "data.clear"), 32)
    server.inject_fault(403, "array_record")  # ArrayRecord would retry a 503 for 15 minutes.
    with pytest.raises(StorageError):
        images[1]
    server.faults.clear()
    fault = server.inject_fault(failure, "array_record", limit=1)
    np.testing.assert_array_equal(images[1], ImageSource([image_directory / "1.png"], 32)[0])
    assert fault.hit_count == 1


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (KIND_PAIRS, ["hazy/1.png", "GT/1.png"]),
        (
            KIND_CITYSCAPES,
            [
                "leftImg8bit/train/a_leftImg8bit.png",
                "disparity/train/a_disparity.png",
                "camera/train/a_camera.json",
            ],
        ),
    ],
)
def test_prepare_detects_the_layout_in_gcs(server, kind, names):
    for name in names:
        server.put_object(f"source/{name}", name.encode())
    run_cli("prepare", f"{ROOT}/source", "-o", f"{ROOT}/prepared")
    contents = read_prepared_dataset(get_path("prepared"))
    assert contents.kind == kind
    assert [record.read_bytes() for record in contents.images["train"]] == [names[0].encode()]


def get_training_image_count(clear, val):
    config = load_config("prior:test", {"data.clear": clear, "data.val": val})
    return len(load_train_and_val(config, "clear", 32, make_built_in_sources=None)[0])


def test_validation_images_are_excluded_in_any_working_directory(
    image_directory, tmp_path, monkeypatch
):
    run_cli("prepare", f"{ROOT}/clear", "-o", f"{ROOT}/prepared")
    monkeypatch.chdir(tmp_path)
    assert get_training_image_count(f"{ROOT}/prepared", f"{ROOT}/clear/0") == 4


def test_data_prepared_with_legacy_origins_opens_and_excludes_validation_images(
    image_directory, monkeypatch, tmp_path
):
    def get_legacy_origins(paths):
        hashes = (hashlib.sha256(os.fsencode(path.resolve())).digest()[:8] for path in paths)
        return np.frombuffer(b"".join(hashes), "<u8")

    with monkeypatch.context() as patch:
        patch.setattr(splits, "get_origin_hashes", get_legacy_origins)
        run_cli("prepare", f"{ROOT}/clear", "-o", f"{ROOT}/legacy")
        run_cli("prepare", f"{ROOT}/clear/0", "-o", f"{ROOT}/legacy-val")
    assert get_training_image_count(f"{ROOT}/legacy", f"{ROOT}/clear/0") == 4
    assert get_training_image_count(f"{ROOT}/clear", f"{ROOT}/legacy-val") == 4
    monkeypatch.chdir(tmp_path)
    assert len(read_prepared_dataset(get_path("legacy")).images["train"]) == 5


def test_pretrained_weights_load_from_gcs_directory(server):
    server.put_object("mae/model.safetensors", safetensors.numpy.save({"x": np.arange(3.0)}))
    path = fetch_weights(f"{ROOT}/mae", ("absent.bin", "model.safetensors"), "")
    np.testing.assert_array_equal(read_tensors(path)["x"], np.arange(3.0))
