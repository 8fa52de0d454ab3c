"""The index of one shard: where each field of each sample lies, and its checksum.

An index is a series of equal-length pages that each describe and verify themselves, so any
rows can be fetched with one range request. docs/reference/formats.md gives the layout.
"""

import functools
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from wdsload.errors import DataError
from wdsload.format.shard_list import ShardEntry, locate
from wdsload.storage import urls

INDEX_SUFFIX = ".wdsidx"
VERSION = 1
PAGE_ROWS = 64
HEAD_BYTES = 4096  # the start of the tar, whose checksum tells a regenerated shard cheaply

MAX_FIELDS = 1024
MAX_FIELD_BYTES = 255
MAX_KEY_BYTES = 1024
MAX_INDEX_BYTES = 2**30  # of its rows
MAX_FILE_BYTES = 2 * MAX_INDEX_BYTES  # with its pages' headers and padding

CELL = np.dtype(
    [
        ("offset", "<i8"),
        ("size", "<i8"),
        ("checksum", "<u8"),
        ("width", "<i4"),
        ("height", "<i4"),
        ("frames", "<i4"),
    ]
)

Buffer = bytes | bytearray | memoryview
Media = tuple[int, int, int]

_ATTRIBUTES = ("offset", "size", "checksum", "width", "height", "frames")
_MAGIC = b"WDSIDX"
_HEADER = struct.Struct("<6sHIHHHIQIIQ16s")
_CHECKSUM_BYTES = 8
_PARTIAL, _SCATTERED = 1, 2
_GROUP_FLAGS = {None: 0, "last_dot": 4, "folder": 8}


class FieldLimitError(DataError, ValueError):
    """There are more field names than an index holds."""


class Header(NamedTuple):
    """What every page of an index starts with."""

    magic: bytes
    version: int
    page_size: int
    flags: int
    field_count: int
    key_width: int
    layout_size: int
    shard_size: int
    rows: int
    first_row: int
    head_checksum: int
    digest: bytes

    @property
    def partial(self) -> bool:
        """Whether the tar was damaged, so that the index holds its good samples only."""
        return bool(self.flags & _PARTIAL)

    @property
    def group(self) -> str | None:
        return next((group for group, flag in _GROUP_FLAGS.items() if self.flags & flag), None)


@dataclass(frozen=True, eq=False)
class RowLayout:
    """How the rows of an index are packed. Attributes that are all zero take no space."""

    fields: tuple[str, ...]
    key_width: int
    row: np.dtype


class Pages(NamedTuple):
    """Verified pages of one index: `rows` is [pages, rows per page] of `layout.row`."""

    header: Header
    layout: RowLayout
    rows: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


