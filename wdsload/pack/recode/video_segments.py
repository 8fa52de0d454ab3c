"""Cut a video at key frames into files that together show each frame once.

In an open GOP, the frames just before a key frame need that key frame. A segment then carries it
too, hidden by an edit list. Only an MP4 has those, so other files are cut at closed GOPs alone.
"""

import functools
import io
import itertools
from array import array
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.format.video.frame_headers import is_idr
from wdsload.pack.recode.packets import (
    PacketRange,
    create_media,
    first_tick,
    holds_two_frames,
    packets_in,
    picture_stream,
    time_of,
    timed_media,
)
from wdsload.pack.transcode import Excerpt, encode, is_larger

_MUXERS = {"m4v": "mp4", "mkv": "matroska", "wmv": "asf", "mpg": "vob", "mpeg": "vob", "ogv": "ogg"}
_LEAD_IN_SECONDS = 0.2  # of sound before a segment, which its decoder needs to get going
_TOO_LONG = 3  # times the wanted length
_WAY_OUT = "Add --transcode, which can cut at any frame"
_INTRA = 1  # FFmpeg's number for an I-frame


class VideoSegment(NamedTuple):
    start: float  # seconds from the file's first frame
    seconds: float
    size: int  # about
    excerpt: Excerpt
    frames: int
    ranges: dict[int, PacketRange]  # the picture's first
    is_start: bool  # whether its packets begin with the file's
    is_whole: bool
    is_encoded: bool


class _Track(NamedTuple):
    """The packets of one stream, in stored order."""

    number: int
    tick: Any
    times: np.ndarray
    ends: np.ndarray
    sizes: np.ndarray
    is_shown: np.ndarray

    def range(self, first: int, stop: int) -> PacketRange:
        return PacketRange(int(self.times[first]), int(self.sizes[first]), stop - first)


def plan_video(
    file: BinaryIO, seconds: float, transcode: bool, short_side: int | None
) -> list[VideoSegment]:
    """Read the file once, and say what each segment needs."""
    with timed_media(file) as source:
        is_encoded = transcode or is_larger(source, short_side)
        kind = source.format.name.partition(",")[0]
        picture = picture_stream(source)
        zero = first_tick(source, picture)
        aspects = {picture.sample_aspect_ratio or 1, picture.codec_context.sample_aspect_ratio or 1}
        (video, *sounds), keys, unfit = _scan(source, may_be_open=is_encoded or kind == "mov")
    shown = np.sort(video.times[video.is_shown])
    if not len(shown):
        raise DataError("the video has no frames")
    first, end, length = (
        int(shown[0]),
        int(video.ends[video.is_shown].max()),
        seconds / float(video.tick),
    )
    keys = [at for at in keys if video.is_shown[at] and video.times[at] > first]
    bounds = _bounds(np.unique(video.times[keys]), first, end, length)
    if is_encoded:
        bounds = _subdivided(bounds, shown, length)
    elif len(bounds) > 2 or unfit:
        _check_exact(video, bounds, unfit, length)
        if len(bounds) > 2 and len(aspects) > 1 and kind != "mov":
            raise DataError(f"a cut would lose the shape of its pixels. {_WAY_OUT}")

    segments = []
    starts, key_times = [0, *keys], np.maximum.accumulate(video.times[keys])
    earliest_to_come = np.minimum.accumulate(np.where(video.is_shown, video.times, end)[::-1])[::-1]
    for low, high in itertools.pairwise(bounds):
        begin = starts[key_times.searchsorted(low, "right")]
        stop = int(earliest_to_come.searchsorted(high))
        ranges, sound_bytes = {video.number: video.range(begin, stop)}, 0
        for sound in sounds:
            # An AVI has no times by which a lead-in could be told from the rest.
            lead_in = 0 if kind == "avi" and not is_encoded else _LEAD_IN_SECONDS
            edges = [float(low * video.tick) - lead_in, float(high * video.tick)]
            seconds_at = np.maximum.accumulate(sound.times) * float(sound.tick)
            head, tail = seconds_at.searchsorted(edges).tolist()
            head, tail = 0 if low == first else head, len(seconds_at) if high == end else tail
            if head < tail:
                ranges[sound.number] = sound.range(head, tail)
                sound_bytes += int(sound.sizes[head:tail].sum())
        times = video.times[begin:stop]
        is_own = (times >= low) & (times < high) & video.is_shown[begin:stop]
        size = int(video.sizes[begin:stop][is_own].sum()) + sound_bytes
        excerpt = Excerpt(min(zero, low) if low == first else low, low, high, size)
        start = float((low - first) * video.tick)
        facts = int(is_own.sum()), ranges, begin == 0, len(bounds) == 2, is_encoded
        segments.append(
            VideoSegment(start, float((high - low) * video.tick), size, excerpt, *facts)
        )
    return segments


