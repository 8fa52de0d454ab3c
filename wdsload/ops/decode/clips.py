"""`decoders.clip`: which frames of a video make a clip."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from wdsload import native
from wdsload.errors import UsageError
from wdsload.ops.decode.starts import Start, check_start, refuse_late_start
from wdsload.ops.decode.video import BriefVideo


def clip(
    frames: int,
    *,
    fps: float | None = None,
    stride: int | None = None,
    start: Start = "random",
    times: str | None = None,
) -> "ClipDecoder":
    """A decoder of `frames` frames of a video, as a uint8 `tv_tensors.Video` [T, 3, H, W].

    With `fps`, they are the frames on show at `start + i / fps` seconds; with `stride`, every
    n-th; with neither, spread over the whole video. A short video repeats its last frame.
    `start` is "random" (from the entry's seed), "center", seconds, or "variant" (the seconds that
    `expand` gave). `times` names a value that gets each frame's seconds.
    """
    if isinstance(frames, bytes):
        raise UsageError('Call decoders.clip, as in ("mp4", decoders.clip(16, fps=4)).')
    for name, value in ("frames", frames), ("stride", 1 if stride is None else stride):
        if not (_is_number(value) and isinstance(value, numbers.Integral) and value > 0):
            raise UsageError(f"clip's {name} must be a whole number from 1, not {value!r}.")
    if fps is not None and not (_is_number(fps) and fps > 0):
        raise UsageError(f"clip's fps must be a number above 0, not {fps!r}.")
    if fps is not None and stride is not None:
        raise UsageError("Give clip either fps or stride: each says how far apart its frames are.")
    check_start(start)
    if times is not None and (not isinstance(times, str) or not times or times.startswith("__")):
        raise UsageError(f'clip\'s times takes a name for a new value, as "times", not {times!r}.')
    start = start if isinstance(start, str) else float(start)
    return ClipDecoder(int(frames), fps and float(fps), stride and int(stride), start, times)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class ChosenFrames(NamedTuple):
    video: BriefVideo
    numbers: list[int]


@dataclass(frozen=True)
class ClipDecoder:
    frames: int
    fps: float | None
    stride: int | None
    start: Start
    times: str | None

    @property
    def further_names(self) -> tuple[str, ...]:
        return (self.times,) if self.times else ()

    @property
    def is_random(self) -> bool:
        return self.start == "random" and bool(self.fps or self.stride)

    def __call__(self, data: bytes) -> tv_tensors.Video:
        """Called by other code, it draws from torch's global generator."""
        if self.times or self.start == "variant":
            raise UsageError(
                'A clip with times or start="variant" needs its entry, which the bytes alone do '
                "not tell. Name it in decode(), before any map or transform."
            )
        share = float(torch.rand(())) if self.is_random else 0
        video, numbers = self.choose(data, self.start, share)

        def whole(size: tuple[int, int]) -> native.Rendition:
            out = np.empty((self.frames, 3, size[1], size[0]), np.uint8)
            return native.rendition(native.resized_view(size, size), out, [0])

        return tv_tensors.Video(torch.from_numpy(video.render(numbers, whole)))

    def choose(self, data: bytes | memoryview, start: Start, share: float) -> ChosenFrames:
        """`share`, from 0 to 1, says where in the room that there is a random clip starts."""
        video = BriefVideo(data)
        last, steps = len(video) - 1, np.arange(self.frames)
        seconds = None if isinstance(start, str) else start
        is_by_number = self.stride and seconds is None and not self.times
        timeline = None if is_by_number else video.timeline
        if timeline is None and (self.fps or self.times or seconds):
            raise UsageError(
                "A zip of frames has no times, so its clip cannot have fps, times or a start in "
                'seconds. Use stride, with start="random" or "center".'
            )
        if timeline and seconds:
            refuse_late_start(seconds, timeline.duration)
        if timeline and self.fps:
            if seconds is None:
                room = max(timeline.duration - steps[-1] / self.fps - 2 * timeline.slack, 0)
                share = share if self.is_random else 0.5
                seconds = timeline.times[timeline.on_show(share * room)]
            chosen = timeline.on_show(seconds + steps / self.fps)
        elif self.stride:
            room = max(last - steps[-1] * self.stride, 0)
            first = int(share * (room + 1)) if self.is_random else room // 2
            if seconds is not None:
                first = timeline.on_show(seconds) if timeline else 0
            chosen = np.minimum(first + steps * self.stride, last)
        elif timeline:
            end = timeline.times[-1]
            chosen = timeline.on_show(_spread(min(seconds or 0, end), end, self.frames))
        else:
            chosen = (_spread(0, last, self.frames) + 1e-9).astype(int)
        return ChosenFrames(video, chosen.tolist())


def _spread(first: float, last: float, count: int) -> np.ndarray:
    return np.linspace(first, last, count) if count > 1 else np.array([(first + last) / 2])
