"""Re-encode a video as H.264 in an MP4 from which clips are quick to decode.

A clip starts at a key frame and skips the frames that nothing refers to. So key frames come
often, and seven frames in eight are B-frames that no other frame needs.
"""

import contextlib
import functools
import io
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.pack.recode.packets import (
    create_media,
    first_tick,
    holds_two_frames,
    picture_stream,
    time_of,
    timed_media,
)

_QUICK_TO_DECODE = "keyint=32:bframes=7:b-adapt=0:b-pyramid=none:ref=1:scenecut=0"
# Close to the pixels, where x264 would rather please the eye; and the same on any processor.
_FAITHFUL = "psy=0:aq-mode=0:chroma-qp-offset=-5:cpu-independent=1"
_FIRST_CRF, _FINEST_CRF = 22, 18
_MOST_GROWTH, _LEAST_DECIBELS = 1.3, 38
_WANTED_GROWTH, _WANTED_DECIBELS = 1.25, 38.4
_SHRINKING_PER_CRF, _DECIBELS_PER_CRF = 0.115, 0.6  # the first is of the size's logarithm
_RGB_ERROR = np.array([1.36, 4 * 1.41, 4 * 1.07])  # that a squared error in Y, U or V makes
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers
_MP4_SOUND = frozenset({"aac", "mp3", "opus", "flac", "alac", "ac3", "eac3", "mp2", "vorbis"})


class Excerpt(NamedTuple):
    """The part of a video to keep, in its own ticks, and the bytes that the source spends on it."""

    zero: int  # the time that becomes 0
    start: float
    end: float
    size: int


class Encoded(NamedTuple):
    data: bytes
    frames: int
    picture_bytes: int
    decibels: float
    is_shrunk: bool


Packets = AbstractContextManager[tuple[Any, Iterable[Any]]]  # with their container


def transcode(data: bytes, *, short_side: int | None = None) -> bytes:
    """The same frames at the same times, with the sound. The error gives the cause alone."""
    with timed_media(io.BytesIO(data)) as source:
        excerpt = Excerpt(
            first_tick(source, picture_stream(source)), -math.inf, math.inf, len(data)
        )
    return encode(functools.partial(_all_packets, data), excerpt, short_side).data


def is_larger(source: Any, short_side: int | None) -> bool:
    stream = picture_stream(source)
    return short_side is not None and min(_shown_size(stream, stream.codec_context)) > short_side


def encode(packets: Callable[[], Packets], excerpt: Excerpt, short_side: int | None) -> Encoded:
    """Encode once more if the result misses one of size and quality, and has the other to spare.

    A limit on the bit rate would need one pass, but ruins a video that was tightly coded.
    """
    first = _encoded(packets(), excerpt, short_side, _FIRST_CRF)
    if first.is_shrunk:  # the source's size is no measure for it
        return first
    room = max(_WANTED_GROWTH * excerpt.size - len(first.data) + first.picture_bytes, 1)
    to_fit = math.log(first.picture_bytes / room) / _SHRINKING_PER_CRF
    to_spare = (first.decibels - _WANTED_DECIBELS) / _DECIBELS_PER_CRF
    if len(first.data) > _MOST_GROWTH * excerpt.size and to_spare > 0:
        change = min(to_fit, to_spare)
    elif first.decibels < _LEAST_DECIBELS and to_fit < 0:
        change = max(to_fit, to_spare, _FINEST_CRF - _FIRST_CRF)
    else:
        return first
    crf = _FIRST_CRF + round(change)  # x264 makes little of fractions
    return first if crf == _FIRST_CRF else _encoded(packets(), excerpt, short_side, crf)


