"""Read the EXIF orientation by which a stored image is turned upright, and turn others alike."""

import re

from PIL import Image

from wdsload.errors import DataError
from wdsload.native import reference
from wdsload.native.structure import JPEG_START, PNG_START

# The EXIF entry "orientation, one integer, from 2 to 8", in either byte order.
_TURNING = re.compile(
    rb"\x01\x12\0.\0\0\0\x01\0{1,3}[\2-\x08]|\x12\x01.\0\x01\0\0\0[\2-\x08]", re.S
)


def orientation(data: bytes | memoryview) -> int:
    """From 1, which is as stored, to 8; from 5 on the image lies on its side. 1 if unreadable."""
    is_jpeg, is_png = (bytes(data[:8]).startswith(start) for start in (JPEG_START, PNG_START))
    if (is_jpeg and not _jpeg_may_turn(data)) or (is_png and not _png_may_turn(data)):
        return 1
    try:
        with reference._opened(bytes(data)) as (image, _):
            if is_png:
                image.load()  # its EXIF may follow the pixels
            return max(reference._orientation(image), reference._tiff_orientation(image))
    except DataError:  # the decoder reports it
        return 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(reference._TO_UPRIGHT[orientation])


def _jpeg_may_turn(data: bytes | memoryview) -> bool:
    """This spares nearly every photo Pillow's slow reading of its header."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] not in (0xDA, 0xFF):
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if data[at + 4 : at + 8] == b"Exif" and _TURNING.search(data, at, end):
            return True
        at = end
    return bytes(data[at : at + 2]) != b"\xff\xda"


def _png_may_turn(data: bytes | memoryview) -> bool:
    at = 8
    while at + 8 <= len(data):
        if data[at + 4 : at + 8] == b"eXIf" or data[at + 8 : at + 13] == b"exif\0":
            return True
        at += 12 + int.from_bytes(data[at : at + 4], "big")
    return False
