"""Decode just the wanted frames of a video that is held in memory.

Frame i is always the i-th frame that decoding from the start would give. Seeking is a shortcut
that is taken only where timestamps prove that it lands on that frame.
"""

import bisect
import contextlib
import io
import os
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.containers import demux, import_av
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.transforms import covering_size

Size = tuple[int, int]

FRAMES_TYPE = "zip"  # the field type of a folder of frames

# Codecs in which a packet is one shown frame, so that packets can be counted for frames.
_FRAME_PER_PACKET = frozenset({"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "png", "ffv1"})


class Video:
    """A video file's bytes, or a zip of frames in name order, decoded on demand.

    `len(video)` is the number of frames and `video.size` their upright (width, height).
    `video[i]` is a uint8 RGB array [H,W,3], and `video[a:b]` or `video[[i, j]]` is [T,H,W,3].
    Damage raises `DataError` from the call that meets it.
    """

    def __init__(self, data: bytes) -> None:
        self.data = bytes(data)
        self._idle: list[_Stream | _Stills] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Video, (self.data,)

    def __repr__(self) -> str:
        return f"Video({len(self.data):,} bytes)"

    @contextlib.contextmanager
    def _source(self) -> Iterator["_Stream | _Stills"]:
        """Lend a decoder. It has a position, so passes that overlap each need their own."""
        try:
            source = self._idle.pop()
        except IndexError:
            source = _Stills(self.data) if self.data.startswith(b"PK") else _Stream(self.data)
        try:
            yield source
        finally:
            self._idle.append(source)

    def __len__(self) -> int:
        with self._source() as source:
            return source.count

    @cached_property
    def size(self) -> Size:
        height, width, _ = next(self.frames([0])).shape
        return width, height

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.frames(range(len(self)))

    def __getitem__(self, which: int | slice | Iterable[int]) -> np.ndarray:
        numbers = range(len(self))
        if isinstance(which, int | np.integer):
            return self[[int(which)]][0]
        wanted = list(numbers[which]) if isinstance(which, slice) else [numbers[i] for i in which]
        if not wanted:
            return np.empty((0, *self.size[::-1], 3), np.uint8)
        rising = sorted(set(wanted))
        decoded = dict(zip(rising, self.frames(rising), strict=True))
        if len({frame.shape for frame in decoded.values()}) > 1:
            raise DataError("the video changes its size midway; take its frames one at a time")
        return np.stack([decoded[number] for number in wanted])

    def frames(self, numbers: Iterable[int], *, cover: Size | None = None) -> Iterator[np.ndarray]:
        """Yield the frames with these numbers, which may repeat but not fall, one at a time.

        A caller that will `cover_and_crop` them may name that size as `cover`. Frames then come
        already shrunk to cover it, wherever that is quicker.
        """
        wanted = [int(number) for number in numbers]
        if wanted != sorted(wanted) or (wanted and wanted[0] < 0):
            raise UsageError("Video.frames takes rising numbers from 0; index for another order.")
        with self._source() as source:
            decoded = source.read(sorted(set(wanted)), cover)
            for position, number in enumerate(wanted):
                if position == 0 or number != wanted[position - 1]:
                    pixels = next(decoded)
                yield pixels

    def check(self) -> tuple[int, int, int]:
        """Decode every frame, and return (width, height, frames)."""
        with self._source() as source:
            count = source.check()
        return (*self.size, count)


def zip_frames(folder: str | os.PathLike[str]) -> bytes:
    """Store a folder's images unchanged, in name order, as one value that `Video` reads."""
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in sorted(Path(folder).iterdir(), key=lambda path: path.name):
                is_broken_link = not path.exists()  # a lost frame must not pass unnoticed
                if _is_frame(path.name) and (path.is_file() or is_broken_link):
                    name = os.fsencode(path.name).decode(errors="replace")
                    archive.writestr(zipfile.ZipInfo(name), path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from error
    return buffer.getvalue()


def _is_frame(name: str) -> bool:
    base = name.rpartition("/")[2]
    return not base.startswith(".") and base.rpartition(".")[2].lower() in IMAGE_TYPES


class _Stills:
    """The images in a zip."""

    def __init__(self, data: bytes) -> None:
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise DataError(f"cannot read the zip of frames: {error}") from error
        members = [member for member in self._archive.infolist() if _is_frame(member.filename)]
        self._members = sorted(members, key=lambda member: member.filename)
        self.count = len(members)
        if not members:
            raise DataError("the folder of frames has no images")

    def read(self, numbers: Iterable[int], cover: Size | None = None) -> Iterator[np.ndarray]:
        size = None
        for number in numbers:
            if number >= self.count:
                raise _too_short(number, self.count)
            member = self._members[number]
            try:
                if member.file_size > 4 * native.MAX_PIXELS:
                    raise DataError(f"it unpacks to {member.file_size:,} bytes")
                image = native.open_image(self._archive.read(member))
            except Exception as error:  # each of zipfile's codecs raises its own
                raise DataError(f"frame {member.filename}: {error}") from error
            size = size or image.size
            if image.size != size:
                raise DataError(
                    f"frame {member.filename} is {image.width}x{image.height}, "
                    f"but the frames before it are {size[0]}x{size[1]}"
                )
            yield np.asarray(image)

    def check(self) -> int:
        return sum(1 for _ in self.read(range(self.count)))


class _Stream:
    """The packets of a file's video stream. To seek is to start decoding at another packet."""

    def __init__(self, data: bytes) -> None:
        self._av = import_av()
        self._container, self._stream, self._packets = demux(data)
        weakref.finalize(self, self._container.close)  # else a reference cycle keeps its frames
        self._times = self._frame_times()
        self._keys = [(p.pts, at) for at, p in enumerate(self._packets) if p.is_keyframe]

    def _frame_times(self) -> list[int] | None:
        """Each frame's timestamp, or None where the packets do not tell for certain."""
        packets, formats = self._packets, self._container.format.name.split(",")
        times = [packet.pts for packet in packets]
        if (
            ("mov" in formats or "matroska" in formats)
            and self._stream.codec_context.codec.canonical_name in _FRAME_PER_PACKET
            and None not in times
            and len(set(times)) == len(times)
            and packets[0].is_keyframe
            and times[0] == min(times)
        ):
            return sorted(packet.pts for packet in packets if not packet.is_discard) or None
        return None

    @cached_property
    def count(self) -> int:
        return len(self._times) if self._times else self.check()

    def check(self) -> int:
        count = sum(1 for _ in self._decode_all())
        if not count:
            raise DataError("the video has no frames")
        if self._times and count != len(self._times):
            raise DataError(f"only {count} of the video's {len(self._times)} frames decode")
        return count

    def read(self, numbers: list[int], cover: Size | None) -> Iterator[np.ndarray]:
        converter = self._av.video.reformatter.VideoReformatter()
        matrix = None
        for position, frame in enumerate(self._decode_wanted(numbers)):
            if not position:
                matrix = self._display_matrix(frame)
            if cover and frame.format.name in ("yuv444p", "yuvj444p"):
                frame = self._shrunk(frame, cover[::-1] if _is_sideways(matrix) else cover)
            try:
                rgb = converter.reformat(frame, format="rgb24", threads=1)
            except self._av.FFmpegError as error:
                raise DataError(f"cannot convert the video to RGB: {error.strerror}") from error
            yield _upright(rgb.to_ndarray(), matrix)

    def _shrunk(self, frame: Any, cover: Size) -> Any:
        """FFmpeg takes longer to turn 4:4:4 into RGB than to decode it, so give it fewer pixels."""
        full = frame.width, frame.height
        size = covering_size(*full, cover)
        if size[0] >= full[0] or size[1] >= full[1]:
            return frame
        view = native.resized_view(full, size)
        planes = np.empty((3, size[1], size[0]), np.uint8)
        for plane, out in zip(frame.planes, planes, strict=True):
            levels = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            native.render_pixels(levels, view, out, filter="area", channels=1)
        small = self._av.VideoFrame.from_ndarray(planes, frame.format.name)
        small.colorspace, small.color_range = frame.colorspace, frame.color_range
        return small

    def _display_matrix(self, frame: Any) -> np.ndarray | None:
        # `frame.side_data` would tie the frame into a reference cycle.
        found = self._av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        return None if found is None else np.frombuffer(bytes(found), np.int32)

    def _decode_wanted(self, numbers: list[int]) -> Iterator[Any]:
        done = 0
        if self._times and numbers[-1] < len(self._times):
            try:
                for frame in self._decode_seeking([self._times[number] for number in numbers]):
                    done += 1
                    yield frame
            except DataError:
                pass  # a key frame that does not stand alone, or damage that is met again below
        if done == len(numbers):
            return
        count = 0
        for count, frame in enumerate(self._decode_all(), 1):
            if count - 1 == numbers[done]:
                yield frame
                done += 1
                if done == len(numbers):
                    return
        raise _too_short(numbers[done], count)

    def _decode_seeking(self, times: list[int]) -> Iterator[Any]:
        """Yield the frames with these timestamps, stopping early if one does not come."""
        wanted = set(times)
        may_skip = self._stream.codec_context.name == "h264"
        position = -1
        ready: list[Any] = []
        for time in times:
            key = self._keys[bisect.bisect_right(self._keys, time, key=lambda k: k[0]) - 1][1]
            if key > position:
                self._restart(key)
                position, ready = key, []
            while not (ready := [frame for frame in ready if frame.pts >= time]):
                if position > len(self._packets):
                    return
                packet = self._packets[position] if position < len(self._packets) else None
                unwanted = may_skip and packet is not None and packet.pts not in wanted
                ready = self._decode(packet, skip="NONREF" if unwanted else "DEFAULT")
                position += 1
                if any(frame.pts is None for frame in ready):
                    return
            if ready[0].pts != time:
                return
            yield ready[0]

    def _decode_all(self) -> Iterator[Any]:
        self._restart(0)
        for packet in [*self._packets, None]:
            yield from self._decode(packet)

    def _restart(self, position: int) -> None:
        context = self._stream.codec_context
        if context.is_open:
            context.flush_buffers()
        if position:
            # Only the first packet names the encoder, whose faults the decoder must copy.
            self._decode(self._packets[0], skip="ALL" if context.name == "h264" else "DEFAULT")
            context.flush_buffers()

    def _decode(self, packet: Any, skip: str = "DEFAULT") -> list[Any]:
        context = self._stream.codec_context
        context.skip_frame = skip
        try:
            frames = context.decode(packet)
        except self._av.FFmpegError as error:
            raise DataError(f"cannot decode the video: {error.strerror}") from error
        if any(frame.is_corrupt for frame in frames):
            raise DataError("cannot decode the video: a frame is damaged")
        return frames


def _is_sideways(matrix: np.ndarray | None) -> bool:
    return matrix is not None and abs(int(matrix[1])) > abs(int(matrix[0]))


def _upright(pixels: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    """Apply a display matrix, which sends (x, y) to (a·x + c·y, b·x + d·y)."""
    if matrix is None:
        return pixels
    a, b, _, c, d = (int(value) for value in matrix[:5])
    across, down = a, d
    if _is_sideways(matrix):
        pixels, across, down = pixels.transpose(1, 0, 2), c, b
    return np.ascontiguousarray(pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1])


def _too_short(number: int, count: int) -> DataError:
    return DataError(f"frame {number} is wanted, but the video has {count} frames")