def _encoded(opening: Packets, excerpt: Excerpt, short_side: int | None, crf: int) -> Encoded:
    file = io.BytesIO()
    with opening as (source, packets), create_media(file, "mp4") as out:
        picture = picture_stream(source)
        zero = excerpt.zero * picture.time_base
        video = _VideoTrack(out, picture, excerpt, short_side, crf)
        tracks: dict[int, _VideoTrack | _SoundTrack] = {picture.index: video}
        tracks |= {each.index: _SoundTrack(out, each, zero) for each in source.streams.audio}
        waiting: list[Any] = []
        for packet in packets:
            waiting += tracks[packet.stream.index].take(packet)
            if video.count:  # the header needs the first frame
                out.mux(waiting)
                waiting = []
        out.mux(waiting + [last for track in tracks.values() for last in track.take(None)])
    decibels = 10 * math.log10(255**2 * video.count / max(video.error, 1e-9))
    return Encoded(file.getvalue(), video.count, video.size, decibels, video.is_shrunk)


@contextlib.contextmanager
def _all_packets(data: bytes) -> Iterator[tuple[Any, Iterable[Any]]]:
    with timed_media(io.BytesIO(data)) as source:
        packets = source.demux(picture_stream(source), *source.streams.audio)
        yield source, (packet for packet in packets if packet.size)


def _shown_size(stream: Any, frame: Any) -> tuple[float, float]:
    return frame.width * float(stream.sample_aspect_ratio or 1), frame.height


class _VideoTrack:
    def __init__(
        self, out: Any, source: Any, excerpt: Excerpt, short_side: int | None, crf: int
    ) -> None:
        self._source, self._excerpt, self._short_side = source, excerpt, short_side
        rate = source.guessed_rate or Fraction(25)
        self._step = max(1, round(1 / (rate * source.time_base)))
        # An AVI has no times but the packets' order, which these codecs' frames do not follow.
        is_avi = source.container.format.name == "avi"
        self._has_times = not (is_avi and source.name in ("h264", "hevc"))
        self._first: int | None = None
        self._last: int | None = None
        self._durations: dict[int, int] = {}
        self._scaler = import_av().video.reformatter.VideoReformatter()
        options = {"preset": "medium", "tune": "fastdecode", "crf": str(crf), "flags": "+psnr"}
        options["x264-params"] = f"{_QUICK_TO_DECODE}:{_FAITHFUL}"
        self._stream = out.add_stream("libx264", rate, options, time_base=source.time_base)
        self._stream.codec_context.thread_count = 1  # the bytes would depend on the number
        self.count = self.size = 0
        self.is_shrunk = False
        self.error = 0.0  # the sum of each frame's mean squared error

    def take(self, packet: Any) -> list[Any]:
        """What is ready after this packet. None ends the track."""
        made = []
        if self._first is None and packet is not None:
            self._first = time_of(packet)
        if packet is not None and holds_two_frames(packet):
            self._has_times = False
        for frame in self._source.codec_context.decode(packet):
            if frame.is_corrupt:
                raise DataError("a frame is damaged")
            time = self._time_of(frame)
            stated = frame.pts if self._has_times and frame.pts is not None else time
            if self._excerpt.start <= stated < self._excerpt.end:
                if not self.count:
                    self._describe(frame)
                self.count += 1
                made += self._stream.encode(self._prepared(frame, time - self._excerpt.zero))
        if packet is None:
            if not self.count:
                raise DataError("the video has no frames")
            made += self._stream.encode(None)
        context = self._stream.codec_context
        for each in made:
            each.duration = self._durations.pop(each.pts)
            errors = struct.unpack_from("<3Q", each.get_sidedata("quality_stats"), 8)
            self.size += each.size
            self.error += float(_RGB_ERROR @ errors) / (context.width * context.height)
        return made

    def _time_of(self, frame: Any) -> int:
        """Later than the frame before, whatever the file says."""
        time = frame.pts if self._has_times else None
        if self._last is None:
            time = (self._first or 0) if time is None else time
        elif time is None or time <= self._last:
            time = self._last + self._step
        self._last = time
        return int(time)

    def _describe(self, frame: Any) -> None:
        context, shown = self._stream.codec_context, _shown_size(self._source, frame)
        size, aspect = (frame.width, frame.height), self._source.sample_aspect_ratio
        if (short := self._short_side) and min(shown) > short:
            longer = max(short, 2 * round(max(shown) * short / min(shown) / 2))
            size, aspect = (short, longer) if shown[0] < shown[1] else (longer, short), Fraction(1)
            self.is_shrunk = True
        context.width, context.height = size
        context.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        if aspect:
            context.sample_aspect_ratio = aspect
        self._is_rgb = frame.format.is_rgb or frame.format.has_palette
        context.colorspace = _BT601 if self._is_rgb else frame.colorspace
        context.color_range = _LIMITED_RANGE if self._is_rgb else frame.color_range
        if frame.format.name.startswith("gray"):
            context.color_range = _LIMITED_RANGE
        context.color_primaries, context.color_trc = frame.color_primaries, frame.color_trc
        side_data = import_av().sidedata.sidedata.SideDataContainer(frame)
        if (matrix := side_data.get("DISPLAYMATRIX")) is not None:
            self._stream.set_display_matrix(np.frombuffer(bytes(matrix), np.int32))

    def _prepared(self, frame: Any, time: int) -> Any:
        context = self._stream.codec_context
        self._durations[time] = frame.duration or self._step
        frame = self._scaler.reformat(
            frame,
            context.width,
            context.height,
            context.pix_fmt,
            dst_colorspace="itu601" if self._is_rgb else None,
            dst_color_range=context.color_range,
            interpolation="BICUBIC",
            threads=1,
        )
        frame.pts, frame.time_base = time, context.time_base
        frame.pict_type = 0  # or the encoder would copy the source's choice
        return frame


