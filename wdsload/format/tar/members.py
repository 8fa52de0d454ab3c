"""Walk a tar's members, strictly.

Python's tarfile ends quietly at a damaged header or at a cut between members. This parser
reports both, and never allocates what a header merely claims.
"""

import enum
import io
import logging
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from wdsload.format.index import decode_name

log = logging.getLogger("wdsload")

BLOCK = 512
MAX_EXTENDED_HEADER_BYTES = 16 * 2**20

_RECORD = 20 * BLOCK  # tar fills its last record with zeros
_LONG_RECORDS = [  # what people choose with `tar -b`
    blocks * BLOCK
    for blocks in (40, 60, 80, 126, *range(100, 2001, 100), *(2**n for n in range(5, 12)))
]
_CHUNK_BYTES = 16 * 2**20
_ZERO_BLOCK = bytes(BLOCK)
_ADLER_MODULUS = 65521
_PAX_KEYWORDS = (b"path", b"linkpath", b"size", b"GNU.sparse.name")
_SPARSE = b"GNU.sparse"
_PAX_SIZE = re.compile(rb"\s*\+?(\d+)\s*")


class Kind(enum.Enum):
    FILE = enum.auto()
    HARD_LINK = enum.auto()
    UNUSABLE = enum.auto()  # a member that is not one range of bytes
    JOIN = enum.auto()  # one archive ended and another begins
    GAP = enum.auto()  # damage; the walk goes on at the next sound header
    SHIFT = enum.auto()  # a gap that began inside the latest member


class Member(NamedTuple):
    """A file of the tar, or something that happened between two files."""

    kind: Kind
    name: str = ""
    offset: int = 0
    size: int = 0
    detail: str = ""  # a hard link's target, or what is wrong


class TarDamage(Exception):
    """The tar cannot be read any further. The text is the cause."""


class Corrupt(TarDamage):
    """What was read before cannot be trusted either."""


class _BadHeader(Exception):
    pass


def is_header(block: bytes) -> bool:
    """Whether the block has a correct header checksum, summed unsigned or signed."""
    field = block[148:156]
    if len(block) != BLOCK or (stored := _number(field)) is None or block == _ZERO_BLOCK:
        return False
    if block[257:262] not in (b"ustar", bytes(5)):  # a shifted header can have the same sum
        return False
    # Adler-32 holds the sum of the bytes, and is ten times quicker than sum().
    unsigned = (zlib.adler32(block, 0) & 0xFFFF) - sum(field) + 8 * ord(" ")
    if (unsigned - stored) % _ADLER_MODULUS == 0:
        return True
    signed = sum(memoryview(block).cast("b")) - sum(field) + 8 * ord(" ")
    return signed == stored


