"""Encodes images in their original format, with bit depth, alpha, ICC profile and EXIF."""

import io
import struct

import numpy as np
import pillow_heif
from PIL import Image
from PIL.ExifTags import Base as Tag

from nighthaze_jax.image_io.arrays import convert_to_vips
from nighthaze_jax.image_io.decode import ICC_FIELD, DecodedImage

_QUALITY = 95
_VIPS_SAVE_OPTIONS: dict[str, dict[str, int | str]] = {
    "jpeg": {"Q": _QUALITY},
    "png": {"compression": 2, "filter": "sub"},
    "webp": {"Q": _QUALITY, "exact": True, "effort": 2},
}
_BMP_INFO_BYTES = 108  # BITMAPV4HEADER.
_BMP_PIXEL_OFFSET = 14 + _BMP_INFO_BYTES
_BMP_BITFIELDS = 3


def encode_image(image: DecodedImage) -> bytes:
    """Returns the content of a file in `image.format`."""
    encoders = {"tiff": _encode_tiff, "bmp": _encode_bmp, "heic": _encode_heic}
    return encoders.get(image.format, _encode_with_vips)(image)


def _encode_with_vips(image: DecodedImage) -> bytes:
    vips_image = convert_to_vips(image.pixels)
    for name, (gtype, value) in image.vips_metadata.items():
        vips_image.set_type(gtype, name, value)
    return vips_image.write_to_buffer(
        f".{image.format}", **_VIPS_SAVE_OPTIONS[image.format], **image.encoder_options
    )


def _encode_tiff(image: DecodedImage) -> bytes:
    """Appends one uncompressed strip to tags that Pillow serializes.

    Neither library's TIFF writer can serve: libvips writes no EXIF, and Pillow no 16-bit RGB.
    """
    height, width, channel_count = image.pixels.shape
    tags = Image.Exif()
    tags.endian = "<"
    tags.update(image.encoder_options)
    tags[Tag.ImageWidth], tags[Tag.ImageLength], tags[Tag.RowsPerStrip] = width, height, height
    tags[Tag.BitsPerSample] = (8 * image.pixels.itemsize,) * channel_count
    tags[Tag.SamplesPerPixel] = channel_count
    tags[Tag.Compression] = 1  # Uncompressed.
    tags[Tag.PhotometricInterpretation] = 2 if channel_count >= 3 else 1  # RGB or BlackIsZero.
    tags[Tag.StripOffsets] = 0  # Pillow adds the size of the serialized tags.
    tags[Tag.StripByteCounts] = image.pixels.nbytes
    if channel_count in (2, 4):
        tags[Tag.ExtraSamples] = 2  # Unassociated alpha.
    if ICC_FIELD in image.vips_metadata:
        _, tags[Tag.InterColorProfile] = image.vips_metadata[ICC_FIELD]
    return tags.tobytes().removeprefix(b"Exif\0\0") + np.ascontiguousarray(image.pixels).data


def _encode_bmp(image: DecodedImage) -> bytes:
    height, width, channel_count = image.pixels.shape
    if channel_count < 4:
        buffer = io.BytesIO()
        pixels = image.pixels if channel_count == 3 else image.pixels[..., 0]
        Image.fromarray(pixels).save(buffer, "bmp")
        return buffer.getvalue()
    # libvips has no BMP writer, and Pillow's omits the channel masks, so readers ignore its alpha.
    data = image.pixels[::-1, :, [2, 1, 0, 3]].tobytes()  # Bottom-up BGRA.
    file_header = struct.pack("<2sI4xI", b"BM", _BMP_PIXEL_OFFSET + len(data), _BMP_PIXEL_OFFSET)
    info_header = (
        struct.pack("<3i2H2I16x", _BMP_INFO_BYTES, width, height, 1, 32, _BMP_BITFIELDS, len(data))
        + struct.pack("<4I", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)  # The R, G, B and A masks.
        + b"BGRs"  # The color space "sRGB", in little-endian order.
    )
    return file_header + info_header.ljust(_BMP_INFO_BYTES, b"\0") + data


def _encode_heic(image: DecodedImage) -> bytes:
    height, width, channel_count = image.pixels.shape
    mode = ("L", "LA", "RGB", "RGBA")[channel_count - 1]
    if image.pixels.dtype == np.uint16:
        mode += ";16"
    heif = pillow_heif.from_bytes(mode, (width, height), image.pixels.tobytes())
    heif.info.update(image.encoder_options)
    buffer = io.BytesIO()
    heif.save(buffer, quality=_QUALITY, enc_params={"preset": "veryfast"})
    return buffer.getvalue()
