"""Buckets, frame rates and windows: the arithmetic that packing and loading must agree on."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from wdsload.common.lazy import lazy

Size = tuple[int, int]  # width, height

STEP = 16
EXTRACTIONS = ("head", "chunk", "slide", "uniform", "full")
EXTENSIONS = {
    "image": ("png", "jpg", "jpeg", "webp", "bmp", "avif"),
    "video": ("mp4", "webm", "avi", "mkv", "mov", "flv", "wmv", "m4v", "mpg", "mpeg"),
}
CONTROL_SIZES_FILE = "control_sizes.json"


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """What an sd-scripts subset asks to be done to its images and captions."""

    flip_aug: bool = False
    random_crop: bool = False
    caption_prefix: str = ""
    caption_suffix: str = ""
    caption_separator: str = ","
    shuffle_caption: bool = False
    keep_tokens: int = 0
    keep_tokens_separator: str = ""
    secondary_separator: str = ""
    enable_wildcard: bool = False
    caption_dropout_rate: float = 0
    caption_tag_dropout_rate: float = 0

    @property
    def is_random(self) -> bool:
        rates = self.caption_dropout_rate, self.caption_tag_dropout_rate
        switches = self.flip_aug, self.random_crop, self.shuffle_caption, self.enable_wildcard
        return any(rates + switches)


@dataclasses.dataclass(frozen=True)
class Settings:
    """One dataset of a config, or one subset, resolved. The manifest stores these fields.

    With the index they decide every batch, so that the recipe plans without reading media.
    """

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

    # These are stored only where they are set.
    control_resolution: Sequence[int] | None = None
    no_resize_control: bool = False
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)  # keys that loading ignores
    subset_of: int | None = None  # sd-scripts' dataset, whose subsets share batches
    is_reg: bool = False
    bucket_reso_steps: int = 0
    min_bucket_reso: int = 0
    max_bucket_reso: int = 0
    augmentation: dict[str, Any] = dataclasses.field(default_factory=dict)

    def stored(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        names = list(fields)
        for name in names[names.index("control_resolution") :]:
            if fields[name] == getattr(Settings(self.kind), name):
                del fields[name]
        return fields

    @property
    def step(self) -> int:
        return self.bucket_reso_steps or STEP

    @property
    def sizes_controls_apart(self) -> bool:
        return self.no_resize_control or self.control_resolution is not None

    def bucket_for(self, width: int, height: int) -> Size:
        """The size that a sample is trained at. A side is 0 if the sample is too small."""
        full_width, full_height = self.resolution
        if not self.enable_bucket:
            return full_width, full_height
        area = full_width * full_height
        if self.bucket_no_upscale and width * height <= area:
            return _round_down(width, self.step), _round_down(height, self.step)
        if self.subset_of is None:
            return _nearest_bucket(buckets(area), width, height)
        if self.bucket_no_upscale:
            return _shrunk_to_area(area, width, height, self.step)
        sizes = _bounded_buckets(area, self.min_bucket_reso, self.max_bucket_reso, self.step)
        return (
            (width, height) if (width, height) in sizes else _nearest_bucket(sizes, width, height)
        )

    def control_size(self, width: int, height: int) -> Size:
        """The size of a control that does not take its sample's. A side is 0 if it is too thin."""
        area = math.prod(self.control_resolution or (width, height))
        if self.no_resize_control and width * height <= area:
            return _round_down(width), _round_down(height)
        middle = _round_down(math.isqrt(area * width // height))
        widths = range(max(STEP, middle - 2 * STEP), middle + 3 * STEP, STEP)
        sizes = tuple((side, _round_down(area // side)) for side in widths if area // side >= STEP)
        return _nearest_bucket(sizes, width, height) if sizes else (0, 0)

    @lazy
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
def buckets(area: int) -> tuple[Size, ...]:
    """musubi-tuner's sizes."""
    side = math.isqrt(area)
    widths = range(max(STEP, _round_down(side // 2)), side + STEP, STEP)
    sizes = {(width, _round_down(area // width)) for width in widths}
    return tuple(sorted(size for size in sizes | {(b, a) for a, b in sizes} if min(size)))


@functools.cache
def _bounded_buckets(area: int, least: int, most: int, step: int) -> tuple[Size, ...]:
    """sd-scripts' sizes, whose sides lie between two limits."""
    least, most = max(step, _round_down(least, step)), -_round_down(-most, step)
    sizes = {(a, min(most, _round_down(area // a, step))) for a in range(least, most + 1, step)}
    sizes = {size for size in sizes if min(size) >= least}
    side = max(step, _round_down(math.isqrt(area), step))
    return tuple(sorted({(side, side), *sizes, *((b, a) for a, b in sizes)}))


def _shrunk_to_area(area: int, width: int, height: int, step: int) -> Size:
    """sd-scripts without upscaling: one side is fitted to the steps, whichever distorts less."""
    ratio = width / height

    def fitted(side: float) -> int:
        return _round_down(math.floor(side + 0.5), step)

    across, down = fitted(math.sqrt(area * ratio)), fitted(math.sqrt(area / ratio))
    sizes = (fitted(down * ratio), down), (across, fitted(across / ratio))
    return min(sizes, key=lambda size: abs(size[0] / size[1] - ratio) if size[1] else math.inf)


@functools.lru_cache(maxsize=1 << 16)
def _nearest_bucket(sizes: tuple[Size, ...], width: int, height: int) -> Size:
    gaps = [abs(a / b - width / height) for a, b in sizes]
    least = min(gaps) + 1e-9  # floats find the close ones, and fractions settle a tie
    close = [size for size, gap in zip(sizes, gaps, strict=True) if gap <= least]
    return min(close, key=lambda size: abs(Fraction(*size) - Fraction(width, height)))


def _round_down(side: int, step: int = STEP) -> int:
    return side // step * step
