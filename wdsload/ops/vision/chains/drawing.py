"""The parameters that a chain's steps draw for many images, apart from any pixel."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from wdsload import native
from wdsload.ops.vision.chains.geometry import Views
from wdsload.plan.hashing import derive, scramble, uniform

Stream = tuple[int | str, ...]
Colour = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class Dice:
    """One step's random numbers, for the rows that it applies to. Each is a hash of its seed."""

    seeds: np.ndarray
    rows: np.ndarray
    stream: Stream

    def __len__(self) -> int:
        return len(self.rows)

    def __call__(self, which: int, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """One float in [0, 1) for each row."""
        return uniform(self.seeds[among], *self.stream, which)

    def many(self, count: int) -> np.ndarray:
        """[count, rows] floats in [0, 1), for about the cost of one."""
        starts = scramble(self.seeds, derive(*self.stream, "many"))
        return uniform(starts + np.arange(count, dtype=np.uint64)[:, None])

    def inner(self, part: int, among: np.ndarray | slice = slice(None)) -> "Dice":
        """Other numbers, for a step within this one."""
        return Dice(self.seeds[among], self.rows[among], (*self.stream, "part", part))


def between(bounds: tuple[float, float] | np.ndarray, shares: np.ndarray) -> np.ndarray:
    return bounds[0] + shares * (bounds[1] - bounds[0])


def normal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Standard normal numbers from two uniform ones each."""
    return np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)


def weighted(weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """An index for each share, each as likely as its weight."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, shares * ends[-1], side="right")


@dataclass(frozen=True)
class Finish:
    """How levels become the values of a result."""

    channels: int = 3
    is_tensor: bool = False
    is_image: bool = False  # a tv_tensors.Image, which later v2 transforms treat differently
    dtype: str = "uint8"
    scale: tuple[float, ...] = (1.0,)  # floats are `level * scale + bias`
    bias: tuple[float, ...] = (0.0,)

    def normalised(self, mean: np.ndarray, std: np.ndarray) -> "Finish":
        both = np.broadcast_arrays(self.scale / std, (self.bias - mean) / std)
        return replace(self, scale=tuple(both[0].tolist()), bias=tuple(both[1].tolist()))


@dataclass(frozen=True, slots=True)
class Move:
    """What one crop, resize or flip did to some rows."""

    rows: np.ndarray
    views: Views  # of those rows


class Drawing:
    """What the kernel is to do with each image: a view, then a list of edits."""

    def __init__(self, sizes: np.ndarray, finish: Finish) -> None:
        """`sizes` is [2, n]: widths, then heights."""
        self.finish = finish
        self.views = Views(*sizes)
        self.filters = np.full(sizes.shape[1], native.FILTERS.index("bilinear"), np.int32)
        self.fill = 0
        self.edits = native.Edits(sizes.shape[1])
        self.size = self.views.out.copy()  # after the steps so far
        self.moves: list[Move] = []  # those that are not in the view
        self.too_small: dict[int, tuple[int, int]] = {}  # row -> its size before a larger crop
        self.too_large: dict[int, str] = {}  # row -> which limit it passes

    def resize(self, rows: np.ndarray, size: np.ndarray) -> None:
        self.size[:, rows] = size
        for at in np.flatnonzero(size.prod(0, dtype=float) > native.MAX_PIXELS).tolist():
            cause = "resized to {}x{} it would pass {:,} pixels"
            self.too_large.setdefault(int(rows[at]), cause.format(*size[:, at], native.MAX_PIXELS))

    def shown(self) -> tuple[np.ndarray, np.ndarray]:
        """The stored image's coordinates of each result's first and last corner, [2, n] each."""
        start, pitch = np.zeros(self.size.shape), np.ones(self.size.shape)
        for move in Move(np.arange(self.size.shape[1]), self.views), *self.moves:
            rows, views = move.rows, move.views
            step = views.crop / views.resized
            corner = views.crop_at + (views.window_at + views.flip * views.out) * step
            start[:, rows] += corner * pitch[:, rows]
            pitch[:, rows] *= np.where(views.flip, -step, step)
        return start, start + self.size * pitch


class Step(Protocol):
    def apply(self, drawing: Drawing, dice: Dice) -> None:
        """Draw the parameters of `dice.rows`, and add their edits."""
