"""Write one tar and its index. The same samples always give the same bytes."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from wdsload.errors import UsageError
from wdsload.format.index import HEAD_BYTES, IndexBuilder, Media, encode_name
from wdsload.format.media_headers import probe
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.members import BLOCK
from wdsload.format.tar.names import split_name

END_BYTES = 2 * BLOCK

_MAX_NAME_BYTES = 100
_MAX_SIZE = 8**11 - 1
_FLUSH_BYTES = 2**20
_OWNER = b"0000644\0" + b"0000000\0" * 2
_MTIME = b"0" * 11 + b"\0"
_TAIL = (bytes(100) + b"ustar\x0000").ljust(BLOCK - 157, b"\0")
_FIXED_SUM = sum(_OWNER + _MTIME + b" " * 8 + _TAIL)
_UNSAFE_KEY = re.compile(r"[\0\n]|^/|(^|/)\.\.(/|$)")


def member_header(name: bytes, size: int) -> bytes:
    """One plain header, after a PAX record only if the name or the size does not fit in it."""
    if len(name) <= _MAX_NAME_BYTES and size <= _MAX_SIZE:
        return _header(name, size, b"0")
    records = _pax_record(b"path", name) if len(name) > _MAX_NAME_BYTES else b""
    if size > _MAX_SIZE:
        records, size = records + _pax_record(b"size", b"%d" % size), 0
    extended = _header(b"PaxHeader", len(records), b"x") + records + bytes(-len(records) % BLOCK)
    return extended + _header(name[:_MAX_NAME_BYTES], size, b"0")


def _header(name: bytes, size: int, kind: bytes) -> bytes:
    octal = b"%011o\0" % size
    checksum = b"%06o\0 " % (_FIXED_SUM + sum(name) + sum(octal) + kind[0])
    return b"".join((name.ljust(100, b"\0"), _OWNER, octal, _MTIME, checksum, kind, _TAIL))


def _pax_record(keyword: bytes, value: bytes) -> bytes:
    body = b" %s=%s\n" % (keyword, value)
    length = len(body) + len(str(len(body) + len(str(len(body)))))  # it counts its own digits
    return b"%d%s" % (length, body)


def check_key(key: Any, previous: str | None) -> None:
    """Refuse a key that would read back as another, or merge with its neighbour."""
    if not isinstance(key, str) or not key:
        raise UsageError(f"A sample's '__key__' must be a non-empty str, not {key!r}.")
    if "." in key.rpartition("/")[2]:
        raise UsageError(
            f"The key {key!r} has a dot, and readers take what follows a dot as the field's name. "
            "Replace it, for example with '_'."
        )
    if _UNSAFE_KEY.search(key) or split_name(f"{key}.x") != (key, "x"):
        raise UsageError(
            f"The key {key!r} cannot name a file in a shard. A key is a relative path with no "
            "'..', line break, NUL, final '/' or first folder like '__x__'."
        )
    if key == previous:
        raise UsageError(
            f"Two samples in a row have the key {key!r}, so they would read back as one. "
            "Give each its own key."
        )


@functools.lru_cache(maxsize=4096)
def _suffix(field: str) -> bytes:
    if (
        not field
        or "\0" in field
        or field.endswith("__")
        or split_name(f"x.{field}") != ("x", field)
    ):
        raise ValueError(
            f"the field name {field!r} would not read back the same. Use a lower-case name such "
            "as 'jpg' or 'mask.png', with no '/' and no final '__'"
        )
    return b"." + encode_name(field)


@functools.lru_cache(maxsize=4096)
def _in_order(fields: tuple[str, ...]) -> list[str]:
    """Sorted, with 2.jpg before 10.jpg, since a pattern's list has the stored order."""
    return sorted(fields, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


class TarBuilder:
    """Appends samples to a tar. A refused sample leaves no trace."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self.size = 0
        self._write = write
        self._index = IndexBuilder()
        self._pending: list[bytes] = []
        self._written = 0
        self._head = b""
        self._last_key: str | None = None

    def __len__(self) -> int:
        return len(self._index)

    def add(self, key: str, fields: Mapping[str, bytes], known: Mapping[str, Media]) -> None:
        check_key(key, self._last_key)
        parts, cells, end = [], [], self.size
        try:
            if not fields:
                raise ValueError("it has no fields")
            name = encode_name(key)
            for field in _in_order(tuple(fields)):
                data = fields[field]
                header, padding = (
                    member_header(name + _suffix(field), len(data)),
                    -len(data) % BLOCK,
                )
                media = known.get(field) or probe(field, data)
                end += len(header)
                cells.append((field, end, len(data), xxhash.xxh64_intdigest(data), media))
                parts += [header, data, bytes(padding)]
                end += len(data) + padding
            self._index.add(name, cells)
        except ValueError as error:
            raise UsageError(f"The sample {key[:200]!r} cannot be written: {error}.") from error
        self._pending += parts
        self.size, self._last_key = end, key
        if end - self._written >= _FLUSH_BYTES:
            self._flush()

    def finish(self, name: str) -> tuple[ShardEntry, bytes]:
        """End the tar, and return its manifest entry and its index."""
        self._pending.append(bytes(END_BYTES))
        self.size += END_BYTES
        self._flush()
        return self._index.build(name, self.size, self._head)

    def _flush(self) -> None:
        data = b"".join(self._pending)
        self._pending.clear()
        self._head = self._head or data[:HEAD_BYTES]
        self._written += len(data)
        self._write(data)
