"""Crops, resizes and flips as torchvision draws them, for many images at once.

Sizes come from the index, so no pixel is read. The random numbers are hashes of each sample's seed.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from wdsload.native import FLIPPED, MIRRORED

# (which number, rows) -> floats in [0, 1)
Draw = Callable[[int, np.ndarray | slice], np.ndarray]
_ALL = slice(None)


class Views:
    """What to cut from each image. Every attribute is [2, n]: horizontal, then vertical."""

    def __init__(self, width: np.ndarray, height: np.ndarray) -> None:
        self.image = np.maximum(np.stack([width, height]).astype(np.int64), 1)
        self.crop_at = self.window_at = np.zeros_like(self.image)
        self.crop = self.resized = self.out = self.image
        self.flip = np.zeros(self.image.shape, bool)
        self.mirrored = self.flip.copy()  # the flips that came before the resize
        self.too_small = self.flip[0].copy()  # [n]: for a RandomCrop
        self.refused: dict[int, str] = {}  # by a resize, and why

    def resize(self, size: np.ndarray) -> None:
        self.mirrored = self.flip.copy()
        self.resized = self.out = size.astype(np.int64).clip(1)

    def unflipped(self, at: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Where a box lies before the flips so far, since the kernel flips last."""
        return np.where(self.flip, self.out - at - size, at)

    def table(self) -> np.ndarray:
        """The rows that native.render takes."""
        parts = self.image, self.crop_at, self.crop, self.resized, self.window_at, self.out
        flips = self.flip * FLIPPED + self.mirrored * MIRRORED
        return np.concatenate([*parts, flips]).T.clip(-(2**31), 2**31 - 1).astype(np.int32)

    def sized(self, size: tuple[int, int]) -> np.ndarray:
        return np.broadcast_to(np.array(size)[:, None], self.image.shape)


@dataclass(frozen=True)
class Flip:
    axis: int
    probability: float

    def apply(self, views: Views, draw: Draw) -> None:
        views.flip[self.axis] ^= draw(0, _ALL) < self.probability


@dataclass(frozen=True)
class Resize:
    size: tuple[int, int] | int  # both sides, or the shorter one
    max_size: int | None = None

    def apply(self, views: Views, draw: Draw) -> None:
        if isinstance(self.size, tuple):
            views.resize(views.sized(self.size))
        else:
            _resize_shorter(views, np.full_like(views.image[0], self.size), self.max_size)


