"""Find an MP3's frames. It has no container, so only they tell its length and its end."""

import functools
import itertools
import re
from typing import NamedTuple

_HEADER = re.compile(rb"\xff[\xfa\xfb\xf2\xf3\xe2\xe3][\x10-\xef]")  # of Layer III
_ZEROS = re.compile(rb"\0*")
_FRAMES_FOR_PROOF = 4  # fewer in a row may be chance, as in a cover picture
DECODER_DELAY = 529  # samples that decoders drop beside those that the header names
_MOST_BORROWED = 511  # bytes of its own that a frame may keep in the frames before it
_MOST_OVERHEAD = 36  # bytes of a frame that it cannot lend
LARGEST_FRAME = 1441


class Statement(NamedTuple):
    """What the first frame says in place of sound. 0 is unknown."""

    frames: int
    size: int
    lead: int = 0  # samples that the codec adds at the start
    trail: int = 0  # and at the end


def statement(data: bytes) -> Statement | None:
    start = data.find(b"\xff", tag_size(data))
    head = data[start : start + 200]
    if head.startswith(b"VBRI", 36):
        return Statement(int.from_bytes(head[50:54]), int.from_bytes(head[46:50]))
    if (at := max(head.find(b"Xing", 0, 48), head.find(b"Info", 0, 48))) < 0:
        return None
    flags, at, numbers = int.from_bytes(head[at + 4 : at + 8]), at + 8, []
    for bit, size in enumerate((4, 4, 100, 4)):
        numbers.append(int.from_bytes(field := head[at : at + size * (flags >> bit & 1)]))
        at += len(field)
    if not head.startswith((b"LAME", b"Lavf", b"Lavc"), at):
        return Statement(*numbers[:2])
    lead, trail = divmod(int.from_bytes(head[at + 21 : at + 24]), 4096)
    return Statement(numbers[0], numbers[1], lead + DECODER_DELAY, max(trail - DECODER_DELAY, 0))


def tag_size(data: bytes) -> int:
    """Of the ID3 tag at the start, whose size has seven bits to a byte."""
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10]))


class Frames(NamedTuple):
    """Those of a plain file: whole, alike, as many as it says, and with nothing between them."""

    data: bytes
    bounds: list[int]
    stated: Statement
    rate: int
    channels: int
    samples_each: int

    @property
    def length(self) -> int:
        return (len(self.bounds) - 1) * self.samples_each - self.stated.lead - self.stated.trail

    def excerpt(self, start: int, stop: int) -> tuple[bytearray, int, int]:
        """A stream with these samples in it, its frames, and the samples that come before them."""
        bounds, start, stop = self.bounds, start + self.stated.lead, stop + self.stated.lead
        first = needed = max(start // self.samples_each - 2, 0)  # two overlap with the wanted one
        while first and (
            bounds[needed] - bounds[first] < _MOST_BORROWED + _MOST_OVERHEAD * (needed - first)
        ):
            first -= 1
        last = min(stop // self.samples_each + 3, len(bounds) - 1)
        stream = bytearray(memoryview(self.data)[bounds[first] : bounds[last]])
        self._silence_borrowers(stream, bounds[first : last + 1])
        return stream, last - first, start - first * self.samples_each

    def _silence_borrowers(self, stream: bytearray, bounds: list[int]) -> None:
        """mpg123 prints errors for frames whose bytes lie before the stream's start."""
        width, sides = (9, (17, 32)) if self.samples_each == 1152 else (8, (9, 17))
        lent = 0
        for start, stop in itertools.pairwise(bounds):
            at = start - bounds[0] + 4
            side = sides[stream[at - 1] < 0xC0]
            if int.from_bytes(stream[at : at + 2]) >> 16 - width > lent:
                stream[at : at + side] = (lent << 16 - width).to_bytes(2).ljust(side, b"\0")
            if (lent := lent + stop - start - 4 - side) >= _MOST_BORROWED:
                break


def plain_frames(data: bytes) -> Frames | None:
    bounds = _first_run(data)
    if len(bounds) <= _FRAMES_FOR_PROOF or not _end(data, bounds[-1]) == bounds[-1] <= len(data):
        return None
    _, version, speed, mode = data[bounds[0] : bounds[0] + 4]
    if stated := statement(data):
        del bounds[0]
    has_checksums = not version & 1
    if has_checksums or (stated and stated.frames != len(bounds) - 1):
        return None
    layout = _rate(version, speed), 1 if mode >= 0xC0 else 2, 1152 if version & 8 else 576
    frames = Frames(data, bounds, stated or Statement(0, 0), *layout)
    return frames if frames.length > 0 else None


def without_padding(data: bytes) -> bytes:
    """FFmpeg takes what follows the last frame for damage. Other formats stay as they are."""
    bounds = _first_run(data)
    return data[: _end(data, bounds[-1])] if len(bounds) > 1 else data


def _first_run(data: bytes) -> list[int]:
    return _run(data, next(_ZEROS.finditer(data, tag_size(data))).end())


def _end(data: bytes, end: int) -> int:
    """Of the last frame. More may follow a gap, as when files were joined or damaged."""
    at = end
    while found := _HEADER.search(data, at):
        later = _run(data, found.start())
        if len(later) > _FRAMES_FOR_PROOF or later[-1] == len(data):
            end = later[-1]
        at = max(end, found.start() + 1)
    return end


def _run(data: bytes, at: int) -> list[int]:
    """The bounds of the frames that follow one another from here, all of one version and rate."""
    bounds = [at]
    if _HEADER.match(data, at):
        size_of = _frame_sizes(data[at + 1], data[at + 2] & 12).get
        while size := size_of(data[at : at + 3]):
            bounds.append(at := at + size)
    return bounds


@functools.cache
def _frame_sizes(version: int, rate_bits: int) -> dict[bytes, int]:
    """By a header's first three bytes."""
    if not (rate := _rate(version, rate_bits)):
        return {}
    if version & 8:
        scale, kilobits = 144_000, (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
    else:
        scale, kilobits = 72_000, (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
    return {
        bytes([0xFF, version, speed << 4 | rate_bits | flags]): scale * bits // rate + (flags >> 1)
        for speed, bits in enumerate(kilobits, 1)
        for flags in range(4)
    }


def _rate(version: int, rate_bits: int) -> int:
    return (44100, 48000, 32000, 0)[rate_bits >> 2 & 3] // {3: 1, 2: 2, 0: 4}[version >> 3 & 3]
