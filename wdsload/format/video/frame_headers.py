"""What the first bits of a frame tell, without decoding it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

MPEG4_B_FRAME = 2
_MPEG4_FRAME = re.compile(b"\0\0\1\xb6")
_MOST_PLACEHOLDER_BYTES = 19  # as FFmpeg has it
_IDR_UNITS = {"h264": (4, 0, 31, (5,)), "hevc": (21, 1, 63, (19, 20))}
_AV1_SEQUENCE, _AV1_FRAME = 1, 6
_AV1_SHOWN_INTER_FRAME = 0b0011
_AV1_FRAME_TELLS = 2


def vp8_is_shown(packet: Any) -> bool:
    return bool(memoryview(packet)[0] & 0x10)


def mpeg4_frames(packet: Any) -> list[int | None]:
    """The type of each frame. DivX and Xvid may put two in a packet, and later a placeholder.

    A frame that is short enough to be one has None.
    """
    data = memoryview(packet)
    return [
        data[found.end()] >> 6 if len(data) - found.start() > _MOST_PLACEHOLDER_BYTES else None
        for found in _MPEG4_FRAME.finditer(data)
    ]


def is_idr(packet: Any, codec: str, record: bytes) -> bool:
    """Whether H.264 or HEVC starts afresh here. False too unless it is stored as in an MP4."""
    width_at, shift, mask, kinds = _IDR_UNITS[codec]
    if len(record) <= width_at or record[0] != 1:
        return False
    data, width = memoryview(packet), (record[width_at] & 3) + 1
    while len(data) > width and data[width] >> shift & mask not in kinds:
        data = data[width + int.from_bytes(data[:width]) :]
    return len(data) > width


def hevc_has_one_layer(record: bytes) -> bool:
    """HEVC marks a frame as unneeded even if a higher temporal layer refers to it."""
    return len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1


class Av1Sequence(NamedTuple):
    """The settings on which the start of a frame's header depends."""

    screen_tools: int
    whole_motion: int
    order_bits: int

    @classmethod
    def of(cls, key_packet: Any) -> "Av1Sequence | None":
        """None if it has timing, layers or frame ids, as few have."""
        bits = next(
            (bits for _, kind, bits in _av1_units(key_packet) if kind == _AV1_SEQUENCE), None
        )
        if bits is None or bits.take(3) > 2 or bits.take(3):
            return None
        may_delay = bits.take(1)
        if bits.take(5 + 12):
            return None
        bits.take(bits.take(5) > 7)  # the tier of a high level
        bits.take(4 * bits.take(may_delay))
        bits.take(bits.take(4) + bits.take(4) + 2)  # the largest frame
        if bits.take(1):
            return None
        bits.take(7)
        has_order = bits.take(1)
        bits.take(2 * has_order)
        screen_tools = _AV1_FRAME_TELLS if bits.take(1) else bits.take(1)
        whole_motion = _AV1_FRAME_TELLS if not screen_tools or bits.take(1) else bits.take(1)
        return cls(screen_tools, whole_motion, bits.take(3) + 1 if has_order else 0)

    def needed_bytes(self, packet: Any) -> int:
        """How much of a packet later frames need. Its shown frame, which they may not, is last."""
        *_, (start, kind, bits) = _av1_units(packet)
        return start if kind == _AV1_FRAME and self._is_disposable(bits) else packet.size

    def _is_disposable(self, bits: "_Bits") -> bool:
        if bits.take(4) != _AV1_SHOWN_INTER_FRAME:
            return False
        is_resilient = bits.take(2) >> 1
        if bits.take(1) if self.screen_tools == _AV1_FRAME_TELLS else self.screen_tools:
            bits.take(self.whole_motion == _AV1_FRAME_TELLS)
        bits.take(1 + self.order_bits + (0 if is_resilient else 3))
        return bits.take(8) == 0  # the slots that it goes into


class _Bits:
    _BYTES = 24

    def __init__(self, data: memoryview) -> None:
        self._value = int.from_bytes(bytes(data[: self._BYTES]).ljust(self._BYTES, b"\xff"))
        self._left = 8 * self._BYTES

    def take(self, count: int) -> int:
        self._left -= count
        return self._value >> self._left & (1 << count) - 1


def _av1_units(packet: Any) -> Iterator[tuple[int, int, _Bits]]:
    """Where each begins, its kind, and its first bits."""
    data = memoryview(packet)
    while data:
        start, size = 1 + (data[0] >> 2 & 1), len(data)
        if data[0] & 2:
            size = 0
            for place, byte in enumerate(data[start : start + 8]):
                start, size = start + 1, size | (byte & 127) << 7 * place
                if byte < 128:
                    break
        yield packet.size - len(data), data[0] >> 3 & 15, _Bits(data[start : start + size])
        data = data[start + size :]