def _scan(source: Any, may_be_open: bool) -> tuple[list[_Track], list[int], list[int]]:
    """The tracks, the picture's packets at which a segment can begin, and its other key frames."""
    picture = picture_stream(source)
    streams = [picture, *source.streams.audio]
    rows = {stream.index: array("q") for stream in streams}
    keys: list[int] = []
    unfit: list[int] = []
    latest, count, has_true_marks = None, 0, True
    for packet in source.demux(streams):
        if not packet.size:
            continue
        index, time = packet.stream_index, time_of(packet)
        rows[index].extend((time, time + (packet.duration or 1), packet.size, packet.is_discard))
        if index == picture.index:
            if latest is not None and latest.is_keyframe:
                is_closed = time > time_of(latest)
                is_fit = (is_closed or may_be_open) and _stands_alone(picture, latest)
                (keys if is_fit else unfit).append(count - 1)
            latest, count = packet, count + 1
            has_true_marks = has_true_marks and not holds_two_frames(packet)
    tracks = []
    for stream in streams:
        times, ends, sizes, hidden = np.frombuffer(rows[stream.index], np.int64).reshape(-1, 4).T
        tracks.append(_Track(stream.index, stream.time_base, times, ends, sizes, hidden == 0))
    return (tracks, keys, unfit) if has_true_marks else (tracks, [], keys + unfit)


def _stands_alone(stream: Any, packet: Any) -> bool:
    """A file may also mark a frame from which the picture is only gradually refreshed."""
    if stream.name not in ("h264", "hevc"):
        return True
    decoder = stream.codec_context
    if is_idr(packet, stream.name, decoder.extradata or b""):
        return True
    try:
        frames = decoder.decode(packet) + decoder.decode(None)
    except import_av().FFmpegError:
        return False
    finally:
        decoder.flush_buffers()
    return len(frames) == 1 and frames[0].pict_type == _INTRA and not frames[0].is_corrupt


def _bounds(cuts: np.ndarray, first: int, end: int, length: float) -> list[int]:
    """The ends and, between them, the cuts that are nearest to `length` after each other."""
    bounds, cuts = [first], cuts[cuts <= end - length / 2]
    while end - bounds[-1] >= 1.5 * length:
        cuts = cuts[cuts.searchsorted(bounds[-1] + length / 2) :]
        if not len(cuts):
            break
        near = cuts[: cuts.searchsorted(bounds[-1] + length) + 1]
        bounds.append(int(near[np.abs(near - bounds[-1] - length).argmin()]))
    return [*bounds, end]


def _subdivided(bounds: list[int], shown: np.ndarray, length: float) -> list[int]:
    """Cut between key frames where those lie far apart."""
    finer = bounds[:1]
    for low, high in itertools.pairwise(bounds):
        inside = shown[shown.searchsorted(low, "right") : shown.searchsorted(high)]
        finer += _bounds(inside, low, high, length)[1:]
    return finer


def _check_exact(video: _Track, bounds: list[int], unfit: list[int], length: float) -> None:
    hidden = video.times[~video.is_shown]
    if ((hidden > bounds[0]) & (hidden < bounds[-1] - 1)).any():
        raise DataError(f"its edit list leaves out parts of the middle. {_WAY_OUT}")
    lengths = np.diff(bounds)
    passed = video.times[unfit]
    passed = passed[(passed > bounds[0]) & (passed < bounds[-1])]
    if (lengths[np.searchsorted(bounds, passed) - 1] > _TOO_LONG * length).any():
        raise DataError(f"a cut at its key frames would lose the frames around them. {_WAY_OUT}")


