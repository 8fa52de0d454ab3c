"""Read an image's or a video's upright size from its headers, without decoding it."""

import io
import re
import struct

from wdsload.errors.no_decoder import NoDecoderError

IMAGE_TYPES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "apng", "webp", "gif", "bmp", "tif", "tiff", "avif"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2"}
)
VIDEO_TYPES = frozenset(
    {"mp4", "webm", "avi", "mkv", "mov", "flv", "wmv", "m4v", "mpg", "mpeg", "ogv"}
)
AUDIO_TYPES = frozenset(
    {"flac", "wav", "mp3", "opus", "ogg", "oga", "m4a", "aac", "aif", "aiff", "sph"}
)
VISUAL_TYPES = IMAGE_TYPES | VIDEO_TYPES
RECORDED_TYPES = VISUAL_TYPES | AUDIO_TYPES
TEXT_TYPES = frozenset({"txt", "text", "transcript"})
INTEGER_TYPES = frozenset({"cls", "cls2", "index", "inx", "id"})
JSON_TYPES = frozenset({"json", "jsn"})
MULTI_HOT_FIELD = "cls.npy"  # in place of cls, where a sample has several classes
# In the metadata: a sample has one file for each role and number, but their extensions differ.
MIXED_LISTS = "mixed_lists"
UNKNOWN = (0, 0, 0)

_PILLOW_FORMATS = ("WEBP", "GIF", "BMP", "PPM", "TIFF", "AVIF", "JPEG2000")
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def field_type(field: str) -> str:
    return field.rpartition(".")[2]


def field_role(field: str) -> tuple[str, frozenset[str]] | None:
    """Equal for fields that differ only in their number, and in the format of one medium."""
    stem, _, kind = field.rpartition(".")
    medium = next((each for each in (IMAGE_TYPES, VIDEO_TYPES, AUDIO_TYPES) if kind in each), None)
    return (re.sub(r"(^|\.)\d+$", "", stem), medium) if medium else None


def probe(field: str, data: bytes) -> tuple[int, int, int]:
    """Upright width, height and frames; zeros for anything else or anything unreadable."""
    kind = field_type(field)
    if kind not in VISUAL_TYPES:
        return UNKNOWN
    try:
        media = _probe_video(data) if kind in VIDEO_TYPES else _probe_image(data)
    except NoDecoderError as error:
        return (*error.size, 1) if min(error.size) else UNKNOWN
    except Exception:  # decoding reports a bad sample, when and if it is used
        return UNKNOWN
    return media if min(media) > 0 and max(media) < 2**31 else UNKNOWN


def _probe_image(data: bytes) -> tuple[int, int, int]:
    if data.startswith(b"\xff\xd8"):
        size = _plain_jpeg_size(data)
    elif data.startswith(b"\x89PNG"):
        size = _plain_png_size(data)
    else:
        size = _plain_size_by_pillow(data)
    if size is None:
        from wdsload import native

        size = native.check_image(data)  # the decoder's own reading of the orientation
    return (*size, 1)


def _plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """The size of a JPEG that has no metadata in which an orientation could lie."""
    size, position = None, 2
    while position + 9 <= len(data) and data[position] == 0xFF:
        marker = data[position + 1]
        if marker == 0xDA:
            return size
        if marker in (0xE1, 0xFF):
            break
        if marker in _FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, position + 5)
            size = width, height
        position += 2 + (data[position + 2] << 8 | data[position + 3])
    return None


def _plain_png_size(data: bytes) -> tuple[int, int] | None:
    """The size of a PNG that has no metadata in which an orientation could lie."""
    position = 8
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IEND":
            break
        if kind == b"eXIf" or data.startswith(b"exif\0", position + 8):
            return None
        position += length + 12
    return struct.unpack_from(">II", data, 16)


def _plain_size_by_pillow(data: bytes) -> tuple[int, int] | None:
    from PIL import Image, UnidentifiedImageError

    from wdsload.native import tiff

    Image.init()
    formats = [name for name in _PILLOW_FORMATS if name in Image.OPEN]
    try:
        with Image.open(io.BytesIO(tiff.for_pillow(data)), formats=formats) as image:
            return None if image.info.get("exif") else image.size
    except UnidentifiedImageError:
        return None


def _probe_video(data: bytes) -> tuple[int, int, int]:
    from wdsload.format.video.stream import VideoStream

    stream = VideoStream(data)
    return (*stream.display_of(next(stream.decode([0]))).size, stream.count)
