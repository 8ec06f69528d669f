"""The image reader for training, inference and evaluation."""

import dataclasses
import io
import logging
from typing import Any, Protocol

import numpy as np
import pillow_heif
import pyvips
from PIL import BmpImagePlugin, Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from nighthaze_jax.errors import UserError
from nighthaze_jax.image_io.arrays import check_image_size, convert_from_vips, convert_to_rgb
from nighthaze_jax.image_io.formats import FORMAT_NAMES, detect_format, is_lossless_webp

ICC_FIELD = "icc-profile-data"
_VIPS_METADATA_PREFIXES = (
    ICC_FIELD,
    "exif-",
    "xmp-data",
    "iptc-data",
    "png-comment",
    "xres",
    "yres",
    "resolution",
)
# The descriptive TIFF tags. Those for the data layout do not apply to a re-encoded file.
_TIFF_METADATA_TAGS = (
    *(Tag.ImageDescription, Tag.Make, Tag.Model, Tag.Software, Tag.DateTime, Tag.Artist),
    *(Tag.Copyright, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit, Tag.XMLPacket),
)
_HEIC_METADATA_KEYS = ("icc_profile", "icc_profile_type", "nclx_profile", "exif", "xmp")

_log = logging.getLogger(__name__)


class Readable(Protocol):
    """A path, or a record of a prepared data set."""

    def read_bytes(self) -> bytes:
        """Returns the encoded file."""


class ImageDecodeError(UserError):
    """A file is unreadable, corrupt or in an unsupported format."""


@dataclasses.dataclass(frozen=True)
class DecodedImage:
    """An image with the metadata that `encode_image` writes back.

    Attributes:
        pixels: uint8 or uint16 [h, w, 1 to 4], with the EXIF orientation applied.
        format: A result of `detect_format`.
        vips_metadata: The GType and value of each libvips metadata field, by name.
        encoder_options: WebP's `lossless`, TIFF's tags, or pillow-heif's `info`.
    """

    pixels: np.ndarray
    format: str = "png"
    vips_metadata: dict[str, tuple[int, Any]] = dataclasses.field(default_factory=dict)
    encoder_options: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def rgb(self) -> np.ndarray:
        """The pixels as RGB [h, w, 3]."""
        return convert_to_rgb(self.pixels)


def read_image(path: Readable, short_side: int | None = None) -> DecodedImage:
    """Decodes an image, whose format is detected from its content.

    Args:
        path: The encoded file.
        short_side: The smallest short side that the caller needs. If it is set, metadata may be
            omitted, and a JPEG is decoded at up to 1/8 scale.

    Raises:
        ImageDecodeError: The file is unreadable, corrupt, unsupported or too large.
    """
    try:
        content = path.read_bytes()
        image_format = detect_format(content)
        if image_format is None:
            raise ValueError(f"not a {FORMAT_NAMES} file" if content else "the file is empty")
        # The libvips binary wheel has no HEVC decoder and no BMP loader.
        if image_format == "heic":
            return _decode_heic(content)
        if image_format == "bmp":
            return _decode_bmp(content)
        image = _load_with_vips(content, image_format, short_side)
        if image.get_n_pages() > 1:
            _log.warning("%s has %d frames; only the first is used.", path, image.get_n_pages())
        image = _convert_to_grayscale_or_rgb(image.autorot())
        pixels = convert_from_vips(image)
        if short_side:
            return DecodedImage(pixels, image_format)
        encoder_options = _read_encoder_options(content, image_format)
        return DecodedImage(pixels, image_format, _get_vips_metadata(image), encoder_options)
    except (pyvips.Error, OSError, ValueError, EOFError, RuntimeError, SyntaxError) as error:
        reason = " ".join(str(getattr(error, "detail", "") or error).split())
        raise ImageDecodeError(f"cannot read {path}: {reason}") from error


def _load_with_vips(content: bytes, image_format: str, short_side: int | None) -> pyvips.Image:
    # Call the loader by name: `new_from_buffer` could select any installed loader.
    load_buffer = getattr(pyvips.Image, f"{image_format}load_buffer")
    image = load_buffer(content, fail_on="error")
    check_image_size(image.height, image.width)
    if image_format == "jpeg" and short_side:
        for factor in (8, 4, 2):
            if min(image.height, image.width) >= factor * short_side:
                return load_buffer(content, shrink=factor, fail_on="error")
    return image


def _decode_bmp(content: bytes) -> DecodedImage:
    bitmap: Image.Image = BmpImagePlugin.BmpImageFile(io.BytesIO(content))
    check_image_size(bitmap.height, bitmap.width)
    if bitmap.mode not in ("L", "RGB", "RGBA"):
        bitmap = bitmap.convert("L" if bitmap.mode == "1" else "RGB")
    return DecodedImage(np.atleast_3d(np.asarray(bitmap)), "bmp")


def _decode_heic(content: bytes) -> DecodedImage:
    heif = pillow_heif.open_heif(content, convert_hdr_to_8bit=False)
    check_image_size(heif.size[1], heif.size[0])
    pixels = np.atleast_3d(np.array(heif))
    pillow_heif.set_orientation(heif.info)  # Resets the EXIF tag: libheif has applied the rotation.
    metadata = {key: heif.info[key] for key in _HEIC_METADATA_KEYS if key in heif.info}
    return DecodedImage(pixels, "heic", encoder_options=metadata)


def _convert_to_grayscale_or_rgb(image: pyvips.Image) -> pyvips.Image:
    if image.interpretation in ("lab", "labq", "labs"):
        return image.colourspace("srgb")
    if image.format not in ("uchar", "ushort"):
        raise ValueError(f"its sample type is {image.format}; save it with 8 or 16 bits")
    if image.interpretation == "cmyk":
        bit_depth = 16 if image.format == "ushort" else 8
        if image.get_typeof(ICC_FIELD):
            return image.icc_transform("srgb", embedded=True, depth=bit_depth)
        # Without an ICC profile, use the uncalibrated conversion, as browsers and Pillow do.
        white = 2**bit_depth - 1
        rgb = ((white - image[:3]) * (white - image[3]) / white).rint().cast(image.format)
        return rgb.bandjoin(image[4]) if image.bands > 4 else rgb
    if image.bands > 4:
        raise ValueError(f"it has {image.bands} channels; save it as grayscale, RGB or RGBA")
    return image


def _get_vips_metadata(image: pyvips.Image) -> dict[str, tuple[int, Any]]:
    names = [name for name in image.get_fields() if name.startswith(_VIPS_METADATA_PREFIXES)]
    metadata = {name: (image.get_typeof(name), image.get(name)) for name in names}
    metadata["orientation"] = pyvips.GValue.gint_type, 1  # Overrides the tag in the raw EXIF data.
    return metadata


def _read_encoder_options(content: bytes, image_format: str) -> dict[Any, Any]:
    if image_format == "webp":
        return {"lossless": is_lossless_webp(content)}
    if image_format != "tiff":
        return {}
    exif = Image.Exif()
    exif.load_from_fp(io.BytesIO(content))
    tags = {tag: exif[tag] for tag in _TIFF_METADATA_TAGS if tag in exif}
    return tags | {ifd: exif.get_ifd(ifd) for ifd in (IFD.Exif, IFD.GPSInfo) if ifd in exif}
