"""Find the frames of a FLAC file that hold some of its samples."""

import bisect
import re
import sys
from typing import NamedTuple

_INFO_END = 42  # of STREAMINFO, the first block
_FIXED_SYNC = b"\xff\xf8"  # starts a frame where all but the last are equally long


class FlacFile(NamedTuple):
    data: bytes | memoryview
    rate: int
    channels: int
    length: int
    first_frame: int  # its place

    def excerpt(self, start: int, stop: int) -> tuple[bytes, int, int]:
        """A file with these samples in it, and the samples at which it starts and stops."""
        data, each = self.data, int.from_bytes(self.data[10:12])
        begin, end, first, last = self.first_frame, len(data), 0, self.length
        if each and stop - start < self.length:
            frame = min(start // each, self.length // each - 1)  # a short last one starts otherwise
            if place := self._place_of(frame):
                begin, first = place, frame * each
            if (after := -(-stop // each)) * each < last and (place := self._place_of(after)):
                end, last = place, after * each
        parts = b"fLaC\x80", data[5:_INFO_END], memoryview(data)[begin:end]
        return b"".join(parts), first, last

    def _place_of(self, frame: int) -> int | None:
        """A frame's number is stored as UTF-8 would store it, so the bytes sort as numbers do."""
        data, sync = self.data, bytes(self.data[self.first_frame : self.first_frame + 3])
        if not sync.startswith(_FIXED_SYNC) or not 0 <= frame <= sys.maxunicode:
            return None
        search = re.compile(re.escape(sync) + b".(.{0,4})", re.DOTALL).search

        def number_after(at: int) -> bytes:
            return found[1] if (found := search(data, at)) else b"\xff"

        number = chr(frame).encode(errors="surrogatepass")
        at = bisect.bisect_left(range(len(data)), number, self.first_frame, key=number_after)
        found = search(data, at)
        return found.start() if found and found[1].startswith(number) else None


def plain_file(data: bytes | memoryview) -> FlacFile | None:
    """None unless it is a FLAC file of a stated length and at most 24 bits."""
    if data[:8] not in (b"fLaC\x00\0\0\x22", b"fLaC\x80\0\0\x22"):
        return None
    at, is_last = 4, False
    while not is_last:
        if at + 4 > len(data) or not any(data[at : at + 4]):
            return None
        at, is_last = at + 4 + int.from_bytes(data[at + 1 : at + 4]), data[at] >= 0x80
    info = int.from_bytes(data[18:26])
    rate, channels, bits, length = info >> 44, info >> 41 & 7, info >> 36 & 31, info % 2**36
    is_plain = rate and length and bits < 24 and at < len(data)
    return FlacFile(data, rate, channels + 1, length, at) if is_plain else None
