"""Tell by its tags whether Pillow reads all of a TIFF, and an intact TIFF from a damaged one."""

import io
import itertools
import operator
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READER = "lambda data: tifffile.imread(io.BytesIO(data))"

_ROLE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _COLOURS = 254, 256, 257, 258, 259, 262
_ORIENTATION, _BANDS, _PLANAR, _EXTRAS, _NUMBER_KIND = 274, 277, 284, 338, 339
_SLICES, _PHOTOSHOP = 32997, 34377
_PIECES = ((273, 279), (324, 325))  # the tags with the offsets and sizes of strips, and of tiles
_WANTED = {_ROLE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _COLOURS, _ORIENTATION, _BANDS, _PLANAR}
_WANTED |= {_EXTRAS, _NUMBER_KIND, _SLICES, _PHOTOSHOP, *itertools.chain(*_PIECES)}
_NUMBERS = {1: "B", 3: "H", 4: "I", 7: "B", 16: "Q"}

_RGB, _OLD_JPEG, _ALPHA, _REDUCED_OR_MASK = 2, 6, 2, 0b101
_COLOUR_BANDS = {_RGB: 3, 5: 4, 6: 3, 8: 3}  # CMYK, YCbCr and Lab. Grey and palettes have one.
_KIND_NAMES = {1: "uint", 2: "int", 3: "float"}
_USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 7, 8, 32773, 32946}  # which every Pillow has
_MOST_PILLOW_BANDS = 6
_MOST_PAGES = 1 << 16


class TiffPage(NamedTuple):
    tags: dict[int, tuple[int, ...]]
    places: dict[int, slice]  # of each tag's first value in the file

    def get(self, tag: int, default: int = 1) -> int:
        return self.tags.get(tag, (default,))[0]

    @property
    def area(self) -> int:
        return self.get(_WIDTH, 0) * self.get(_HEIGHT, 0)

    @property
    def number_type(self) -> str:
        return f"{_KIND_NAMES.get(self.get(_NUMBER_KIND), 'type ')}{self.get(_BITS)}"


def for_pillow(data: bytes) -> bytes:
    """The file to give Pillow, or a refusal where it would drop or garble pages or bands.

    What is no TIFF passes. Call this first: Pillow logs an error for a file of many bands.
    """
    if not data.startswith(STARTS):
        return data
    pages = _pages(data)
    if (first := next(pages, None)) is None:
        return data
    if first.get(_SLICES) > 1 or any(_is_another(page, first) for page in pages):
        refuse(data)
    if _is_garbled(first, data) or _has_other_bands(first, data):
        refuse(data)
    if first.get(_BANDS) == 1 and first.get(_PLANAR) == 2:  # Pillow takes a plane for 8 bits
        return _with_tag(data, first, _PLANAR, 1)
    return data


def refuse(data: bytes) -> None:
    """Raise NoDecoderError if this is a whole TIFF, and DataError if it is part of one."""
    first, count = None, 0
    for page in _pages(data):
        first = first or page
        count += page.get(_SLICES) * (page is first or _is_another(page, first))
        tags = page.tags
        pieces = [(tags[at], tags[size]) for at, size in _PIECES if at in tags and size in tags]
        if not pieces or not all(0 < page.get(side, 0) < 2**31 for side in (_WIDTH, _HEIGHT)):
            raise DataError("the TIFF's header is corrupt")
        if (end := max(map(operator.add, *pieces[0]))) > len(data):
            raise DataError(f"the TIFF is truncated: it has {len(data):,} of {end:,} bytes or more")
    if first:
        held = f"{count} pages of " * (count > 1) + bands_of(data)
        size = first.get(_WIDTH), first.get(_HEIGHT)
        raise NoDecoderError(
            f"a kind of TIFF that Pillow cannot decode faithfully ({held})",
            f'decode(image=("tif", {READER}))',
            size[::-1] if 5 <= first.get(_ORIENTATION) <= 8 else size,
        )