class MemberReader:
    """Iterate for the members; call `chunks` for the data of the latest one."""

    def __init__(self, file: io.BufferedIOBase, name: str) -> None:
        self.position = 0
        self._file, self._name = file, name
        self._data_end = self._next_header = self._archive_start = 0
        self._latest = ""
        self._padding = b""
        self._ends_in_zero = False  # the latest member's data
        self._global: dict[bytes, bytes] = {}

    def chunks(self) -> Iterator[bytes]:
        while self.position < self._data_end:
            yield self._read_data(min(self._data_end - self.position, _CHUNK_BYTES))

    def __iter__(self) -> Iterator[Member]:
        block = self._next_block()
        while True:
            if block == _ZERO_BLOCK:
                block, event = self._pass_end()
                if event:
                    yield event
                if not block:
                    return
                if event and event.kind is not Kind.JOIN:
                    block = self._resynchronise(block)
            else:
                try:
                    member = self._read_member(block)
                except _BadHeader as error:
                    # Padding that is not zeros shows that the data before it has shifted.
                    is_shifted = any(self._padding)
                    yield Member(Kind.SHIFT if is_shifted else Kind.GAP, detail=str(error))
                    block = self._resynchronise(b"")
                else:
                    if member:
                        yield member
                    block = self._next_block()
            if not block:
                return

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.position += len(data)
        return data

    def _read_data(self, size: int) -> bytes:
        data = self._read(size)
        if len(data) < size:
            raise TarDamage(
                f"it is cut short at byte {self.position:,}, inside {self._latest!r}, which "
                f"should end at byte {self._data_end:,}"
            )
        self._ends_in_zero = data.endswith(b"\0")
        return data

    def _next_block(self) -> bytes:
        if self.position < self._data_end:
            for _ in self.chunks():
                pass
        padding = self._next_header - self.position
        data = self._read(padding + BLOCK)
        self._padding, block = data[:padding], data[padding:]
        if len(block) < BLOCK:
            raise TarDamage(
                f"it is cut short at byte {self.position:,}, where a header or the end of the "
                "archive should follow"
                if self.position
                else "it is empty"
            )
        self._next_header = self.position
        return block

    def _expect_data(self, name: str, size: int) -> None:
        self._latest, self._data_end = name, self.position + size
        self._next_header = self._data_end + -size % BLOCK
        self._ends_in_zero = False

    def _read_member(self, block: bytes) -> Member | None:
        """Parse a member's headers. None for a folder or anything else that holds no file."""
        extended = dict(self._global)
        while True:
            start = self.position - BLOCK
            size = _number(block[124:136])
            if not is_header(block) or size is None:
                if start == 0:
                    raise _BadHeader("it is not a tar, or its first header is damaged")
                raise _BadHeader(f"the header at byte {start:,} is damaged")
            kind = block[156:157]
            if kind not in b"xXgLK":
                break
            self._read_extended(kind, size, extended)
            block = self._next_block()

        raw_name = _text(block[:100])
        if block[345] and block[257:263] == b"ustar\0":
            raw_name = _text(block[345:500]) + b"/" + raw_name
        if extended:
            raw_name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or raw_name
            size = int(extended.get(b"size") or size)
        name = decode_name(raw_name)

        if kind in b"12":
            target = decode_name(extended.get(b"linkpath") or _text(block[157:257]))
            if kind == b"1":
                return Member(Kind.HARD_LINK, name, detail=target)
            cause = f"is a symbolic link to {target[:200]!r} (make the tar with --dereference)"
            return Member(Kind.UNUSABLE, name, detail=cause)
        if kind in b"3456":
            return None
        has_more_holes = kind == b"S" and block[482]
        while has_more_holes:
            has_more_holes = self._next_block()[504]
        self._expect_data(name, size)
        if kind == b"S" or _SPARSE in extended:
            cause = "is a sparse file (make the tar without --sparse)"
            return Member(Kind.UNUSABLE, name, detail=cause)
        if kind == b"M":
            cause = "continues a file from another volume (make the tar in one volume)"
            return Member(Kind.UNUSABLE, name, detail=cause)
        return Member(Kind.FILE, name, self.position, size) if kind in b"07\0" else None

    def _read_extended(self, kind: bytes, size: int, extended: dict[bytes, bytes]) -> None:
        start = self.position - BLOCK
        if size > MAX_EXTENDED_HEADER_BYTES:
            raise _BadHeader(
                f"the extended header at byte {start:,} claims {size:,} bytes, over the limit of "
                f"{MAX_EXTENDED_HEADER_BYTES >> 20} MiB"
            )
        self._expect_data("an extended header", size)
        data = self._read_data(size + -size % BLOCK)[:size]
        if kind in b"LK":
            extended[b"path" if kind == b"L" else b"linkpath"] = _text(data)
            return
        records = _pax_records(data)
        if records is None:
            raise _BadHeader(f"the PAX header at byte {start:,} is damaged")
        extended.update(records)
        if kind == b"g":
            self._global.update(records)

    def _pass_end(self) -> tuple[bytes, Member | None]:
        """Read past zero blocks. Returns the next other block, if any, and what the zeros were."""
        start = self.position - BLOCK
        while (block := self._read(BLOCK)) == _ZERO_BLOCK:
            pass
        zeros = self.position - len(block) - start
        self._next_header = self.position
        if not block.strip(b"\0"):
            block = b""
            if zeros < 2 * BLOCK:
                log.warning("%s is cut short inside its end marker. No file is lost.", self._name)
        is_padding = self._is_padding(start, zeros, is_last=not block)
        if not is_padding or (block and not is_header(block)):
            kind = Kind.SHIFT if self._ends_in_zero and not is_padding else Kind.GAP
            cause = f"it has {zeros:,} zero bytes at byte {start:,}, where a header should be"
            if len(block) % BLOCK or (block and is_padding and (start + zeros) % _RECORD == 0):
                cause = f"what follows the end of the archive at byte {start + zeros:,} is no tar"
            elif not block:
                cause += ", as after a copy that stopped"
            return block, Member(kind, detail=cause)
        self._archive_start, self._global = start + zeros, {}
        return block, Member(Kind.JOIN) if block else None

    def _is_padding(self, start: int, zeros: int, *, is_last: bool) -> bool:
        """Whether a tar program would end an archive so: two blocks, and the rest of a record."""
        length, filling = start + zeros - self._archive_start, zeros - 2 * BLOCK
        if filling < _RECORD and (is_last or length % _RECORD == 0 or not filling):
            return is_last or filling >= 0
        # Damage can end on a long record by chance, but it seldom begins just where a file ends.
        is_doubtful = self._ends_in_zero and (not is_last or length % _RECORD == 0)
        fits = any(0 <= filling < record and length % record == 0 for record in _LONG_RECORDS)
        return fits and start > 0 and not is_doubtful

    def _resynchronise(self, block: bytes) -> bytes:
        """The next header from `block` on, or nothing at the end of the data."""
        while not (block[257:262] == b"ustar" and is_header(block)):
            if not (block := self._read(BLOCK)):
                break
        self._data_end = self._next_header = self.position
        return block


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int | None:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:])
    digits = _text(field).strip()
    return None if digits.strip(b"01234567") else int(digits or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes] | None:
    """The records that matter here, or None if any is malformed."""
    records, position = {}, 0
    while position < len(data) and data[position]:
        space = data.find(b" ", position, position + 21)
        if space < 0 or not data[position:space].isdigit():
            return None
        position += int(data[position:space])
        keyword, equals, value = data[space + 1 : position].partition(b"=")
        if position > len(data) or not equals or not value.endswith(b"\n"):
            return None
        if keyword in _PAX_KEYWORDS:
            value = value[:-1]
            if keyword == b"size" and value:
                digits = _PAX_SIZE.fullmatch(value)
                if not digits or len(value := digits[1].lstrip(b"0") or b"0") >= 20:
                    return None
            if b"\0" in value:
                return None
            records[keyword] = value
        if keyword.startswith(_SPARSE):
            records[_SPARSE] = b""
    return records
