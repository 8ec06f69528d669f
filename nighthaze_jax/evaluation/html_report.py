"""The scores as a self-contained HTML page with embedded images."""

import base64
from pathlib import Path

import jinja2

from nighthaze_jax.evaluation.scoring import Evaluation
from nighthaze_jax.evaluation.table import format_protocol, format_score, tabulate_means
from nighthaze_jax.image_io.arrays import (
    convert_to_vips,
    downscale_to_float,
    get_downscaled_size,
    quantize_to_uint8,
)
from nighthaze_jax.image_io.decode import read_image
from nighthaze_jax.runtime.file_writes import atomic_write_path

_THUMBNAIL_SHORT_SIDE = 540


def write_html_report(evaluation: Evaluation, path: Path) -> None:
    """Writes the table of means, and each image with its scores and a before/after slider."""
    before_role = next(
        (role for role in ("inputs", "reference") if role in evaluation.comparison_sets), None
    )
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    environment.filters.update(encode_thumbnail=_encode_thumbnail, format_score=format_score)
    header, rows = tabulate_means(evaluation)
    chunks = environment.get_template("page.html").generate(
        evaluation=evaluation,
        header=header,
        rows=rows,
        protocol=format_protocol(evaluation),
        before_role=before_role,
    )
    with (
        atomic_write_path(path) as temporary_path,
        # File names can contain surrogates, which UTF-8 cannot encode.
        temporary_path.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(chunks)


def _encode_thumbnail(path: Path) -> str:
    """Returns the downscaled image as a JPEG data URL."""
    rgb = read_image(path, _THUMBNAIL_SHORT_SIDE).rgb
    thumbnail = downscale_to_float(rgb, *get_downscaled_size(rgb, _THUMBNAIL_SHORT_SIDE))
    jpeg = convert_to_vips(quantize_to_uint8(thumbnail)).jpegsave_buffer(Q=85)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
