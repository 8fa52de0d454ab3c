"""Re-encode a video as H.264 in an MP4 from which clips are quick to decode.

A clip starts at a key frame and skips the frames that nothing refers to. So key frames come
often, and seven frames in eight are B-frames that no other frame needs.
"""

import io
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.pack.recode.packets import create_media, picture_stream, time_of, timed_media

_QUICK_TO_DECODE = "keyint=32:bframes=7:b-adapt=0:b-pyramid=none:ref=1:scenecut=0"
# Close to the pixels, where x264 would rather please the eye. The quality may fall from crf to
# crf-max to keep the size; past that, the file grows instead.
_QUALITY = "psy=0:aq-mode=0:chroma-qp-offset=-2:crf=19:crf-max=24:vbv-init=0.7"
_GROWTH = 1.25
_BUFFER_SECONDS = 2
_MOST_KILOBITS = 500_000  # a second
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers
_MP4_SOUND = frozenset({"aac", "mp3", "opus", "flac", "alac", "ac3", "eac3"})


class Stretch(NamedTuple):
    """The part of a video to keep, in its own ticks, and the bytes that the source spends on it."""

    start: int
    end: int
    picture_bytes: int
    sound_bytes: int


def transcode(data: bytes, *, short_side: int | None = None) -> bytes:
    """The same frames at the same times, with the sound. The error gives the cause alone."""
    file = io.BytesIO(data)
    with timed_media(file) as source:
        stretch = _whole(source)
    with timed_media(file) as source:
        packets = source.demux(picture_stream(source), *source.streams.audio)
        return encode(source, (each for each in packets if each.size), stretch, short_side)[0]


def is_larger(source: Any, short_side: int | None) -> bool:
    stream = picture_stream(source)
    return short_side is not None and min(_shown_size(stream, stream)) > short_side


def encode(
    source: Any,
    packets: Iterable[Any],
    stretch: Stretch,
    short_side: int | None,
    *,
    is_whole: bool = True,
) -> tuple[bytes, int]:
    """An MP4 of the packets and its count of frames. Unless `is_whole`, only the stretch's."""
    file, picture = io.BytesIO(), picture_stream(source)
    zero = stretch.start * picture.time_base
    with create_media(file, "mp4") as out:
        video = _VideoTrack(out, picture, stretch, short_side, is_whole)
        tracks: dict[int, _VideoTrack | _SoundTrack] = {picture.index: video}
        tracks |= {each.index: _SoundTrack(out, each, zero) for each in source.streams.audio}
        waiting = []
        for packet in packets:
            waiting += tracks[packet.stream.index].take(packet)
            if video.count:  # the header needs the first frame
                out.mux(waiting)
                waiting = []
        out.mux(waiting + [last for track in tracks.values() for last in track.take(None)])
    return file.getvalue(), video.count


def _whole(source: Any) -> Stretch:
    picture, times, sizes = picture_stream(source), [], [0, 0]
    for packet in source.demux(picture, *source.streams.audio):
        is_sound = packet.stream.index != picture.index
        sizes[is_sound] += packet.size
        if packet.size and not (is_sound or packet.is_discard):
            times += [time_of(packet), time_of(packet) + (packet.duration or 1)]
    if not times:
        raise DataError("the video has no frames")
    return Stretch(min(times), max(times), *sizes)


def _shown_size(stream: Any, frame: Any) -> tuple[float, float]:
    return frame.width * float(stream.sample_aspect_ratio or 1), frame.height


class _VideoTrack:
    def __init__(
        self, out: Any, source: Any, stretch: Stretch, short_side: int | None, is_whole: bool
    ) -> None:
        self._source, self._stretch, self._short_side = source, stretch, short_side
        self._end = math.inf if is_whole else stretch.end
        self._start = -math.inf if is_whole else stretch.start
        rate = source.guessed_rate or Fraction(25)
        self._step = max(1, round(1 / (rate * source.time_base)))
        # An AVI has no times but the packets' order, which these codecs' frames do not follow.
        self._has_times = source.container.format.name != "avi" or source.name not in (
            "h264",
            "hevc",
        )
        self._first: int | None = None
        self._last: int | None = None
        self._durations: dict[int, int] = {}
        self._scaler = import_av().video.reformatter.VideoReformatter()
        self._stream = out.add_stream("libx264", rate, time_base=source.time_base)
        self._stream.thread_count = 1  # the bytes would depend on the number
        self.count = 0

    def take(self, packet: Any) -> list[Any]:
        """What is ready after this packet. None ends the track."""
        made = []
        if self._first is None:
            self._first = time_of(packet)
        for frame in self._source.codec_context.decode(packet):
            if frame.is_corrupt:
                raise DataError("a frame is damaged")
            if self._start <= (time := self._time_of(frame)) < self._end:
                if not self.count:
                    self._describe(frame)
                self.count += 1
                made += self._stream.encode(self._prepared(frame, time - self._stretch.start))
        if packet is None:
            if not self.count:
                raise DataError("the video has no frames")
            made += self._stream.encode(None)
        for each in made:
            each.duration = self._durations.pop(each.pts)
        return made

    def _time_of(self, frame: Any) -> int:
        time = frame.pts if self._has_times else None
        if self._last is None:
            time = self._first if time is None else time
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
        rate = self._kilobits()
        limit = f"vbv-maxrate={rate}:vbv-bufsize={_BUFFER_SECONDS * rate}"
        parameters = f"{_QUICK_TO_DECODE}:{_QUALITY}:{limit}:cpu-independent=1"
        context.options = {"preset": "medium", "tune": "fastdecode", "x264-params": parameters}

    def _kilobits(self) -> int:
        start, end, picture, sound = self._stretch
        seconds = max(end - start, 1) * self._source.time_base
        rate = (_GROWTH * (picture + sound) - sound) * 8 / 1000 / seconds
        return min(max(round(rate), 1), _MOST_KILOBITS)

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
        if source.codec_context is None:
            raise DataError("PyAV has no decoder for its sound")
        self._source, self._zero, self._last = source, round(zero / source.time_base), -math.inf
        self._next: int | None = None
        self._is_copied = source.codec.canonical_name in _MP4_SOUND
        if self._is_copied:
            self._stream = out.add_stream_from_template(source)
        else:
            kind = "s16" if source.format.bits <= 16 else "s32"
            self._stream = out.add_stream("flac", source.rate, layout=source.layout, format=kind)

    def take(self, packet: Any) -> Iterator[Any]:
        if not self._is_copied:
            yield from self._encoded(packet)
        elif packet is not None:
            self._last = packet.pts = packet.dts = max(time_of(packet) - self._zero, self._last + 1)
            packet.stream = self._stream
            yield packet

    def _encoded(self, packet: Any) -> Iterator[Any]:
        source = self._source
        for frame in source.codec_context.decode(packet):
            if self._next is None:
                self._next = round(((frame.pts or 0) - self._zero) * source.time_base * source.rate)
            frame.pts, frame.time_base = self._next, Fraction(1, source.rate)
            self._next += frame.samples
            yield from self._stream.encode(frame)
        if packet is None:
            yield from self._stream.encode(None)
