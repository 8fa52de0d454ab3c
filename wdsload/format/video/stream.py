"""Find a video's frames among its packets, and decode just the wanted ones.

Frame i is always the i-th frame that decoding from the start would give. Seeking is a shortcut
that is taken only where timestamps prove that it lands on that frame.
"""

import bisect
import itertools
import weakref
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdsload import native
from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.format.video.frame_headers import Av1Sequence, hevc_has_one_layer
from wdsload.format.video.lazy import lazy
from wdsload.format.video.packets import demux, packet_of

_INTRA_PICTURE = 1  # FFmpeg's number
_USUAL_RATE = Fraction(25)  # FFmpeg's, for a stream that tells none


class Timeline(NamedTuple):
    """In seconds from the first frame."""

    times: np.ndarray  # when each frame appears
    duration: float
    slack: float  # how far the container may have rounded a time

    def on_show(self, seconds: np.ndarray | float) -> np.ndarray:
        """The numbers of the frames that are on show at these times."""
        return np.maximum(self.times.searchsorted(seconds + self.slack, "right") - 1, 0)


class Display(NamedTuple):
    """How a stored frame is shown: its rows are stretched, then it is transposed and mirrored."""

    stretched: tuple[int, int]
    is_sideways: bool
    across: int  # 1, or -1 if mirrored
    down: int

    @property
    def size(self) -> tuple[int, int]:
        return self.stretched[::-1] if self.is_sideways else self.stretched

    @property
    def is_turned(self) -> bool:
        return self.is_sideways or min(self.across, self.down) < 0


