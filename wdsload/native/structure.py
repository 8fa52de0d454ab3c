"""Check that a JPEG or PNG is whole, without decoding it.

Pillow ignores the checksums of pixel data, and accepts cut files once any library in the process
has set LOAD_TRUNCATED_IMAGES, so the Pillow path checks these itself, as the kernel does.
"""

import re
import zlib

from wdsload.errors import DataError

JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG\r\n\x1a\n"
MAX_SCANS = 100

_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")


def check_structure(data: bytes) -> None:
    if data.startswith(JPEG_START):
        _check_jpeg(data)
    elif data.startswith(PNG_START):
        _check_png(data)


def _check_jpeg(data: bytes) -> None:
    position, scans = 2, 0
    while found := _SEGMENT_MARKER.search(data, position):
        marker, position = found[0][1], found.end()
        if marker == _END_OF_IMAGE:
            return
        scans += marker == _START_OF_SCAN
        if scans > MAX_SCANS:
            raise DataError(f"the JPEG has more than {MAX_SCANS} scans")
        position += int.from_bytes(data[position : position + 2])
    raise DataError("the JPEG is truncated")


def _check_png(data: bytes) -> None:
    position = len(PNG_START)
    while (end := position + 12 + int.from_bytes(data[position : position + 4])) <= len(data):
        kind = data[position + 4 : position + 8]
        if kind == b"IEND":
            return
        checked, checksum = memoryview(data)[position + 4 : end - 4], data[end - 4 : end]
        if kind in _PIXEL_CHUNKS and zlib.crc32(checked) != int.from_bytes(checksum):
            raise DataError("the PNG is corrupt: a chunk fails its checksum")
        position = end
    raise DataError("the PNG is truncated")
