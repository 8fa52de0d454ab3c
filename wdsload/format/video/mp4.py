"""Read where an MP4's frames lie from its header, which spares FFmpeg a pass over all of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_NESTED = frozenset({b"edts", b"mdia", b"minf", b"stbl"})
_WAIT = 0xFFFFFFFF  # an edit's start, where it shows nothing
_USUAL_SPEED = 0x10000
_NOT_REFERRED_TO = 2


class SampleTable(NamedTuple):
    """A cell for each packet, in stored order."""

    offsets: np.ndarray
    sizes: np.ndarray
    stamps: np.ndarray
    durations: np.ndarray
    is_key: np.ndarray
    is_disposable: np.ndarray


def sample_table(data: bytes, track: int) -> SampleTable | None:
    """None unless the header lists all packets of this track in the usual way, and shows all."""
    try:
        movie = next(body for kind, body in _boxes(memoryview(data)) if kind == b"moov")
        common = dict(_boxes(movie))
        tracks = (dict(_boxes(body)) for kind, body in _boxes(movie) if kind == b"trak")
        boxes = common | next(each for each in tracks if _after_dates(each[b"tkhd"]) == track)
        return None if b"mvex" in boxes else _table(boxes, len(data))
    except (StopIteration, LookupError, ValueError, ZeroDivisionError):
        return None  # FFmpeg will mend it, or say what is wrong


def _table(boxes: dict[bytes, memoryview], file_size: int) -> SampleTable | None:
    (sizes,) = _columns(boxes[b"stsz"][4:], 1)
    count = len(sizes)
    durations = _expanded(boxes[b"stts"], count)
    delays = _expanded(boxes[b"ctts"], count) if b"ctts" in boxes else 0 * sizes
    stamps = durations.cumsum() - durations + delays

    is_wide = b"co64" in boxes
    (chunks,) = _columns(boxes[b"co64" if is_wide else b"stco"], 1, ">i8" if is_wide else ">u4")
    firsts, lengths, _ = _columns(boxes[b"stsc"], 3)
    lengths = _repeated(np.append(firsts[1:], len(chunks) + 1) - firsts, lengths, len(chunks))
    before = sizes.cumsum() - sizes
    offsets = before + _repeated(lengths, chunks - before[lengths.cumsum() - lengths], count)

    is_key, is_disposable = np.zeros((2, count), bool)
    is_key[_columns(boxes[b"stss"], 1)[0] - 1] = True
    if b"sdtp" in boxes:
        is_disposable[:] = np.frombuffer(boxes[b"sdtp"][4:], np.uint8) >> 2 & 3 == _NOT_REFERRED_TO
    is_usual = (
        not any(boxes[b"stsz"][4:8])  # a size for all packets
        and int.from_bytes(boxes[b"stsd"][4:8]) == 1  # how many settings the decoder needs
        and (durations | delays).max() < 2**31
        and (sizes * durations).min() > 0
        and offsets.min() >= 0
        and (file_size - sizes - offsets).min() >= 0
        and _shows_all(boxes, stamps)
    )
    return (
        SampleTable(offsets, sizes, stamps, durations, is_key, is_disposable) if is_usual else None
    )


def _shows_all(boxes: dict[bytes, memoryview], stamps: np.ndarray) -> bool:
    if b"elst" not in boxes:
        return True
    *waits, (length, start, speed) = _columns(boxes[b"elst"], 3).T.tolist()
    length = length * _after_dates(boxes[b"mdhd"]) // _after_dates(boxes[b"mvhd"])
    is_plain = boxes[b"elst"][0] == 0 and all(wait[1] == _WAIT for wait in waits)
    is_inside = start <= stamps.min() and stamps.max() < start + length
    return bool(is_plain and speed == _USUAL_SPEED and is_inside)


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The kind and body of each box, and of those in a track's nested ones."""
    while len(data) >= 8:
        size, kind, head = int.from_bytes(data[:4]), bytes(data[4:8]), 8
        if size == 1:
            size, head = int.from_bytes(data[8:16]), 16
        if size < head:
            return
        if kind in _NESTED:
            size = head  # its children follow
        yield kind, data[head:size]
        data = data[size:]


def _after_dates(header: memoryview) -> int:
    """A track's number, or the ticks in a second."""
    return int.from_bytes(header[20 if header[0] else 12 :][:4])


def _columns(box: memoryview, count: int, cell: str = ">u4") -> np.ndarray:
    cells = np.frombuffer(box, cell, count * int.from_bytes(box[4:8]), 8)
    return cells.astype(np.int64).reshape(-1, count).T


def _expanded(box: memoryview, total: int) -> np.ndarray:
    runs, values = _columns(box, 2)
    return _repeated(runs, values, total)


def _repeated(runs: np.ndarray, values: np.ndarray, total: int) -> np.ndarray:
    if runs.sum() != total:
        raise ValueError("the tables disagree")
    return values.repeat(runs)
