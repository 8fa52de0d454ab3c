"""A video that is held in memory, and decodes just the frames that are asked for."""

import contextlib
import io
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.format.video.lazy import lazy
from wdsload.format.video.stream import Timeline, VideoStream, too_short
from wdsload.ops.decode.pictures import Picture, Size, pictures_of
from wdsload.transforms import covering_size

FRAMES_TYPE = "zip"  # the field type of a folder of frames


class Video:
    """A video file's bytes, or a zip of frames in name order, decoded on demand.

    `len(video)` is the number of frames and `video.size` their (width, height) as a player
    shows them: upright, and with square pixels.
    `video[i]` is a uint8 RGB array [H,W,3], and `video[a:b]` or `video[[i, j]]` is [T,H,W,3].
    Damage raises `DataError` from the call that meets it.
    """

    _spare_bytes = 0

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = bytes(data)
        self._idle: list[VideoStream | _Stills] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Video, (self.data,)

    def __repr__(self) -> str:
        return f"Video({len(self.data):,} bytes)"

    @contextlib.contextmanager
    def _reader(self) -> Iterator["VideoStream | _Stills"]:
        """Lend a decoder. It has a position, so passes that overlap each need their own."""
        try:
            reader = self._idle.pop()
        except IndexError:
            is_zip = self.data.startswith(b"PK")
            reader = _Stills(self.data) if is_zip else VideoStream(self.data, self._spare_bytes)
        try:
            yield reader
        finally:
            self._idle.append(reader)

    def __len__(self) -> int:
        with self._reader() as reader:
            return reader.count

    @lazy
    def size(self) -> Size:
        return next(self._pictures([0])).size

    @lazy
    def _timeline(self) -> Timeline | None:
        with self._reader() as reader:
            return reader.timeline

    @property
    def times(self) -> np.ndarray | None:
        """When each frame appears, in seconds from the first. None for a zip of frames."""
        return self._timeline.times if self._timeline else None

    @property
    def duration(self) -> float | None:
        """The seconds until the last frame ends. None for a zip of frames."""
        return self._timeline.duration if self._timeline else None

    @property
    def fps(self) -> float | None:
        """Frames a second, on average. None for a zip of frames."""
        return len(self) / self._timeline.duration if self._timeline else None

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
        already shrunk to cover it.
        """
        wanted = [int(number) for number in numbers]
        if wanted != sorted(wanted) or (wanted and wanted[0] < 0):
            raise UsageError("Video.frames takes rising numbers from 0; index for another order.")
        for picture in self._pictures(wanted):
            size = min(covering_size(*picture.size, cover), picture.size) if cover else None
            yield picture.pixels(size, "area")

    def _pictures(self, numbers: Sequence[int]) -> Iterator[Picture]:
        with self._reader() as reader:
            rising = sorted(set(numbers))
            if isinstance(reader, _Stills):
                decoded = reader.read(rising)
            else:
                decoded = pictures_of(reader, rising)
            for position, number in enumerate(numbers):
                if position == 0 or number != numbers[position - 1]:
                    picture = next(decoded)
                yield picture

    def check(self) -> tuple[int, int, int]:
        """Decode every frame, and return (width, height, frames)."""
        with self._reader() as reader:
            count = reader.check()
        return (*self.size, count)


class BriefVideo(Video):
    """For one clip. If frames must be decoded to be counted, it keeps them for that clip."""

    _spare_bytes = 64 << 20

    @property
    def timeline(self) -> Timeline | None:
        return self._timeline

    def render(
        self, numbers: Sequence[int], draw: Callable[[Size], native.Rendition]
    ) -> np.ndarray:
        """Write frame `numbers[i]` to `out[i]`, and return `out`. The numbers may not fall.

        `draw` is given the frames' size, and returns the rendition of the first.
        """
        for position, picture in enumerate(self._pictures(numbers)):
            if not position:
                size, wanted = picture.size, draw(picture.size)
            elif picture.size != size:
                raise DataError("the video changes its size midway. Pack it with --transcode")
            picture.render(wanted)
            wanted.out_offsets[0] += wanted.out.size // len(numbers)
        return wanted.out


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

    timeline = None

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

    def read(self, numbers: Iterable[int]) -> Iterator[Picture]:
        size = None
        for number in numbers:
            if number >= self.count:
                raise too_short(number, self.count)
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
            yield Picture(size, np.asarray(image))

    def check(self) -> int:
        return sum(1 for _ in self.read(range(self.count)))
