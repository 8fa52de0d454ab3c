"""Find the samples of a WAV file."""

import struct
from typing import NamedTuple

from wdsload.format.containers import OPEN_ENDED, cut_short

_EXTENSIBLE = 0xFFFE
_PLAIN_GUID = bytes.fromhex("000000001000800000aa00389b71")
_WAV_TYPES = {(1, 8): "u1", (1, 16): "<i2", (1, 24): "V3", (1, 32): "<i4"}
_WAV_TYPES |= {(3, 32): "<f4", (3, 64): "<f8"}


class WavLayout(NamedTuple):
    rate: int
    channels: int
    length: int  # in samples of a channel, as every length of sound
    offset: int
    dtype: str


def plain_layout(data: bytes | memoryview) -> WavLayout | None:
    """None unless it is a WAV file of plain numbers."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    at, form = 12, b""
    while at + 8 <= len(data):
        kind, size = struct.unpack_from("<4sI", data, at)
        at += 8
        if kind == b"data":
            break
        if kind == b"fmt ":
            form = bytes(data[at : at + min(size, 40)])
        at += size + size % 2
    else:
        return None
    if len(data) < size < OPEN_ENDED:
        raise cut_short(len(data), at + size)
    if len(form) < 16:
        return None
    code, channels, rate, _, step, bits = struct.unpack_from("<HHIIHH", form)
    if code == _EXTENSIBLE and form[26:] == _PLAIN_GUID:
        code = int.from_bytes(form[24:26], "little")
    dtype = _WAV_TYPES.get((code, bits))
    if dtype is None or not (rate and size and step) or step != channels * bits // 8:
        return None
    return WavLayout(rate, channels, min(size, len(data) - at) // step, at, dtype)
