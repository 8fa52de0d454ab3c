"""Cut an MP3 at any sample, without re-encoding it.

A frame overlaps the one before, and keeps some of its bits in earlier ones: the reservoir. So a
segment starts with a silent frame that holds the reservoir, and then the frames that lead in. A
LAME header tells decoders how many samples to drop at either end.
"""

import itertools
import struct
from array import array
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.mp3 import DECODER_DELAY
from wdsload.pack.recode.packets import sample_bounds

_LEAD_IN = 1152  # samples
_RESERVOIR_BYTES = 511
_MOST_HEADER_BYTES = 38  # with the checksum and the side information


class Mp3Segment(NamedTuple):
    start: float  # seconds
    size: int
    position: int  # in the file, of the first of the frames
    frame_sizes: bytes  # as uint16
    earlier: int  # frames that are read only for the reservoir
    skipped: int  # samples of the frames after those
    samples: int
    rate: int
    is_whole: bool


def plan_mp3(source: Any, stream: Any, seconds: float) -> list[Mp3Segment]:
    rate, rows, forms, head, tail = stream.codec_context.rate, array("q"), set(), 0, 0
    for packet in source.demux(stream):
        data = bytes(packet)
        if len(data) >= 4 and data[0] == 0xFF and data[1] & 0xE6 == 0xE2:
            rows.extend((packet.pos, min(packet.size, 0xFFFF)))
            forms.add((data[1] & 0x18, data[2] & 0x0C, data[3] >> 6 == 3))
            if packet.has_sidedata("skip_samples"):
                more = struct.unpack_from("<II", packet.get_sidedata("skip_samples"))
                head, tail = head + more[0], tail + more[1]
    positions, sizes = np.frombuffer(rows, np.int64).reshape(-1, 2).T
    if len(forms) != 1 or (np.diff(positions) != sizes[:-1]).any():
        raise DataError("its frames have gaps or change their format. Convert it to FLAC first")
    length = _frame_samples(rate)
    held = np.cumsum(np.maximum(sizes - _MOST_HEADER_BYTES, 1))
    bounds = sample_bounds(len(sizes) * length - head - tail, seconds * rate)
    segments = []
    for low, high in itertools.pairwise(bounds):
        first = max((head + low) // length - _LEAD_IN // length, 0)
        begin = int(held.searchsorted(held[first - 1] - _RESERVOIR_BYTES)) if first else 0
        own = sizes[begin : -(-(head + high) // length)]
        frames = int(own.sum()), int(positions[begin]), own.astype("<u2").tobytes(), first - begin
        samples = head + low - first * length, high - low
        segments.append(Mp3Segment(low / rate, *frames, *samples, rate, len(bounds) == 2))
    return segments


def cut_mp3(file: BinaryIO, segment: Mp3Segment) -> bytes:
    if segment.is_whole:
        return file.read()
    file.seek(segment.position)
    frames = [file.read(size) for size in np.frombuffer(segment.frame_sizes, "<u2").tolist()]
    earlier, frames = frames[: segment.earlier], frames[segment.earlier :]
    length = _frame_samples(segment.rate)
    # The highest bit rate, with no checksum and no padding, and zeros, which are silence.
    header = bytes([0xFF, frames[0][1] | 1, 0xE0 | frames[0][2] & 0x0C, frames[0][3]])
    size = length // 8 * (320_000 if length == 1152 else 160_000) // segment.rate
    blank = header.ljust(_header_size(header), b"\0")
    reservoir = b"".join(frame[_header_size(frame) :] for frame in earlier)
    reservoir = reservoir[-min(_RESERVOIR_BYTES, size - len(blank)) :]
    frames.insert(0, blank + reservoir.rjust(size - len(blank), b"\0"))
    delay = length + segment.skipped - DECODER_DELAY
    padding = len(frames) * length - delay - segment.samples
    counts = struct.pack(">4sIII", b"Xing", 3, len(frames), size + sum(map(len, frames)))
    lame = b"LAME3.100".ljust(21, b"\0") + (delay << 12 | padding).to_bytes(3)
    return b"".join([(blank + counts + lame).ljust(size, b"\0"), *frames])


def _frame_samples(rate: int) -> int:
    return 1152 if rate >= 32_000 else 576


def _header_size(frame: bytes) -> int:
    """With the checksum and the side information."""
    is_mpeg1, is_mono = frame[1] & 0x18 == 0x18, frame[3] >> 6 == 3
    return (4 if frame[1] & 1 else 6) + ((17, 9), (32, 17))[is_mpeg1][is_mono]
