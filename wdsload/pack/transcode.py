"""Re-encode a video as H.264 in an MP4 from which clips are quick to decode.

A clip starts at a key frame and skips the frames that nothing refers to. So key frames come
often, and seven frames in eight are B-frames that no other frame needs.
"""

import contextlib
import io
import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from wdsload.errors import DataError
from wdsload.format.containers import import_av, open_media

_QUICK_TO_DECODE = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=32:bframes=7:b-adapt=0:b-pyramid=none:ref=1:scenecut=0",
}
_CRF = 21
_BT601, _LIMITED_RANGE, _FULL_RANGE = 6, 1, 2  # FFmpeg's numbers


def transcode(data: bytes, *, short_side: int | None = None) -> bytes:
    """The same frames at the same times, with the sound. The error gives the cause alone."""
    with media_errors():
        return _encode(data, short_side, _CRF)


@contextlib.contextmanager
def media_errors() -> Iterator[None]:
    try:
        yield
    except import_av().FFmpegError as error:
        raise DataError(f"FFmpeg cannot rewrite it: {error.strerror}") from error


def picture_stream(container: Any) -> Any:
    """The first video stream that is not a cover, or None."""
    cover = import_av().stream.Disposition.attached_pic
    return next((s for s in container.streams.video if not s.disposition & cover), None)


def create_media(file: io.BytesIO, kind: str, **options: str) -> Any:
    """A container whose bytes hold no time of day and no random id."""
    return import_av().open(file, "w", kind, container_options={"fflags": "+bitexact", **options})


def shrunk_size(width: float, height: float, short_side: int) -> tuple[int, int]:
    scale = short_side / min(width, height)
    return round(width * scale), round(height * scale)


def _encode(data: bytes, short_side: int | None, crf: float) -> bytes:
    file = io.BytesIO()
    with open_media(io.BytesIO(data)) as source, create_media(file, "mp4") as out:
        picture = picture_stream(source)
        picture.codec_context.thread_count = 1
        video = _VideoTrack(out, picture, short_side, crf)
        tracks = {s.index: out.add_stream_from_template(s) for s in source.streams.audio}
        waiting = []
        for packet in source.demux(picture, *source.streams.audio):
            if packet.stream.index == picture.index:
                waiting += video.encode(packet)
            elif packet.size:
                packet.stream = tracks[packet.stream.index]
                waiting.append(packet)
            if video.stream.codec_context.is_open:  # the header needs the first frame
                out.mux(waiting)
                waiting = []
    return file.getvalue()


class _VideoTrack:
    def __init__(self, out: Any, source: Any, short_side: int | None, crf: float) -> None:
        self._source, self._short_side = source, short_side
        rate = source.guessed_rate or Fraction(25)
        self._step = max(1, round(1 / (rate * source.time_base)))
        self._last: int | None = None
        self._durations: dict[int, int] = {}
        self._scaler = import_av().video.reformatter.VideoReformatter()
        options = {**_QUICK_TO_DECODE, "crf": str(crf)}
        self.stream = out.add_stream("libx264", rate, options, time_base=source.time_base)
        self.stream.thread_count = 1  # the bytes would depend on the number

    def encode(self, packet: Any) -> list[Any]:
        """An empty packet ends the stream."""
        packets = []
        for frame in packet.decode():
            if self._last is None:
                self._describe(frame)
            packets += self.stream.encode(self._prepared(frame))
        if not packet.size:
            packets += self.stream.encode(None)
        for made in packets:
            made.duration = self._durations.pop(made.pts)
        return packets

    def _describe(self, frame: Any) -> None:
        context = self.stream.codec_context
        context.width, context.height = frame.width, frame.height
        is_odd = context.width % 2 or context.height % 2
        context.pix_fmt = "yuv444p" if is_odd else "yuv420p"
        if aspect := self._source.sample_aspect_ratio:
            context.sample_aspect_ratio = aspect
        is_rgb = frame.format.is_rgb or frame.format.has_palette
        context.colorspace = _BT601 if is_rgb else frame.colorspace
        context.color_range = _LIMITED_RANGE if is_rgb else frame.color_range
        context.color_primaries, context.color_trc = frame.color_primaries, frame.color_trc
        side_data = import_av().sidedata.sidedata.SideDataContainer(frame)
        if (matrix := side_data.get("DISPLAYMATRIX")) is not None:
            self.stream.set_display_matrix(np.frombuffer(bytes(matrix), np.int32))

    def _prepared(self, frame: Any) -> Any:
        context, time = self.stream.codec_context, frame.pts
        if time is None or (self._last is not None and time <= self._last):
            time = 0 if self._last is None else self._last + self._step
        self._last, self._durations[time] = time, frame.duration or self._step
        frame = self._scaler.reformat(frame, context.width, context.height, context.pix_fmt, threads=1)
        frame.pts, frame.time_base = time, context.time_base
        frame.pict_type = 0  # or the encoder would copy the source's choice
        return frame
