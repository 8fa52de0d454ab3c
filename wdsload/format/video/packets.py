"""Open a video, list its packets, and tell which of them holds each frame."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from wdsload import native
from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.format.containers import VIDEO_FORMATS, declared_size, import_av, main_video
from wdsload.format.video.frame_headers import (
    MPEG4_B_FRAME,
    h264_disposable,
    mpeg4_frames,
    vp8_is_shown,
)
from wdsload.format.video.mp4 import SampleTable, sample_table

# Codecs in which a packet is one shown frame, so that packets can be counted for frames.
_IN_ORDER = {"vp8", "vp9", "av1", "mjpeg", "prores", "png", "ffv1"}
_COUNTED = dict.fromkeys(["mov", "matroska"], _IN_ORDER | {"h264", "hevc"})
_COUNTED["avi"] = _IN_ORDER | {"mpeg4"}
_BY_TABLE = frozenset({"h264", "hevc", "vp9", "av1"})  # FFmpeg adds nothing to their packets


class Packets(NamedTuple):
    """A video stream's packets, in stored order."""

    each: Sequence[Any]  # PyAV's
    stamps: list[Any]
    durations: Sequence[int | None]
    keys: list[int]  # where decoding may begin
    is_disposable: Sequence[bool]  # where it is known that no frame refers to it
    places: list[int] | None  # which holds each frame; None if only decoding can tell


@contextlib.contextmanager
def as_cause() -> Iterator[None]:
    """FFmpeg's errors in reading a video become the cause of a bad sample."""
    try:
        yield
    except NoDecoderError:
        raise
    except (import_av().FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"it is not a video of a known format, or is damaged: {cause}") from error


def open_video(file: BinaryIO, data: bytes, *, headers_only: bool) -> Any:
    """The first video stream that is no cover. `data` is the file's bytes, or their like."""
    av, limits = import_av(), {"max_pixels": str(native.MAX_PIXELS)}
    if not data:
        raise DataError("the file is empty")
    if (declared := declared_size(data)) > len(data):
        raise DataError(f"the video was cut short: it has {len(data):,} of {declared:,} bytes")
    allowed = {"format_whitelist": VIDEO_FORMATS, "protocol_whitelist": "none"}
    if headers_only:  # with no codec allowed, FFmpeg opens a file in a tenth of the time
        allowed["codec_whitelist"] = "none"
    file.seek(0)
    container = av.open(file, "r", options=limits, container_options=allowed)
    if (stream := main_video(container)) is None:
        raise DataError("the file has no video stream")
    if stream.codec_context is not None:
        stream.codec_context.thread_count = 1  # there is a thread or a process for each core
        stream.codec_context.options = limits
    return stream


def demux(data: bytes | memoryview) -> tuple[Any, Packets]:
    """The video stream, and its packets."""
    is_mp4 = data[4:8] == b"ftyp"  # its header says all that a decoder needs
    with as_cause():
        whole = cast(bytes, data) if is_mp4 else bytes(data)
        file = cast(BinaryIO, _FileInPlace(memoryview(data)))
        stream = open_video(file, whole, headers_only=is_mp4)
        if (context := stream.codec_context) is None:
            raise NoDecoderError("a video whose codec PyAV lacks", 'decode(video=("mp4", read))')
        if context.width * context.height > native.MAX_PIXELS:
            raise DataError(
                f"its frames are {context.width}x{context.height}, "
                f"over the limit of {native.MAX_PIXELS:,} pixels"
            )
        codec = context.codec.canonical_name
        if is_mp4 and codec in _BY_TABLE and (table := sample_table(data, stream.id)):
            if codec == "h264" and not table.is_disposable.any():
                record = context.extradata or b""
                table.is_disposable[:] = h264_disposable(data, table.offsets, table.sizes, record)
            return stream, _listed(data, table)
        return stream, _read(stream, codec)


class _FileInPlace:
    """As `BytesIO`, which would copy the whole video for the few bytes of its header."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def read(self, size: int) -> bytes:
        piece = bytes(self._data[self._at : self._at + size])
        self._at += len(piece)
        return piece

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def tell(self) -> int:
        return self._at


def _listed(data: bytes | memoryview, table: SampleTable) -> Packets:
    stamps, keys = table.stamps.tolist(), table.is_key.nonzero()[0].tolist()
    places = _by_time(stamps, keys, range(len(stamps)))
    each = _Slices(data, table)
    return Packets(
        each, stamps, table.durations.tolist(), keys, table.is_disposable.tolist(), places
    )


class _Slices(Sequence[Any]):
    """Makes a packet only when it is asked for."""

    def __init__(self, data: bytes | memoryview, table: SampleTable) -> None:
        self._data, self._table = memoryview(data), table

    def __len__(self) -> int:
        return len(self._table.sizes)

    def __getitem__(self, at: Any) -> Any:
        start, size = self._table.offsets.item(at), self._table.sizes.item(at)
        return packet_of(self._data[start : start + size], self._table.stamps.item(at))


def packet_of(data: memoryview, stamp: int) -> Any:
    packet = import_av().Packet(len(data))  # a copy has the padding into which decoders read
    packet.update(data)
    packet.pts = stamp
    return packet


def _read(stream: Any, codec: str) -> Packets:
    each = [packet for packet in stream.container.demux(stream) if packet.size]
    if not each:
        raise DataError("the video has no frames")
    if any(packet.is_corrupt for packet in each):
        raise DataError("the video is damaged or was cut short")
    shown = _shown(each, codec, stream.container.format.name.partition(",")[0])
    stamps = [packet.pts for packet in each]
    keys = [at for at, packet in enumerate(each) if packet.is_keyframe]
    durations, is_disposable = [p.duration for p in each], [p.is_disposable for p in each]
    return Packets(each, stamps, durations, keys, is_disposable, _by_time(stamps, keys, shown))


def _shown(packets: list[Any], codec: str, container: str) -> list[int]:
    """The packets that each give a frame at their stamp, or none if that is not certain."""
    if codec not in _COUNTED.get(container, ()):
        return []
    if codec == "mpeg4":
        kinds = [*map(mpeg4_frames, packets)]
        if any(len(own) != 1 or None in own for own in kinds):
            return []
        _stamp_as_shown(packets, [own == [MPEG4_B_FRAME] for own in kinds])
    shown = [at for at, packet in enumerate(packets) if not packet.is_discard]
    return [at for at in shown if codec != "vp8" or vp8_is_shown(packets[at])]


def _stamp_as_shown(packets: list[Any], is_b_frame: list[bool]) -> None:
    """An AVI stamps frames as they are stored, but B-frames come before the one ahead of them."""
    waits = np.logical_not(is_b_frame)
    order = np.argsort(waits.cumsum() + waits / 2, kind="stable")
    for at, packet in zip(order.tolist(), packets, strict=True):
        packets[at].pts = packet.dts


def _by_time(stamps: list[Any], keys: list[int], shown: Sequence[int]) -> list[int] | None:
    if keys[:1] != [0] or None in stamps or not shown:
        return None
    if len({*map(stamps.__getitem__, shown)}) < len(shown):
        return None
    places = sorted(shown, key=stamps.__getitem__)
    # A frame before the first key frame may refer to others that were cut off.
    return places if stamps[places[0]] >= stamps[0] else None
