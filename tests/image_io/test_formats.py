import io

import pillow_heif
import pytest
import pyvips
from helpers import make_image, save_image
from PIL import Image

from nighthaze_jax.image_io.decode import ImageDecodeError, read_image
from nighthaze_jax.image_io.formats import HEADER_BYTES, detect_format, is_lossless_webp
from nighthaze_jax.input_pipeline.layouts.file_discovery import list_images

pillow_heif.register_heif_opener()
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"></svg>'


def encode_with_pillow(image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(make_image()).save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("pillow_format", "options", "expected"),
    [
        *[(name, {}, name) for name in ("jpeg", "png", "tiff", "webp", "bmp")],
        ("tiff", {"big_tiff": True}, "tiff"),
        ("tiff", {"compression": "tiff_lzw"}, "tiff"),  # libtiff writes the tags after the pixels.
        ("heif", {}, "heic"),
    ],
)
def test_detect_format_needs_only_the_header(pillow_format, options, expected):
    assert detect_format(encode_with_pillow(pillow_format, **options)[:HEADER_BYTES]) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"BM",
        b"BMW service history, 2019 to 2024",
        b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0",
        b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
        b"\0\0\0\x1cftypmif1\0\0\0\0mif1avifmiaf",
    ],
)
def test_detect_format_rejects_similar_headers(content):
    assert detect_format(content) is None


@pytest.mark.parametrize("image_format", ["svg", "gif", "avif"])
def test_read_image_rejects_other_formats_that_libvips_decodes(tmp_path, image_format):
    content = SVG if image_format == "svg" else encode_with_pillow(image_format)
    assert pyvips.Image.new_from_buffer(content, "").width
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ImageDecodeError, match="not a JPEG, PNG"):
        read_image(tmp_path / "a.png")


def test_list_images_skips_camera_raw_with_tiff_content(tmp_path):
    raw_path = save_image(tmp_path / "a.NEF", format="tiff")
    tiff_path = save_image(tmp_path / "a.scan", format="tiff")
    listing = list_images(tmp_path)
    assert listing.images == [tiff_path]
    assert listing.unsupported == {raw_path: "camera RAW"}


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("icc_profile", [b"", b"odd"])
def test_is_lossless_webp_finds_bitstream_after_other_chunks(lossless, icc_profile):
    content = encode_with_pillow("webp", lossless=lossless, icc_profile=icc_profile)
    assert is_lossless_webp(content) == lossless
