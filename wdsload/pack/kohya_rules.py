"""Buckets, frame rates and windows: the arithmetic that packing and loading must agree on."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction

Size = tuple[int, int]  # width, height

STEP = 16
EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")


@dataclasses.dataclass(frozen=True)
class Settings:
    """One dataset of a config, resolved. The manifest stores these fields as they are."""

    kind: str  # "image" or "video"
    has_control: bool = False
    resolution: Sequence[int] = (960, 544)
    batch_size: int = 1
    num_repeats: int = 1
    caption_extension: str = ".txt"
    enable_bucket: bool = False
    bucket_no_upscale: bool = False
    target_frames: Sequence[int] = (1,)
    frame_extraction: str = "head"
    frame_stride: int = 1
    frame_sample: int = 1
    max_frames: int = 129
    source_fps: float | None = None
    target_fps: str = "24"  # text, so that 24000/1001 stays exact

    def bucket_for(self, width: int, height: int) -> Size:
        """The size that a sample is trained at. A side is 0 if the sample is too small."""
        full_width, full_height = self.resolution
        if not self.enable_bucket:
            return full_width, full_height
        if self.bucket_no_upscale and width * height <= full_width * full_height:
            return _round_down(width), _round_down(height)
        return _nearest_bucket(full_width * full_height, width, height)

    @functools.cached_property
    def _rate(self) -> Fraction:
        if self.source_fps is None:
            return Fraction(1)
        return min(Fraction(1), Fraction(self.target_fps) / Fraction(str(self.source_fps)))

    def kept_count(self, stored: int) -> int:
        """How many of a video's frames stay at the target rate."""
        return math.floor((stored - 1) * self._rate) + 1

    def frame_numbers(self, start: int, length: int, stored: int) -> list[int]:
        """The stored frames that make a window. The last one repeats where they run out."""
        last = self.kept_count(stored) - 1
        return [math.ceil(min(kept, last) / self._rate) for kept in range(start, start + length)]

    def windows(self, stored: int) -> list[tuple[int, int]]:
        """Each window's (start, length), counted among the frames that stay."""
        count = self.kept_count(stored)
        if self.frame_extraction == "full":
            return [(0, clip_length(min(count, self.max_frames)))]
        lengths = [length for length in self.target_frames if length <= count]
        return [(start, length) for length in lengths for start in self._starts(length, count)]

    def _starts(self, length: int, count: int) -> Sequence[int]:
        last = count - length
        if self.frame_extraction == "chunk":
            return range(0, last + 1, length)
        if self.frame_extraction == "slide":
            return range(0, last + 1, self.frame_stride)
        if self.frame_extraction == "uniform" and self.frame_sample > 1:
            gaps = min(self.frame_sample - 1, max(last, 1))  # more would only repeat starts
            return sorted({step * last // gaps for step in range(gaps + 1)})
        return [0]


def clip_length(frames: int) -> int:
    """Round down to 4n+1, the lengths that a video VAE takes."""
    return (frames - 1) // 4 * 4 + 1


@functools.cache
def buckets(area: int) -> list[Size]:
    side = math.isqrt(area)
    widths = range(max(STEP, _round_down(side // 2)), side + STEP, STEP)
    sizes = {(width, _round_down(area // width)) for width in widths}
    return sorted(size for size in sizes | {(b, a) for a, b in sizes} if min(size))


@functools.lru_cache(maxsize=1 << 16)
def _nearest_bucket(area: int, width: int, height: int) -> Size:
    sizes = buckets(area)
    gaps = [abs(a / b - width / height) for a, b in sizes]
    least = min(gaps) + 1e-9  # floats find the close ones, and fractions settle a tie
    close = [size for size, gap in zip(sizes, gaps, strict=True) if gap <= least]
    return min(close, key=lambda size: abs(Fraction(*size) - Fraction(width, height)))


def _round_down(side: int) -> int:
    return side // STEP * STEP
