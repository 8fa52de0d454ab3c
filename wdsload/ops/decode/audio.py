"""Decode audio clips with PyAV. A clip is given whole or not at all."""

import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wdsload.common.arguments import whole
from wdsload.errors import DataError, UsageError
from wdsload.format.containers import declared_size, import_av, open_media

if TYPE_CHECKING:
    import torch
    from av import AudioStream

MAX_VALUES = 2**28  # of a decoded clip: 1 GiB
_MAX_RATE = 768_000
_SIZE_SLACK = 16  # bytes by which some programs overstate a WAV file
_OPEN_ENDED = 0x7F000000  # what those that write to a pipe put for its size
_FRAME_SLACK = 2 * 1152  # samples of an MP3 that are the encoder's own


def audio(rate: int | None = None, mono: bool = True) -> Callable[[bytes], "torch.Tensor"]:
    """A decoder that gives a float32 tensor [channels, time], at `rate` or else as stored.

    With `mono`, the channels are averaged.
    """
    if isinstance(rate, bytes):
        raise UsageError('Call decoders.audio, as in ("flac", decoders.audio(rate=16000)).')
    import_av()
    return AudioDecoder(None if rate is None else whole("rate", rate, 1, _MAX_RATE), bool(mono))


@dataclass(frozen=True)
class AudioDecoder:
    rate: int | None
    mono: bool

    def __call__(self, data: bytes) -> "torch.Tensor":
        import torch

        parts, values = [], 0
        for part in _decoded(data, self.rate):
            parts.append(part.mean(1, keepdims=True) if self.mono and part.shape[1] > 1 else part)
            if (values := values + parts[-1].size) > MAX_VALUES:
                raise DataError(f"the clip has more than {MAX_VALUES:,} values; store it in parts")
        return torch.from_numpy(np.ascontiguousarray(np.concatenate(parts).T))


def check_audio(data: bytes) -> None:
    check_sound(data, decode=True)


def check_sound(data: bytes, *, decode: bool) -> None:
    """Raise DataError for a bad file: judged by its start and size, or with `decode` by all."""
    for _ in itertools.islice(_decoded(data, None), None if decode else 1):
        pass


def _decoded(data: bytes, rate: int | None) -> Iterator[np.ndarray]:
    """The clip as float32 [time, channels], in parts. DataError may come after the last."""
    av = import_av()
    _check_size(data)
    try:
        with open_media(io.BytesIO(data)) as container:
            stream = next(iter(container.streams.audio), None)
            if stream is None or stream.codec_context is None:
                raise DataError("the file has no audio that PyAV can decode")
            stream.codec_context.thread_count = 1  # the loader already has a thread for each core
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            resampler, samples, given = av.AudioResampler("flt", None, rate), 0, 0
            for frame in itertools.chain(container.decode(stream), [None]):
                if frame is not None:
                    samples, frame.pts = samples + frame.samples, None
                    if rate and frame.samples * rate > MAX_VALUES * frame.sample_rate:
                        raise DataError(
                            f"its rate of {frame.sample_rate} Hz is too low to resample"
                        )
                for converted in resampler.resample(frame):
                    given += converted.samples
                    yield converted.to_ndarray().reshape(converted.samples, -1)
            stated = _stated_samples(data, container.format.name, stream)
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"it is not audio of a known format, or is damaged: {cause}") from error
    if not given:
        raise DataError("the clip has no sound")
    if samples < stated:
        raise DataError(
            f"the clip was cut short or damaged: it has {samples:,} of {stated:,} samples"
        )


def _check_size(data: bytes) -> None:
    """FFmpeg ends a cut file quietly."""
    if not data:
        raise DataError("the file is empty")
    declared = declared_size(data)
    if data.startswith(b"RIFF"):
        declared = 0 if declared >= _OPEN_ENDED else declared - _SIZE_SLACK
    elif data.startswith(b"OggS"):
        while declared < len(data) and data.startswith(b"OggS"[: len(data) - declared], declared):
            segments = sum(data[declared + 26 : declared + 27])
            declared += 27 + segments + sum(data[declared + 27 : declared + 27 + segments])
    if declared > len(data):
        raise DataError(
            f"the clip was cut short: it has {len(data):,} of {declared:,} bytes or more"
        )


def _stated_samples(data: bytes, container: str, stream: "AudioStream") -> int:
    """The fewest that the header allows, where it is more than FFmpeg's guess."""
    if stream.duration is None or stream.time_base is None:
        return 0
    samples = int(stream.duration * stream.time_base * stream.rate)
    if container == "mp3":
        start = data.find(b"\xff", _tag_size(data))
        is_stated = any(mark in data[start : start + 48] for mark in (b"Xing", b"Info", b"VBRI"))
        return samples - _FRAME_SLACK if is_stated else 0
    return samples if container in ("flac", "aiff") else 0


def _tag_size(data: bytes) -> int:
    """Of the ID3 tag before an MP3, whose size has seven bits to a byte."""
    if not data.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10]))