class VideoStream:
    """The packets of a file's video stream. To seek is to start decoding at another packet."""

    def __init__(self, data: bytes, spare_bytes: int = 0) -> None:
        """Where frames must be decoded to be counted, up to `spare_bytes` of them are kept."""
        self._av = import_av()
        self._stream, packets = demux(data)
        weakref.finalize(self, self._stream.container.close)  # else a cycle keeps its frames
        self._packets, self._stamps, self._durations = (
            packets.each,
            packets.stamps,
            packets.durations,
        )
        self._keys, self._places, self._marked = packets.keys, packets.places, packets.is_disposable
        self._context = self._stream.codec_context
        self._codec = self._context.codec.canonical_name
        self._spare_bytes = spare_bytes
        self._kept: list[Any] = []

    @lazy
    def _frame_stamps(self) -> list[Any]:
        return [self._stamps[at] for at in self._places] if self._places else self._survey()

    def _survey(self) -> list[Any]:
        stamps, kept, room = [], [], self._spare_bytes
        for frame in self._decode_all():
            stamps.append(frame.pts)
            room -= sum(plane.buffer_size for plane in frame.planes)
            if room >= 0:
                kept.append(frame)
        if not stamps:
            raise DataError("the video has no frames")
        self._kept = kept
        return stamps

    @property
    def count(self) -> int:
        return len(self._frame_stamps)

    @lazy
    def timeline(self) -> Timeline:
        stamps, tick = self._frame_stamps, self._stream.time_base
        last = self._durations[self._places[-1] if self._places else -1]
        if None in stamps or len(set(stamps)) < len(stamps):
            rate = self._stream.guessed_rate or _USUAL_RATE
            stamps, tick, last = [*range(len(stamps))], 1 / rate, 1
        ticks = np.sort(stamps) - min(stamps)  # an AVI stamps frames in the order of decoding
        last = last or (ticks[-1] - ticks[-2] if len(ticks) > 1 else 1 / (tick * _USUAL_RATE))
        times = ticks * float(tick.numerator) / tick.denominator
        times.flags.writeable = False
        return Timeline(times, float((int(ticks[-1]) + last) * tick), min(tick, 1e-3) / 2 + 1e-9)

    def check(self) -> int:
        """Decode every frame, and count them."""
        if self._places and (count := len(self._survey())) != self.count:
            raise DataError(f"only {count} of the video's {self.count} frames decode")
        return self.count

    def display_of(self, frame: Any) -> Display:
        aspect = self._stream.sample_aspect_ratio or self._context.sample_aspect_ratio or 1
        width, height = max(round(frame.width * aspect), 1), frame.height
        if width * height > native.MAX_PIXELS or width > native.MAX_SIDE:
            raise DataError(f"with square pixels its frames are {width}x{height}, over the limit")
        # `frame.side_data` would tie the frame into a reference cycle.
        matrix = self._av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        if matrix is None:
            return Display((width, height), False, 1, 1)
        # It sends (x, y) to (a·x + c·y, b·x + d·y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        across, down = (c, b) if abs(b) > abs(a) else (a, d)
        signs = (-1 if factor < 0 else 1 for factor in (across, down))
        return Display((width, height), abs(b) > abs(a), *signs)

    def decode(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Yield PyAV's frames with these rising numbers."""
        if numbers[-1] < len(self._kept):
            yield from (self._kept[number] for number in numbers)
            return
        done = 0
        # A key frame may turn out not to stand alone. The first one always does.
        for keys in self._keys, self._keys[:1]:
            if done < len(numbers) and self._places and numbers[-1] < len(self._places):
                try:
                    for frame in self._seek([self._places[n] for n in numbers[done:]], keys):
                        done += 1
                        yield frame
                except DataError:
                    pass  # real damage is met again below
        if done == len(numbers):
            return
        count = 0
        for count, frame in enumerate(self._decode_all(), 1):
            if count - 1 == numbers[done]:
                yield frame
                done += 1
                if done == len(numbers):
                    return
        raise too_short(numbers[done], count)

    def _seek(self, places: list[int], keys: list[int]) -> Iterator[Any]:
        """Yield the frames of these packets, each from the key frame before it."""
        stamps, first, last = self._stamps, 0, -1
        run: list[int] = []
        for place in places:
            key = keys[max(bisect.bisect_right(keys, stamps[place], key=stamps.__getitem__) - 1, 0)]
            if key > last:
                yield from self._decode_run(first, run) if run else ()
                first, run = key, []
            run.append(place)
            last = max(last, place)
        yield from self._decode_run(first, run)

    def _decode_run(self, key: int, places: list[int]) -> Iterator[Any]:
        """Raises DataError unless exactly these frames come, and can be trusted."""
        self._restart(key)
        wanted, due = set(places), [self._stamps[place] for place in reversed(places)]
        skip = "NONREF" if self._may_skip else "DEFAULT"
        is_anchored, end, av1 = key == 0, max(places) + 1, None
        for at in range(key, end + 1):
            is_spare = at < end and at not in wanted
            if is_spare and self._may_skip and self._marked[at]:
                continue
            packet: Any = self._packets[at] if at < end else None  # None drains the decoder
            if self._codec == "av1" and at < end and at in self._keys:
                av1 = Av1Sequence.of(packet)
            elif is_spare and av1:  # dav1d cannot be told to skip once it is open
                if not (size := av1.needed_bytes(packet)):
                    continue
                packet = packet_of(memoryview(packet)[:size], packet.pts)
            for frame in self._decode(packet, "DEFAULT" if at in wanted else skip):
                if self._is_in_stored_order and self._context.has_b_frames:
                    raise DataError("its stamps may not be those at which frames are shown")
                if frame.pts == self._stamps[key]:
                    # Containers also call a frame key at which a gradual refresh only begins.
                    is_anchored |= frame.key_frame and frame.pict_type == _INTRA_PICTURE
                if frame.pts == due[-1] and is_anchored:
                    yield frame
                    due.pop()
                    if not due:
                        return
        raise DataError("a frame does not decode from its key frame")

    @lazy
    def _is_in_stored_order(self) -> bool:
        """A raw stream that was copied into a container is stamped so, even if it has B-frames."""
        return self._codec in ("h264", "hevc") and self._stamps == sorted(self._stamps)

    @lazy
    def _may_skip(self) -> bool:
        """Whether the decoder can be told to pass over the frames that nothing refers to."""
        if self._codec == "hevc":
            return hevc_has_one_layer(self._context.extradata or b"")
        return self._codec in ("h264", "mpeg4")

    def _decode_all(self) -> Iterator[Any]:
        self._restart(0)
        for packet in itertools.chain(self._packets, [None]):
            yield from self._decode(packet)

    def _restart(self, position: int) -> None:
        if position and not self._context.is_open and self._codec in ("h264", "hevc", "mpeg4"):
            # Only the first packet names the encoder, whose faults the decoder must copy.
            self._decode(self._packets[0], skip="ALL")
        self._context.flush_buffers()

    def _decode(self, packet: Any, skip: str = "DEFAULT") -> list[Any]:
        self._context.skip_frame = skip
        try:
            frames = self._context.decode(packet)
        except self._av.FFmpegError as error:
            raise DataError(f"cannot decode the video: {error.strerror}") from error
        for frame in frames:
            if frame.is_corrupt:
                raise DataError("cannot decode the video: a frame is damaged")
        return frames


def too_short(number: int, count: int) -> DataError:
    return DataError(f"frame {number} is wanted, but the video has {count} frames")
