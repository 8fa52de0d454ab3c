"""Check that a JPEG or PNG is whole, and mend one that lacks only its end.

Pillow ignores the checksums of pixel data, and accepts cut files once any library in the process
has set LOAD_TRUNCATED_IMAGES, so the Pillow path checks these itself.
"""

import io
import re
import struct
import zlib

from PIL import Image

from wdsload.errors import DataError
from wdsload.native import extension

JPEG_START = b"\xff\xd8\xff"
PNG_START = b"\x89PNG\r\n\x1a\n"
MAX_PIXELS = 1 << 27
MAX_SIDE = 1_000_000
MAX_SCANS = 100
SIZE_LIMIT = f"the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"

_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_SAMPLES = {2: 3, 4: 2, 6: 4}  # by colour type; the others have one
# Left, top and the two steps of each pass of an interlaced PNG.
_ADAM7 = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise DataError(f"the image is {width}x{height}, over {SIZE_LIMIT}")


def whole_file(data: bytes) -> bytes:
    """The file with a proper end, or a DataError unless its pixels are provably all there."""
    if data.startswith(JPEG_START):
        return _whole_jpeg(data)
    return _whole_png(data) if data.startswith(PNG_START) else data


def _whole_jpeg(data: bytes) -> bytes:
    position, scans = 2, []
    while found := _SEGMENT_MARKER.search(data, position):
        marker, position = found[0][1], found.end()
        if marker == _END_OF_IMAGE:
            return data
        position += int.from_bytes(data[position : position + 2])
        if marker == _START_OF_SCAN:
            scans.append(position)
        if len(scans) > MAX_SCANS:
            raise DataError(f"the JPEG has more than {MAX_SCANS} scans")
    if len(scans) == 1:
        after = _SEGMENT_MARKER.search(data, scans[0])
        data = data[: after.start() if after else None].rstrip(b"\xff")
        # The scan ends on the very byte if it needs that byte, and nothing after it matters.
        padded = (_jpeg_pixels(data + bytes([byte]) * 16) for byte in (0x00, 0x69, 0xAA, 0xF5))
        pixels = next(padded)
        if pixels and all(other == pixels for other in padded) and not _jpeg_pixels(data[:-2]):
            return data + bytes([0xFF, _END_OF_IMAGE])
    raise DataError("the JPEG is truncated")


def _jpeg_pixels(data: bytes) -> bytes | None:
    """None if libjpeg wants more data. Unlike `load`, this never pads it."""
    try:
        header = Image.open(io.BytesIO(data), formats=["JPEG"])
        check_size(*header.size)
        return Image.frombytes(header.mode, header.size, data, "jpeg", header.mode, "").tobytes()
    except (OSError, ValueError):
        return None


def _whole_png(data: bytes) -> bytes:
    position, compressed, flaw = len(PNG_START), [], None
    while (kind := data[position + 4 : position + 8]) != b"IEND":
        stop = position + 8 + int.from_bytes(data[position : position + 4])
        checked, checksum = memoryview(data)[position + 4 : stop], data[stop : stop + 4]
        if kind == b"IDAT":
            compressed.append(checked[4:])
        if len(checksum) < 4:
            flaw = "the PNG is truncated"
            if kind == b"eXIf" or not compressed:
                raise DataError(flaw)
            position = stop + 4 if kind == b"IDAT" and stop <= len(data) else position
            break
        matters = kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
        if matters and zlib.crc32(checked) != int.from_bytes(checksum):
            flaw = "the PNG is corrupt: a chunk fails its checksum"
            if kind != b"IDAT":
                raise DataError(flaw)
        position = stop + 4
    # The kernel leaves a PNG to us when it does not inflate cleanly, which Pillow may not notice.
    if flaw or extension.available():
        _check_png_pixels(data, b"".join(compressed), flaw)
    return data[:position].ljust(position, b"\0") + _PNG_END


def _check_png_pixels(data: bytes, compressed: bytes, flaw: str | None) -> None:
    """After a flaw, only the stream's own checksum proves them whole. Else it may be absent."""
    width, height, depth, colour, interlaced = struct.unpack_from(">IIBBxx?", data, 16)
    check_size(width, height)
    bits, wanted = depth * _PNG_SAMPLES.get(colour, 1), 0
    for left, top, across, down in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            wanted += len(range(top, height, down)) * (1 + (columns * bits + 7) // 8)
    inflater = zlib.decompressobj()
    try:
        is_whole = len(inflater.decompress(compressed, wanted + 1)) >= wanted
    except zlib.error:
        is_whole = False
    if not is_whole or (flaw and not inflater.eof):
        raise DataError(flaw or "the PNG is truncated or corrupt: its pixels do not decompress")