def encode_name(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_keys(keys: np.ndarray) -> list[str]:
    """All at once: no key holds a NUL."""
    return decode_name(b"\0".join(keys.tolist())).split("\0") if len(keys) else []


def decode_name(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def url_beside(shard_url: str) -> str:
    return urls.join(urls.parent(shard_url), urls.basename(shard_url) + INDEX_SUFFIX)


def url_of(folder: str, entry: ShardEntry, shard_url: str) -> str:
    """Where the index of a shard lies, by its entry in the manifest in `folder`."""
    return locate(folder, entry.index) if entry.index else url_beside(shard_url)


def page_count(rows: int) -> int:
    return max(1, -(-rows // PAGE_ROWS))


class IndexBuilder:
    """Collects a shard's samples in order. `add` raises ValueError past a limit."""

    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._key_width = 1
        self._field_numbers: dict[str, int] = {}
        self._cells = array("Q")
        self._is_scattered = False

    def __len__(self) -> int:
        return len(self._keys)

    def add(
        self, key: bytes, cells: Sequence[tuple[str, int, int, int, Media]], row: int | None = None
    ) -> None:
        """Add fields (name, offset, size, checksum, media size) to a row; by default a new one."""
        numbers, row = self._field_numbers, len(self._keys) if row is None else row
        new = [cell[0] for cell in cells if cell[0] not in numbers]
        key_width = max(self._key_width, len(key))
        _check_limits(max(row + 1, len(self._keys)), key_width, len(numbers) + len(new))
        for field in new:
            if len(encode_name(field)) > MAX_FIELD_BYTES:
                raise ValueError(
                    f"a field name is longer than the limit of {MAX_FIELD_BYTES} bytes"
                )
        for field in new:
            numbers[field] = len(numbers)
        self._key_width = key_width
        if row == len(self._keys):
            self._keys.append(key)
        else:
            self._is_scattered = True
        for field, offset, size, checksum, media in cells:
            self._cells.extend((row, numbers[field], offset, size + 1, checksum, *media))

    def drop(self, keys: set[bytes]) -> None:
        """Take out the samples with these keys."""
        if not keys:
            return
        kept = np.array([key not in keys for key in self._keys])
        cells = np.frombuffer(self._cells, np.int64).reshape(-1, 2 + len(_ATTRIBUTES))
        cells = cells[kept[cells[:, 0]]]
        cells[:, 0] = np.cumsum(kept)[cells[:, 0]] - 1
        self._keys = [key for key in self._keys if key not in keys]
        self._cells = array("Q", cells.tobytes())

    def build(
        self,
        name: str,
        shard_size: int,
        head: bytes,
        *,
        partial: bool = False,
        group: str | None = None,
    ) -> tuple[ShardEntry, bytes]:
        """Return the shard's manifest entry and its index. `head` is the start of the tar."""
        count = len(self._keys)
        cells = np.frombuffer(self._cells, np.uint64).reshape(-1, 2 + len(_ATTRIBUTES))
        if self._is_scattered:
            cells = cells[cells[:, 0].argsort()]
        used = set(np.unique(cells[:, 1]).tolist())
        fields = sorted(field for field, number in self._field_numbers.items() if number in used)
        by_field = [cells[cells[:, 1] == self._field_numbers[field]] for field in fields]

        # Media sizes stay out of the digest: they depend on which decoders are installed.
        digest = xxhash.xxh3_128(struct.pack("<QQ", shard_size, count) + b"\0".join(self._keys))
        described = b""
        for field, own in zip(fields, by_field, strict=True):
            encoded = encode_name(field)
            digest.update(b"\0" + encoded + b"\0" + own[:, [0, 2, 3, 4]].astype("<u8").tobytes())
            widths = [_width_of(int(largest)) for largest in own[:, 2:].max(axis=0)]
            described += bytes([*widths, len(encoded)]) + encoded
        layout = _parse_layout(described, len(fields), self._key_width)

        pages = page_count(count)
        rows = np.zeros(pages * min(count, PAGE_ROWS), layout.row)
        rows["key"][:count] = self._keys
        for number, own in enumerate(by_field):
            for position, attribute in enumerate(_ATTRIBUTES, start=2):
                if f"{attribute}{number}" in (layout.row.names or ()):
                    rows[f"{attribute}{number}"][own[:, 0]] = own[:, position]

        counts = [len(own) for own in by_field]
        preamble = struct.pack(f"<{len(counts)}I", *counts) + described
        bodies = rows.view(np.uint8).reshape(pages, rows.nbytes // pages)
        header = Header(
            _MAGIC,
            VERSION,
            _HEADER.size + len(preamble) + bodies.shape[1] + _CHECKSUM_BYTES,
            _PARTIAL * partial | _SCATTERED * self._is_scattered | _GROUP_FLAGS[group],
            len(fields),
            self._key_width,
            len(described),
            shard_size,
            count,
            0,
            xxhash.xxh64_intdigest(head[:HEAD_BYTES]),
            digest.digest(),
        )
        parts = []
        for number, body in enumerate(bodies):
            page = _HEADER.pack(*header._replace(first_row=number * PAGE_ROWS))
            page += preamble + body.tobytes()
            parts += [page, xxhash.xxh64_intdigest(page).to_bytes(_CHECKSUM_BYTES, "little")]
        return describe(name, b"".join(parts[:2])), b"".join(parts)


def read_header(data: Buffer) -> Header:
    """Parse the start of a page. The page's checksum is not verified."""
    if len(data) < _HEADER.size:
        raise DataError("it is cut short")
    header = Header._make(_HEADER.unpack_from(data))
    if header.magic != _MAGIC:
        raise DataError("it is not a wdsload index")
    if header.version != VERSION:
        raise DataError(
            f"it has format version {header.version}, and this wdsload reads version {VERSION} "
            "(a newer wdsload may read it)"
        )
    try:
        _check_limits(header.rows, header.key_width, header.field_count)
    except ValueError as error:
        raise DataError(f"it is damaged: {error}") from None
    return header


def describe(name: str, first_page: Buffer) -> ShardEntry:
    """The manifest entry of the shard whose index starts with `first_page`."""
    header, layout, _ = read_pages(first_page[: read_header(first_page).page_size], 0)
    counts = struct.unpack_from(f"<{header.field_count}I", first_page, _HEADER.size)
    return ShardEntry(
        name=name,
        count=header.rows,
        size=header.shard_size,
        index_size=header.page_size * page_count(header.rows),
        digest=header.digest.hex(),
        fields=dict(zip(layout.fields, counts, strict=True)),
        key_width=header.key_width,
        group=header.group,
        scattered=bool(header.flags & _SCATTERED) or None,
    )


def read_pages(data: Buffer, first_page: int) -> Pages:
    """Verify whole neighbouring pages. The DataError's text is a cause, for the caller to place."""
    view = memoryview(data)
    header = read_header(view)
    size = header.page_size
    if size < _HEADER.size + _CHECKSUM_BYTES or len(view) % size:
        raise DataError("it is cut short or damaged")
    for number, start in enumerate(range(0, len(view), size), start=first_page):
        end = start + size - _CHECKSUM_BYTES
        stored = int.from_bytes(view[end : start + size], "little")
        if xxhash.xxh64_intdigest(view[start:end]) != stored:
            raise DataError(f"page {number} fails its checksum")
        first_row, _, digest = _HEADER.unpack_from(view, start)[-3:]
        if first_row != number * PAGE_ROWS or digest != header.digest:
            raise DataError(f"page {number} is out of place")

    layout_start = _HEADER.size + 4 * header.field_count
    rows_start = layout_start + header.layout_size
    if rows_start > size:
        raise DataError("its header is damaged")
    described = bytes(view[layout_start:rows_start])
    layout = _parse_layout(described, header.field_count, header.key_width)
    page_rows = min(header.rows, PAGE_ROWS)
    if rows_start + page_rows * layout.row.itemsize + _CHECKSUM_BYTES != size:
        raise DataError("its header is damaged")
    shape, strides = (len(view) // size, page_rows), (size, layout.row.itemsize)
    return Pages(header, layout, np.ndarray(shape, layout.row, view, rows_start, strides))


def unpack(pages: Sequence[Pages], fields: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Keys [n, PAGE_ROWS] and cells [n, PAGE_ROWS, fields] of pages that are packed alike."""
    layout = pages[0].layout
    lengths = [len(part.rows) for part in pages]
    whole_rows = f"V{layout.row.itemsize}"  # copied as plain bytes, which is far quicker
    packed = np.zeros((sum(lengths), PAGE_ROWS), whole_rows)
    start = 0
    for part in pages:
        packed[start : start + len(part.rows), : part.rows.shape[1]] = part.rows.view(whole_rows)
        start += len(part.rows)
    rows = packed.view(layout.row)

    cells = np.zeros((*rows.shape, len(fields)), CELL)
    stored = set(layout.row.names or ())
    positions = {field: position for position, field in enumerate(fields)}
    for number, field in enumerate(layout.fields):
        if field not in positions:
            raise DataError(f"it has the field {field!r}, which the manifest lacks")
        for attribute in _ATTRIBUTES:
            if f"{attribute}{number}" in stored:
                cells[attribute][..., positions[field]] = rows[f"{attribute}{number}"]
    offsets, sizes = cells["offset"], cells["size"]
    sizes -= 1
    ends = np.repeat([min(part.header.shard_size, 2**62) for part in pages], lengths)[:, None, None]
    if ((offsets < 0) | (sizes < -1) | (sizes > ends - offsets)).any():
        raise DataError("it places a field outside the shard")
    return np.ascontiguousarray(rows["key"]), cells


def read_index(data: Buffer) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """The fields, keys [n] and cells [n, fields] of a whole index."""
    pages = read_pages(data, 0)
    count, fields = pages.header.rows, pages.layout.fields
    if len(pages.rows) != page_count(count):
        raise DataError("it is cut short or damaged")
    keys, cells = unpack([pages], fields)
    return fields, keys.reshape(-1)[:count], cells.reshape(keys.size, len(fields))[:count]


def _check_limits(rows: int, key_width: int, field_count: int) -> None:
    if key_width > MAX_KEY_BYTES:
        raise ValueError(f"a key is longer than the limit of {MAX_KEY_BYTES:,} bytes")
    if field_count > MAX_FIELDS:
        raise FieldLimitError(
            f"there are more than {MAX_FIELDS:,} different field names (by default, all that "
            "follows a file name's first dot is the field)"
        )
    if rows * (key_width + field_count * CELL.itemsize) > MAX_INDEX_BYTES:
        raise ValueError(
            f"the index of {rows:,} samples with {field_count} fields passes the limit of "
            f"{MAX_INDEX_BYTES >> 30} GiB for one shard"
        )


def _width_of(largest: int) -> int:
    return next(width for width in (0, 1, 2, 4, 8) if largest < 1 << 8 * width)


@functools.lru_cache(maxsize=256)
def _parse_layout(described: bytes, field_count: int, key_width: int) -> RowLayout:
    attributes = [("key", f"S{key_width}")]
    fields: list[str] = []
    position = 0
    for number in range(field_count):
        fixed = described[position : position + len(_ATTRIBUTES) + 1]
        if len(fixed) <= len(_ATTRIBUTES) or not set(fixed[:-1]) <= {0, 1, 2, 4, 8}:
            raise DataError("its list of fields is damaged")
        position += len(fixed) + fixed[-1]
        fields.append(decode_name(described[position - fixed[-1] : position]))
        for attribute, width in zip(_ATTRIBUTES, fixed, strict=False):
            if width:
                attributes.append((f"{attribute}{number}", f"<u{width}"))
    if position != len(described) or len(set(fields)) != field_count or not key_width:
        raise DataError("its list of fields is damaged")
    return RowLayout(tuple(fields), key_width, np.dtype(attributes))
