"""Open containers, and find again by seeking the packets that one pass over a file has listed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from wdsload.errors import DataError
from wdsload.format.containers import import_av, main_video, open_media
from wdsload.format.video.frame_headers import mpeg4_frames

_EARLIER_SECONDS = 5


class PacketRange(NamedTuple):
    """Neighbouring packets of one stream. The first is known by its time and size."""

    time: int
    size: int
    length: int


@contextlib.contextmanager
def timed_media(file: BinaryIO) -> Iterator[Any]:
    """A container whose packets all have times. FFmpeg's errors become causes."""
    av = import_av()
    file.seek(0)
    try:
        with open_media(file) as container:  # type: ignore[arg-type]
            container.flags |= av.container.Flags.gen_pts.value
            yield container
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"FFmpeg cannot rewrite it: {cause}") from error


def create_media(file: BinaryIO, kind: str, **options: str) -> Any:
    """A container whose bytes hold no time of day and no random id."""
    return import_av().open(file, "w", kind, container_options={"fflags": "+bitexact", **options})


def picture_stream(container: Any) -> Any:
    if (stream := main_video(container)) is None or stream.codec_context is None:
        raise DataError("it has no video that PyAV can decode")
    return stream


def first_tick(container: Any, picture: Any) -> int:
    """When the file begins, in the picture's ticks. Its sound may come first."""
    start = picture.start_time or 0
    sounds = [
        s.start_time * s.time_base for s in container.streams.audio if s.start_time is not None
    ]
    return min([start, *(int(max(each, 0) / picture.time_base) for each in sounds)])


def holds_two_frames(packet: Any) -> bool:
    """DivX and Xvid put a B-frame in with the frame after it, so their times and marks mislead."""
    return packet.stream.name == "mpeg4" and len(mpeg4_frames(packet)) > 1


def time_of(packet: Any) -> int:
    return int((packet.dts or 0) if packet.pts is None else packet.pts)


@contextlib.contextmanager
def packets_in(
    file: BinaryIO, ranges: Mapping[int, PacketRange], *, is_start: bool
) -> Iterator[tuple[Any, Iterator[Any]]]:
    """The container, and those packets of each numbered stream in stored order.

    Some formats seek only roughly, so we go further back until the first packets all come.
    """
    for earlier in (None,) if is_start else (0, _EARLIER_SECONDS, None):
        with timed_media(file) as container:
            streams = [container.streams[index] for index in ranges]
            if earlier is not None:
                seconds = min(ranges[each.index].time * each.time_base for each in streams)
                try:
                    lead = streams[0]
                    container.seek(int((seconds - earlier) / lead.time_base), stream=lead)
                except import_av().FFmpegError:
                    continue
            packets = (packet for packet in container.demux(streams) if packet.size)
            if (first := _first_of(packets, ranges, may_miss=earlier is not None)) is not None:
                yield container, _counted(first, packets, ranges)
                return
    raise DataError("its packets are not where they were")


def _first_of(
    packets: Iterator[Any], ranges: Mapping[int, PacketRange], *, may_miss: bool
) -> list[Any] | None:
    """The wanted packets until each stream has begun, or None if a seek has passed a beginning."""
    found, waiting = [], dict(ranges)
    for packet in packets:
        if wanted := waiting.get(packet.stream_index):
            if (time_of(packet), packet.size) != wanted[:2]:
                if may_miss and packet.is_keyframe and time_of(packet) > wanted.time:
                    return None
                continue
            del waiting[packet.stream_index]
        found.append(packet)
        if not waiting:
            return found
    return None


def _counted(
    first: list[Any], rest: Iterator[Any], ranges: Mapping[int, PacketRange]
) -> Iterator[Any]:
    left = {index: wanted.length for index, wanted in ranges.items()}
    for packets in first, rest:
        for packet in packets:
            if left[packet.stream_index]:
                left[packet.stream_index] -= 1
                yield packet
            if not any(left.values()):
                return
    raise DataError("it ends early")


def sample_bounds(count: int, length: float) -> list[int]:
    """Where to cut a sound. A rest of under half the length stays with the segment before it."""
    length = max(round(length), 1)
    return [*range(0, max(count - (length - 1) // 2, 1), length), count]
