"""Tell an intact TIFF that Pillow cannot decode, such as one of many bands, from a damaged one."""

import itertools
import operator
import struct
from collections.abc import Iterator

from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError

_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WIDTH, _HEIGHT, _BITS, _BANDS = 256, 257, 258, 277
_PIECES = ((273, 279), (324, 325))  # the tags with the offsets and sizes of strips, and of tiles
_WANTED = {_WIDTH, _HEIGHT, _BITS, _BANDS, *itertools.chain(*_PIECES)}
_NUMBERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_MOST_PILLOW_BANDS = 6
_MOST_PAGES = 1 << 16


def refuse_many_bands(data: bytes) -> None:
    """Call this before Pillow, which logs an error for each such file."""
    try:
        bands = next(_pages(data), {}).get(_BANDS, (1,))[0]
    except DataError:
        return
    if bands > _MOST_PILLOW_BANDS:
        refuse(data)


def refuse(data: bytes) -> None:
    """Raise NoDecoderError if this is a whole TIFF, and DataError if it is part of one."""
    first = None
    for page in itertools.islice(_pages(data), _MOST_PAGES):
        first = first or page
        pieces = [(page[at], page[size]) for at, size in _PIECES if at in page and size in page]
        if not pieces or not all(0 < page.get(side, (0,))[0] < 2**31 for side in (_WIDTH, _HEIGHT)):
            raise DataError("the TIFF's header is corrupt")
        if (end := max(map(operator.add, *pieces[0]))) > len(data):
            raise DataError(f"the TIFF is truncated: it has {len(data):,} of {end:,} bytes or more")
    if first:
        bands, bits = (first.get(tag, (1,))[0] for tag in (_BANDS, _BITS))
        raise NoDecoderError(
            f"a kind of TIFF that Pillow cannot decode ({bands} band(s) of {bits} bits)",
            'decode(image=("tif", lambda data: tifffile.imread(io.BytesIO(data))))',
            (first[_WIDTH][0], first[_HEIGHT][0]),
        )


def _pages(data: bytes) -> Iterator[dict[int, tuple[int, ...]]]:
    """The wanted tags of each page. There are none if it is no TIFF."""
    if not data.startswith(_STARTS):
        return
    order, is_big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    word = "Q" if is_big else "I"
    offset, count = struct.Struct(order + word), struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(f"{order}HH{word}{offset.size}s")
    seen = {0}
    try:
        [at] = offset.unpack_from(data, offset.size)
        while at not in seen:
            seen.add(at)
            start = at + count.size
            stop = start + count.unpack_from(data, at)[0] * entry.size
            page = {}
            for tag, kind, length, value in entry.iter_unpack(data[start:stop]):
                if tag in _WANTED and kind in _NUMBERS and length:
                    layout = f"{order}{length}{_NUMBERS[kind]}"
                    is_inline = struct.calcsize(layout) <= offset.size
                    place = (value, 0) if is_inline else (data, *offset.unpack(value))
                    page[tag] = struct.unpack_from(layout, *place)
            [at] = offset.unpack_from(data, stop)
            yield page
    except (struct.error, OverflowError) as error:
        raise DataError("the TIFF is truncated, or its header is corrupt") from error
