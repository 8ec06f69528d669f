import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import pyvips
from helpers import make_image, save_image
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from nighthaze_jax.image_io.arrays import convert_to_vips
from nighthaze_jax.image_io.decode import DecodedImage, ImageDecodeError, read_image
from nighthaze_jax.image_io.encode import encode_image

pillow_heif.register_heif_opener()
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def reencode_file(path):
    copy = path.with_name(f"copy{path.suffix}")
    copy.write_bytes(encode_image(read_image(path)))
    return copy


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        *[("png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        *[("tiff", mode) for mode in ("RGB", "RGBA", "L", "P", "CMYK", "1")],
        *[("bmp", mode) for mode in ("RGB", "L", "P", "1")],
        *[("jpeg", mode) for mode in ("RGB", "L", "CMYK")],
        *[(image_format, mode) for image_format in ("webp", "heif") for mode in ("RGB", "RGBA")],
    ],
)
def test_read_image_detects_format_by_content_and_matches_pillow(tmp_path, image_format, mode):
    path = tmp_path / "夜の写真.jpg"
    Image.fromarray(make_image()).convert(mode).save(path, image_format)
    expected = np.asarray(Image.open(path).convert("RGB"))
    np.testing.assert_allclose(read_image(path).rgb, expected, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
def test_exif_orientation_is_applied_exactly_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    original = Image.fromarray(make_image())
    original.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(original)).astype(int)
    options = {"exif": exif} if suffix == "tiff" else {"exif": exif.tobytes(), "quality": 95}
    path = save_image(tmp_path / f"a.{suffix}", **options)

    assert abs(read_image(path).rgb - expected).mean() < 4
    reencoded = ImageOps.exif_transpose(Image.open(reencode_file(path)))
    assert abs(np.asarray(reencoded) - expected).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "heic"])
def test_round_trip_preserves_icc_profile_and_exif(tmp_path, suffix):
    exif = Image.Exif()
    exif[Tag.Model] = "Test camera"
    exif[IFD.Exif] = {Tag.DateTimeOriginal: "2020:01:02 03:04:05"}
    path = save_image(tmp_path / f"a.{suffix}", exif=exif.tobytes(), icc_profile=ICC_PROFILE)

    copy = Image.open(reencode_file(path))
    assert copy.info["icc_profile"] == ICC_PROFILE
    assert copy.getexif()[Tag.Model] == "Test camera"
    assert copy.getexif().get_ifd(IFD.Exif)[Tag.DateTimeOriginal] == "2020:01:02 03:04:05"


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_round_trip_preserves_bit_depth_and_alpha(tmp_path, suffix, dtype, channels):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 7, channels), dtype)
    convert_to_vips(pixels).write_to_file(tmp_path / f"a.{suffix}")
    copy = pyvips.Image.new_from_file(reencode_file(tmp_path / f"a.{suffix}"))
    np.testing.assert_array_equal(np.atleast_3d(copy.numpy()), pixels, strict=True)


@pytest.mark.parametrize("image_format", ["bmp", "webp"])
def test_round_trip_of_lossless_rgba_is_exact(tmp_path, image_format):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
    path = tmp_path / f"a.{image_format}"
    path.write_bytes(
        encode_image(DecodedImage(pixels, image_format, encoder_options={"lossless": True}))
    )
    np.testing.assert_array_equal(Image.open(reencode_file(path)), pixels)


def test_round_trip_of_10_bit_heic_preserves_more_than_8_bits(tmp_path):
    ramp = (
        np.linspace(20_000, 24_000, 64).astype(np.uint16)[None, :, None].repeat(64, 0).repeat(3, 2)
    )
    pillow_heif.from_bytes("RGB;16", (64, 64), ramp.tobytes()).save(tmp_path / "a.heic", quality=-1)
    pixels = read_image(reencode_file(tmp_path / "a.heic")).pixels
    assert len(np.unique(pixels)) > 30  # Eight bits have 16 levels in this range.
    np.testing.assert_allclose(pixels, ramp, atol=200)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "bmp", "heic"])
@pytest.mark.parametrize("retained_fraction", [0, 0.1, 0.7])
def test_read_image_rejects_truncated_file(tmp_path, suffix, retained_fraction):
    path = save_image(tmp_path / f"a.{suffix}", make_image(200, 200))
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(ImageDecodeError, match=f"cannot read .*a.{suffix}"):
        read_image(path)


def test_read_image_rejects_oversized_image_from_header(tmp_path):
    content = bytearray(save_image(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">2I", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ImageDecodeError, match="20000x20000 exceeds the limit"):
        read_image(tmp_path / "a.png")
