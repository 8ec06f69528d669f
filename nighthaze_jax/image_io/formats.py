"""Image format detection by content, and the file suffixes of supported and skipped formats."""

import pillow_heif
from PIL import (
    BmpImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

HEADER_BYTES = 32
FORMAT_NAMES = "JPEG, PNG, TIFF, WebP, BMP or HEIC"

_PILLOW_PLUGINS: dict[str, type[Image.Image]] = {
    "jpeg": JpegImagePlugin.JpegImageFile,
    "png": PngImagePlugin.PngImageFile,
    "tiff": TiffImagePlugin.TiffImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
}
_BMP_FILE_HEADER_BYTES = 14
_HEIC_MIME_TYPES = ("image/heic", "image/heic-sequence", "image/heif")


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGE_SUFFIXES = _parse_suffixes("jpg jpeg jpe jfif png tif tiff webp bmp heic heif hif")
# Maps a suffix to the media type that a skip message names. Camera RAW must be recognized by
# suffix: most RAW files are valid TIFF, and would decode to their embedded thumbnail.
UNSUPPORTED_SUFFIXES = {
    suffix: media_type
    for media_type, names in {
        "camera RAW": "3fr arw cr2 cr3 dng erf iiq nef nrw orf pef raf raw rw2 sr2 srw x3f",
        "video": "3gp avi m2ts m4v mkv mov mp4 mpeg mpg mts webm wmv",
        "unsupported image format": "avif exr gif jp2 jxl psd",
    }.items()
    for suffix in _parse_suffixes(names)
}


def detect_format(content: bytes) -> str | None:
    """Returns `jpeg`, `png`, `tiff`, `webp`, `bmp`, `heic` or None, from the first `HEADER_BYTES`.

    It uses the header checks of Pillow and pillow-heif. libvips's loader lookup cannot serve: it
    needs the entire file to recognize a TIFF, and it passes the content to the probes of all
    installed loaders, which can include SVG, PDF and ImageMagick.
    """
    header = content[:HEADER_BYTES]
    if len(header) < _BMP_FILE_HEADER_BYTES + 4:  # Shorter than any valid image.
        return None
    for name, plugin in _PILLOW_PLUGINS.items():
        if _is_accepted_by(plugin, header):
            return name
    # The BMP plugin checks only for "BM", which text files can start with too.
    if _is_accepted_by(BmpImagePlugin.BmpImageFile, header) and _is_accepted_by(
        BmpImagePlugin.DibImageFile, header[_BMP_FILE_HEADER_BYTES:]
    ):
        return "bmp"
    # pillow-heif reads only the major brand, so it reports AVIF with brand `mif1` as image/heif.
    if pillow_heif.is_supported(header) and b"avif" not in header:
        return "heic" if pillow_heif.get_file_mimetype(header) in _HEIC_MIME_TYPES else None
    return None


def is_lossless_webp(content: bytes) -> bool:
    """Returns whether the first bitstream chunk of a WebP file is `VP8L`.

    It iterates over the RIFF chunks, because neither libvips nor Pillow reports the compression.
    """
    offset = 12
    while offset < len(content) and not content.startswith((b"VP8 ", b"VP8L"), offset):
        chunk_size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size + chunk_size % 2
    return content.startswith(b"VP8L", offset)


def _is_accepted_by(plugin: type[Image.Image], header: bytes) -> bool:
    """Runs the header check that `plugin` registered for `Image.open`."""
    _, accepts_header = Image.OPEN[str(plugin.format)]
    assert accepts_header
    return bool(accepts_header(header))