class _SoundTrack:
    """Copies the packets or, where an MP4 cannot hold them, stores the samples as FLAC."""

    def __init__(self, out: Any, source: Any, zero: Fraction) -> None:
        if (sound := source.codec_context) is None:
            raise DataError("PyAV has no decoder for its sound")
        self._source, self._zero, self._last = source, round(zero / source.time_base), -math.inf
        self._next: int | None = None
        self._tick, self._samples_a_tick = Fraction(1, sound.rate), source.time_base * sound.rate
        self._is_copied = sound.codec.canonical_name in _MP4_SOUND
        if self._is_copied:
            self._stream = out.add_stream_from_template(source)
        else:
            kind = "s16" if sound.format.bits <= 16 else "s32"
            self._stream = out.add_stream("flac", sound.rate, layout=sound.layout, format=kind)
            self._stream.codec_context.thread_count = 1  # its resampler's threads would hang a fork

    def take(self, packet: Any) -> Iterator[Any]:
        if not self._is_copied:
            yield from self._encoded(packet)
        elif packet is not None:
            yield self._copied(packet)

    def _copied(self, packet: Any) -> Any:
        """Timed in samples: Matroska's milliseconds would trim the encoder's delay wrongly."""
        scale = self._samples_a_tick
        time = round((time_of(packet) - self._zero) * scale)
        if self._last == -math.inf and packet.has_sidedata("skip_samples"):
            (delay,) = struct.unpack_from("<I", packet.get_sidedata("skip_samples"))
            time = -delay if abs(time + delay) <= scale else time
        self._last = packet.pts = packet.dts = max(time, self._last + 1)
        packet.duration = round((packet.duration or 0) * scale)
        packet.stream, packet.time_base = self._stream, self._tick
        return packet

    def _encoded(self, packet: Any) -> Iterator[Any]:
        for frame in self._source.codec_context.decode(packet):
            if self._next is None:
                self._next = round(((frame.pts or 0) - self._zero) * self._samples_a_tick)
            frame.pts, frame.time_base = self._next, self._tick
            self._next += frame.samples
            yield from self._stream.encode(frame)
        if packet is None:
            yield from self._stream.encode(None)
