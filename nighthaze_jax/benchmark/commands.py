"""End-to-end command latency, including process startup, with a warm compilation cache."""

import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nighthaze_jax.benchmark import harness, timing
from nighthaze_jax.benchmark.timing import JAX_SYSTEM, Options, Row
from nighthaze_jax.image_io.decode import DecodedImage
from nighthaze_jax.image_io.encode import encode_image

_LARGE_IMAGE_COUNT = 10
_CLI = (sys.executable, "-m", "nighthaze_jax.cli")
_TRAIN = (sys.executable, "-m", "nighthaze_jax.main", "--config=prior:demo", "--config.log_every=1")
# Case: (image count, command). The output directory is appended to each command.
_CASES = {
    "command_help": (0, (*_CLI, "--help")),
    "command_dehaze_photo": (1, (*_CLI, "dehaze", "small.jpg", "-o")),
    "command_dehaze_folder": (_LARGE_IMAGE_COUNT, (*_CLI, "dehaze", "large", "-o")),
    "command_first_step": (0, (*_TRAIN, "--workdir")),
}


def time_commands(options: Options) -> Iterator[Row]:
    """Times `--help`, `dehaze` and the first training step, each in a new process."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        small_jpeg, large_jpeg = (
            encode_image(DecodedImage(harness.make_hazy_image(*size), "jpeg"))
            for size in ((600, 800), (3000, 4000))
        )
        (directory / "small.jpg").write_bytes(small_jpeg)
        (directory / "large").mkdir()
        for index in range(_LARGE_IMAGE_COUNT):
            (directory / f"large/{index}.jpg").write_bytes(large_jpeg)

        # An existing output directory would let the command resume and skip its work.
        output_names = map("out-{}".format, itertools.count())

        def run_command(command: tuple[str, ...]) -> None:
            _run_until_first_step_or_exit([*command, next(output_names)], directory)

        for case, (image_count, command) in _CASES.items():
            run_command(command)  # Fills the compilation cache.
            runs = {JAX_SYSTEM: functools.partial(run_command, command)}
            yield from timing.time_systems(case, runs, options, None, images=image_count)


def _run_until_first_step_or_exit(command: list[str], directory: Path) -> None:
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        output_lines = []
        for line in process.stdout or ():
            if line.startswith("step 1/"):
                process.kill()
                return
            output_lines.append(line)
    if process.returncode:
        output = "".join(output_lines)
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{output}")
