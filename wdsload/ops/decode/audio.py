"""Decode a sound, or a piece of it, at any rate. It is given whole or not at all."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from wdsload.common.arguments import whole
from wdsload.errors import DataError, UsageError
from wdsload.format.containers import check_sound_size
from wdsload.ops.decode.sound_readers import OddSound, Sound, ffmpeg_blocks, quick_sound
from wdsload.ops.decode.starts import Start, check_start, is_time, refuse_late_start

if TYPE_CHECKING:
    import torch

Memory = Callable[[tuple[int, int]], np.ndarray]  # for a sound of this shape

MAX_VALUES = 2**28  # of a decoded sound: 1 GiB
_MAX_RATE = 768_000
_MAX_RATIO = 2**16  # between two rates
_RESAMPLED_AT_ONCE = 2**18  # samples, in or out
_REACH = 256  # samples at the lower rate, beyond which the resampler's filter sees nothing


def audio(
    rate: int | None = None,
    mono: bool = True,
    *,
    seconds: float | None = None,
    start: Start = "random",
) -> "AudioDecoder":
    """A decoder that gives a float32 tensor [channels, time], at `rate` or else as stored.

    With `mono`, the channels are averaged. With `seconds`, it gives a piece of that length, padded
    with silence. That starts at `start`: "random" (from the entry's seed), "center", a number of
    seconds, or "variant" (the seconds that `expand` gave).
    """
    if isinstance(rate, bytes):
        raise UsageError('Call decoders.audio, as in ("flac", decoders.audio(rate=16000)).')
    if mono not in (True, False):
        raise UsageError(f"mono is True or False, not {mono!r}. For a piece, write seconds={mono}.")
    _import_libraries()
    rate = None if rate is None else whole("rate", rate, 1, _MAX_RATE)
    check_start(start)
    if seconds is None and start != "random":
        raise UsageError(f"start={start!r} places a piece, so give its length too: seconds=5.")
    if seconds is not None and not (is_time(seconds) and 0 < seconds * (rate or 1) <= MAX_VALUES):
        raise UsageError(
            f"seconds must be above 0 and give at most {MAX_VALUES:,} values, not {seconds!r}."
        )
    return AudioDecoder(rate, bool(mono), seconds, start)


@cache
def _import_libraries() -> None:
    for name in "av", "miniaudio", "soundfile", "soxr":
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise UsageError(f"Sound needs {name}: pip install 'wdsload[audio]'.") from error


def new_memory(shape: tuple[int, int]) -> np.ndarray:
    return np.empty(shape, np.float32)


@dataclass(frozen=True)
class AudioDecoder:
    rate: int | None
    mono: bool
    seconds: float | None = None
    start: Start = "random"

    def __call__(self, data: bytes) -> "torch.Tensor":
        """Called by your own code, it draws a random start from torch's global generator."""
        import torch

        if self.start == "variant":
            raise UsageError(
                'start="variant" works only in the first decode(). In your own code, give '
                'start=sample["__variant__"].'
            )
        is_random = self.seconds is not None and self.start == "random"
        draw = torch.rand((), dtype=torch.float64).item() if is_random else 0.0
        return torch.from_numpy(self.decoded(data, self.start, draw))

    def size_at(self, rate: int) -> int:
        """The samples of a piece."""
        return max(round((self.seconds or 0) * rate), 1)

    def decoded(
        self, data: bytes | memoryview, start: Start, draw: float, memory: Memory = new_memory
    ) -> np.ndarray:
        """`draw`, in [0, 1), places a random piece."""
        check_sound_size(data)
        try:
            return self._taken(quick_sound(data), start, draw, memory)
        except OddSound:
            sound = self._by_ffmpeg(bytes(data))
        return self._taken(sound, start, draw, memory)

    def _taken(self, sound: Sound, start: Start, draw: float, memory: Memory) -> np.ndarray:
        if not sound.length:
            raise DataError("the file has no sound")
        rate, channels = self.rate or sound.rate, 1 if self.mono else sound.channels
        first, size = 0, _resampled_length(sound.length, sound.rate, rate)
        if self.seconds is not None:
            length, size = size, self.size_at(rate)
            first = _first_sample(start, draw, max(length - size, 0), rate)
            if not isinstance(start, str):
                refuse_late_start(start, length / rate)
        if size * channels > MAX_VALUES:
            raise _too_long()
        out = memory((channels, size))
        begin, end = _source_span(first, first + size, sound.rate, rate)
        blocks = sound.blocks(begin, min(end, sound.length)) if begin < sound.length else ()
        at, scale = begin * rate // sound.rate - first, np.float32(self._scale(sound))
        for block in _resampled(map(self._summed, blocks), sound.rate, rate, channels):
            part = block[max(-at, 0) : max(size - at, 0)].T
            np.multiply(part, scale, out[:, max(at, 0) : max(at, 0) + part.shape[1]])
            at += len(block)
        if at < size:
            out[:, max(at, 0) :] = 0
        return out

    def _by_ffmpeg(self, data: bytes) -> Sound:
        """All of it, already summed and resampled: no header is trusted for its length."""
        stored = ffmpeg_blocks(data)
        if (first := next(stored, None)) is None:
            raise DataError("the file has no sound")
        rate, channels = self.rate or first[0], 1 if self.mono else first[1].shape[1]
        blocks = (self._summed(block) for _, block in itertools.chain([first], stored))
        parts, values = [], 0
        for part in _resampled(blocks, first[0], rate, channels):
            parts.append(part)
            if (values := values + part.size) > MAX_VALUES:
                raise _too_long()
        samples, summed = np.concatenate(parts), first[1].shape[1] // channels
        return Sound(rate, channels, len(samples), lambda at, stop: [samples[at:stop]], summed)

    def _scale(self, sound: Sound) -> float:
        return 1 / sound.full_scale / (sound.channels if self.mono else 1)

    def _summed(self, block: np.ndarray) -> np.ndarray:
        """numpy's own sum over so short an axis takes ten times as long."""
        if not self.mono or block.shape[1] == 1:
            return block
        block = block.astype(np.float32, copy=False)  # twice as quick as a channel at a time
        total = block[:, :1] + block[:, 1:2]
        for channel in range(2, block.shape[1]):
            total += block[:, channel : channel + 1]
        return total


def check_sound(data: bytes, *, decode: bool) -> None:
    """Raise DataError for a bad file: judged by its headers and size, or with `decode` by all."""
    _import_libraries()
    check_sound_size(data)
    try:
        sound = quick_sound(data)
        if not decode and sound.length:
            if data.startswith(b"fLaC"):  # of the others, the headers have shown that all is there
                _check_blocks(sound.blocks(sound.length - 1, sound.length))
            return None
    except OddSound:
        # These state their samples and not their size, so only decoding tells if they were cut.
        decode = decode or data.startswith((b"fLaC", b"ID3", b"\xff", b"FORM", b"NIST"))
    blocks = (block for _, block in ffmpeg_blocks(data))
    return _check_blocks(itertools.islice(blocks, None if decode else 1))


def _check_blocks(blocks: Iterable[np.ndarray]) -> None:
    if not sum(map(len, blocks)):
        raise DataError("the file has no sound")


def _too_long() -> DataError:
    return DataError(
        f"the sound has more than {MAX_VALUES:,} values, or its header says so; store it in parts, "
        "as pack --segment does"
    )


def _first_sample(start: Start, draw: float, spare: int, rate: int) -> int:
    if start == "random":
        return int(draw * (spare + 1))
    return spare // 2 if start == "center" else round(float(start) * rate)


def _resampled_length(length: int, source: int, target: int) -> int:
    return max((2 * length * target + source) // (2 * source), 1)


def _source_span(first: int, stop: int, source: int, target: int) -> tuple[int, int]:
    """The stored samples that these depend on, from a moment at which both rates have one."""
    reach = 0 if source == target else _REACH * max(source, target) // target
    period = source // math.gcd(source, target)
    begin = max(first * source // target - reach, 0) // period * period
    return begin, stop * source // target + reach


def _resampled(
    blocks: Iterable[np.ndarray], source: int, target: int, channels: int
) -> Iterator[np.ndarray]:
    if source == target:
        yield from blocks
        return
    import soxr

    if max(source, target) > _MAX_RATIO * min(source, target):
        raise DataError(f"its rate of {source:,} Hz is too far from {target:,} Hz to resample")
    stream = soxr.ResampleStream(source, target, channels, quality="HQ")
    step = max(_RESAMPLED_AT_ONCE * min(source, target) // target, 1)
    for block in blocks:
        for at in range(0, len(block), step):
            yield stream.resample_chunk(np.ascontiguousarray(block[at : at + step], np.float32))
    yield stream.resample_chunk(np.empty((0, channels), np.float32), last=True)