def _resize_shorter(views: Views, short: np.ndarray, max_size: int | None = None) -> None:
    long = short * views.image.max(0) // views.image.min(0)
    if max_size is not None:
        short = np.where(long > max_size, max_size * short // long, short)
        long = long.clip(max=max_size)
    views.resize(np.where(views.image[0] <= views.image[1], [short, long], [long, short]))


@dataclass(frozen=True)
class ResizeBy:
    """A library's own function says the size. It takes and gives a height and a width."""

    rule: Callable[[int, int], tuple[int, int]]

    def apply(self, views: Views, draw: Draw) -> None:
        sizes, rule = views.image.copy(), functools.cache(self.rule)
        for row, (width, height) in enumerate(views.image.T.tolist()):
            try:
                sizes[::-1, row] = rule(height, width)
                if sizes[:, row].min() < 1:
                    raise ValueError("a side would have no pixels")
            except ValueError as error:
                views.refused[row] = f"at {width}x{height} it cannot be resized: {error}"
        views.resize(sizes)


@dataclass(frozen=True)
class RandomResize:
    least: int
    above: int

    def apply(self, views: Views, draw: Draw) -> None:
        more = draw(0, _ALL) * (self.above - self.least)
        _resize_shorter(views, self.least + more.astype(np.int64))


@dataclass(frozen=True)
class RandomShortestSize:
    sides: tuple[int, ...]
    max_size: int | None

    def apply(self, views: Views, draw: Draw) -> None:
        side = np.take(self.sides, (draw(0, _ALL) * len(self.sides)).astype(np.int64))
        limit = np.inf if self.max_size is None else self.max_size / views.image.max(0)
        views.resize(views.image * np.minimum(side / views.image.min(0), limit))


@dataclass(frozen=True)
class ScaleJitter:
    size: tuple[float, float]
    scale: tuple[float, float]

    def apply(self, views: Views, draw: Draw) -> None:
        scale = self.scale[0] + draw(0, _ALL) * (self.scale[1] - self.scale[0])
        factor = (np.array(self.size)[:, None] / views.image).min(0).astype(np.float32)
        # In float32, as torchvision has it: the last bit decides a side that comes out whole.
        views.resize(views.image.astype(np.float32) * (factor * scale.astype(np.float32)))


@dataclass(frozen=True)
class ResizeKeepRatio:
    size: tuple[int, int]
    longest: float  # 0 covers the size, and 1 fits within it

    def apply(self, views: Views, draw: Draw) -> None:
        ratios = views.image / views.sized(self.size)
        ratio = ratios.max(0) * self.longest + ratios.min(0) * (1 - self.longest)
        views.resize(np.rint(views.image / ratio))


@dataclass(frozen=True)
class RandomResizedCrop:
    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]

    def apply(self, views: Views, draw: Draw) -> None:
        crop = self._largest_allowed(views.image)
        at = (views.image - crop) // 2
        pending = np.arange(crop.shape[1])
        low, high = math.log(self.ratio[0]), math.log(self.ratio[1])
        for attempt in range(1, 11):
            image = views.image[:, pending]
            share = self.scale[0] + draw(2 * attempt, pending) * (self.scale[1] - self.scale[0])
            area = image[0] * image[1] * share
            ratio = np.exp(low + draw(2 * attempt + 1, pending) * (high - low))
            size = np.rint(np.sqrt([area * ratio, area / ratio])).astype(np.int64)
            fits = ((size > 0) & (size <= image)).all(0)
            crop[:, pending[fits]] = size[:, fits]
            pending = pending[~fits]
            if not len(pending):
                break
        anywhere = random_corner(views.image - crop, draw)
        anywhere[:, pending] = at[:, pending]
        views.crop_at, views.crop = views.unflipped(anywhere, crop), crop
        views.resize(views.sized(self.size))

    def _largest_allowed(self, image: np.ndarray) -> np.ndarray:
        width, height = image
        narrowest, widest = min(self.ratio), max(self.ratio)
        crop = [
            np.where(width / height > widest, np.rint(height * widest), width),
            np.where(width / height < narrowest, np.rint(width / narrowest), height),
        ]
        return np.array(crop, np.int64).clip(1)


@dataclass(frozen=True)
class CenterCrop:
    size: tuple[int, int]
    rounds_down: bool = False  # or to even, as torchvision does

    def apply(self, views: Views, draw: Draw) -> None:
        size = views.sized(self.size)
        excess = views.out - size
        half = excess // 2 if self.rounds_down else np.rint(excess / 2).astype(np.int64)
        at = np.where(excess >= 0, half, -(-excess // 2))
        views.window_at, views.out = views.unflipped(at, size), size


@dataclass(frozen=True)
class RandomCrop:
    size: tuple[int, int]
    before: tuple[int, int] = (0, 0)  # padding, left and top
    after: tuple[int, int] = (0, 0)
    pad_if_needed: bool = False

    def apply(self, views: Views, draw: Draw) -> None:
        size, before = views.sized(self.size), views.sized(self.before)
        excess = views.out + before + views.sized(self.after) - size
        if self.pad_if_needed:
            before, excess = before + (-excess).clip(0), abs(excess)
        at = random_corner(excess.clip(0), draw) - before
        views.window_at = views.unflipped(at, size)
        views.out, views.too_small = size, (excess < 0).any(0)


@dataclass(frozen=True)
class Pad:
    before: tuple[int, int]
    after: tuple[int, int]

    def apply(self, views: Views, draw: Draw) -> None:
        before = views.sized(self.before)
        size = views.out + before + views.sized(self.after)
        views.window_at, views.out = views.unflipped(-before, size), size


def random_corner(excess: np.ndarray, draw: Draw) -> np.ndarray:
    return (np.stack([draw(0, _ALL), draw(1, _ALL)]) * (excess + 1)).astype(np.int64)


class Framing(Protocol):
    def apply(self, views: Views, draw: Draw) -> None: ...