def refuse_rare_compression(data: bytes) -> None:
    """After Pillow has failed on a file, which shows damage only if it knows the compression."""
    if (first := next(_pages(data), None)) and first.get(_COMPRESSION) not in _USUAL_COMPRESSIONS:
        refuse(data)


def bands_of(data: bytes) -> str:
    """Such as "4 bands of uint16"."""
    first = next(_pages(data))
    return f"{first.get(_BANDS)} band{'s' * (first.get(_BANDS) != 1)} of {first.number_type}"


def _is_another(page: TiffPage, first: TiffPage) -> bool:
    """Whether it is more than a thumbnail, an overview or a mask. Not all writers mark those."""
    if page.area > first.area:
        return True
    return not page.get(_ROLE, 0) & _REDUCED_OR_MASK and 2 * page.area > first.area


def _is_garbled(page: TiffPage, data: bytes) -> bool:
    is_planar = page.get(_PLANAR) == 2 and page.get(_BANDS) > 1
    if is_planar and page.get(_BANDS) == 2:
        return True
    if page.get(_COMPRESSION) != 1:  # libtiff gives the machine's byte order, unknown to Pillow
        is_swapped = data[:2] == b"MM" and page.get(_BITS) > 8
        return is_swapped and page.number_type != "uint16"
    is_plain = page.get(_COLOURS) in (_RGB, 5) and page.get(_EXTRAS, _ALPHA) != 1
    return is_planar and (page.get(_BITS) != 8 or not is_plain)


def _has_other_bands(page: TiffPage, data: bytes) -> bool:
    """Whether it has more than colours and one alpha, such as infrared."""
    colours = 3 if page.get(_COMPRESSION) == _OLD_JPEG else _COLOUR_BANDS.get(page.get(_COLOURS), 1)
    others = page.get(_BANDS) - colours
    if others <= 0 or (others == 1 and page.get(_EXTRAS, _ALPHA)):
        return False
    if _PHOTOSHOP in page.tags:  # a photo's saved selections
        return page.get(_BANDS) > _MOST_PILLOW_BANDS
    if (others, page.get(_COLOURS), page.get(_BITS)) != (1, _RGB, 8):
        return True
    with Image.open(io.BytesIO(_with_tag(data, page, _EXTRAS, _ALPHA)), formats=["TIFF"]) as image:
        return image.getchannel("A").getextrema() not in ((0, 0), (255, 255))  # mere padding


def _with_tag(data: bytes, page: TiffPage, tag: int, value: int) -> bytes:
    place = page.places[tag]
    stored = value.to_bytes(place.stop - place.start, "little" if data[:2] == b"II" else "big")
    return data[: place.start] + stored + data[place.stop :]


def _pages(data: bytes) -> Iterator[TiffPage]:
    """The wanted tags of each page. There are none if it is no TIFF."""
    if not data.startswith(STARTS):
        return
    order, is_big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    word = "Q" if is_big else "I"
    offset, count = struct.Struct(order + word), struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(f"{order}HH{word}{word}")
    seen = {0}
    try:
        [at] = offset.unpack_from(data, offset.size)
        while at not in seen and len(seen) <= _MOST_PAGES:
            seen.add(at)
            start = at + count.size
            stop = start + count.unpack_from(data, at)[0] * entry.size
            page = TiffPage({}, {})
            for end in range(start + entry.size, stop + 1, entry.size):
                tag, kind, length, place = entry.unpack_from(data, end - entry.size)
                if tag in _WANTED and kind in _NUMBERS and length:
                    size = struct.calcsize(order + _NUMBERS[kind])
                    place = end - offset.size if length * size <= offset.size else place
                    layout = f"{order}{1 if tag == _PHOTOSHOP else length}{_NUMBERS[kind]}"
                    page.tags[tag] = struct.unpack_from(layout, data, place)
                    page.places[tag] = slice(place, place + size)
            [at] = offset.unpack(data[stop : stop + offset.size].ljust(offset.size, b"\0"))
            yield page
    except (struct.error, OverflowError) as error:
        raise DataError("the TIFF is truncated, or its header is corrupt") from error
