"""The command `nighthaze dehaze`."""

import argparse

from nighthaze_jax.cli.parser import CommandParser
from nighthaze_jax.cli.path_arguments import parse_local_path_argument
from nighthaze_jax.errors import UserError
from nighthaze_jax.inference.presets import PRESET_NAMES

SUMMARY = "remove haze or fog from images"
_DEHAZER_OPTIONS = ("strength", "preset", "working_size", "precision", "rounds")


def add_arguments(parser: CommandParser) -> None:
    """Declares the arguments of `dehaze`."""
    parser.add_argument(
        "inputs",
        nargs="+",
        type=parse_local_path_argument,
        metavar="IMAGE_OR_DIR",
        help="an image, or a directory to search recursively",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_local_path_argument,
        metavar="DIR",
        help="the output directory",
    )
    parser.add_argument(
        "--model",
        default="night",
        help="night, fog, a model file or a workdir (default: %(default)s)",
    )
    parser.add_argument(
        "--strength",
        type=float,
        default=1.0,
        help="from 0, which returns the input, to 1 (default: 1)",
    )
    parser.add_argument(
        "--preset",
        choices=PRESET_NAMES,
        help="the overlap of the windows, or the authors' procedure (default: by model)",
    )
    parser.add_argument(
        "--working-size",
        type=int,
        metavar="PIXELS",
        help="the short side at which the model runs; 0 is full size (default: as in training)",
    )
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="the compute dtype (default: by device)",
    )
    parser.add_argument(
        "--rounds", type=int, help="a fog model's feedback rounds (default: as in training)"
    )
    parser.add_argument(
        "--uncertainty",
        type=parse_local_path_argument,
        metavar="DIR",
        help="also write a fog model's uncertainty maps",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files in DIR that this command did not write",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Writes the dehazed images, and with `--uncertainty` their uncertainty maps."""
    output_directory, uncertainty_directory = arguments.output, arguments.uncertainty
    if uncertainty_directory and uncertainty_directory.resolve() == output_directory.resolve():
        raise UserError(
            f"--uncertainty must differ from --output ({output_directory}), because the maps "
            "have the same file names as the images."
        )
    from nighthaze_jax.inference.manifest import OutputManifest
    from nighthaze_jax.inference.output_paths import resolve_output_paths

    # Invalid paths are reported before JAX is imported, and invalid options before any write.
    manifest = OutputManifest()
    paths_by_directory = {
        directory: resolve_output_paths(arguments.inputs, directory, manifest)
        for directory in filter(None, (output_directory, uncertainty_directory))
    }
    from nighthaze_jax.inference.batch_runner import BatchRunner

    options = {name: getattr(arguments, name) for name in _DEHAZER_OPTIONS}
    runners = {
        directory: BatchRunner(
            arguments.model,
            manifest,
            arguments.overwrite,
            **options,
            uncertainty=directory == uncertainty_directory,
        )
        for directory in paths_by_directory
    }
    failure_count = 0
    for directory, paths in paths_by_directory.items():
        counts = runners[directory].process_files(paths)
        print(f"{counts['written']} written to {directory}, {counts['unchanged']} unchanged.")
        failure_count = max(failure_count, counts["failed"])
    if failure_count:
        image_count = len(paths_by_directory[output_directory])
        raise UserError(f"{failure_count} of {image_count} images failed; see the errors above.")