def cut_video(file: BinaryIO, segment: VideoSegment, kind: str, short_side: int | None) -> bytes:
    """The segment as a file of this `kind`, or as an MP4 if it is encoded."""
    if segment.is_whole and not segment.is_encoded:
        return file.read()
    opening = functools.partial(packets_in, file, segment.ranges, is_start=segment.is_start)
    if not segment.is_encoded:
        with opening() as (source, packets):
            return _copied(source, list(packets), segment, kind)
    data, frames, *_ = encode(opening, segment.excerpt, short_side)
    # In an AVI, a packet may stand for no frame.
    if frames != segment.frames and kind != "avi":
        raise DataError(f"{frames} frames decode here, but its packets promise {segment.frames}")
    return data


def _copied(source: Any, packets: list[Any], segment: VideoSegment, kind: str) -> bytes:
    picture, excerpt = picture_stream(source), segment.excerpt
    is_mp4 = source.format.name.startswith("mov")
    frames = [packet for packet in packets if packet.stream_index == picture.index]
    # What is shown before the first key frame belongs to the segment before.
    earliest = time_of(frames[0])
    early = {id(packet) for packet in frames if time_of(packet) < earliest and not segment.is_start}
    frames = [packet for packet in frames if id(packet) not in early]
    has_hidden_end = max(map(time_of, frames)) >= excerpt.end
    if any(packet.dts is None for packet in frames):
        _set_decoding_times(frames)
    file, tick = io.BytesIO(), picture.time_base
    options = {"movie_timescale": str(tick.denominator), "strict": "-2"} if is_mp4 else {}
    with create_media(file, _muxer(source, kind), **options) as out:
        tracks = {
            index: out.add_stream_from_template(source.streams[index], opaque=True)
            for index in segment.ranges
        }
        video = tracks[picture.index]
        if aspect := picture.sample_aspect_ratio:
            video.codec_context.sample_aspect_ratio = aspect
        video.codec_context.framerate = picture.guessed_rate or picture.average_rate
        zeros = {n: round(excerpt.zero * tick / source.streams[n].time_base) for n in tracks}
        for packet in packets:
            if id(packet) not in early:
                zero = zeros[packet.stream_index]
                if packet.pts is not None:
                    packet.pts -= zero
                if packet.dts is not None:
                    packet.dts -= zero
                packet.stream = tracks[packet.stream_index]
                out.mux(packet)
    data = file.getvalue()
    if has_hidden_end and is_mp4:
        return _ended_at(data, int(excerpt.end - excerpt.start) * tick.numerator)
    return data


def _muxer(source: Any, kind: str) -> str:
    """By the content, which the extension may belie."""
    names, named = source.format.name.split(","), _MUXERS.get(kind, kind)
    if named in names or (named, names) == ("vob", ["mpeg"]):
        return named
    return {"mov": "mp4", "mpegvideo": "mpeg2video"}.get(names[0], str(names[0]))


def _set_decoding_times(frames: list[Any]) -> None:
    """Matroska stores none."""
    times = np.array([time_of(packet) for packet in frames])
    rising = np.sort(times)
    for packet, time in zip(frames, (rising - (rising - times).max()).tolist(), strict=True):
        packet.dts = time


def _ended_at(data: bytes, ticks: int) -> bytes:
    """Set the length in the first track's edit list, which FFmpeg has no option for."""
    at = 0
    while data[at + 4 : at + 8] != b"moov":
        size = int.from_bytes(data[at : at + 4])
        at += int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
    at = data.index(b"elst", at)
    width = 8 if data[at + 4] else 4
    at += 12 + (int.from_bytes(data[at + 8 : at + 12]) - 1) * (2 * width + 4)  # past any wait
    return data[:at] + ticks.to_bytes(width) + data[at + width :]
