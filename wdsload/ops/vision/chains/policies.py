"""RandAugment and its kin: each image gets a few entries of a menu, whatever the menu's length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wdsload.native import Edit
from wdsload.ops.vision.chains.drawing import Dice, Drawing, normal
from wdsload.ops.vision.chains.warps import Sampling, about, rotation

# An entry does one of these, or an Edit of one value. The last two shift by a share of the size.
ROTATE, SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, SLIDE_X, SLIDE_Y = range(-1, -8, -1)
_SOLARIZE_ADD_BELOW = 128
_MOST_SIZES_KEPT = 4096


class Binned(NamedTuple):
    """torchvision's entry: its value comes from a table of magnitudes."""

    kind: int
    probability: float
    name: int  # its row of the table
    bin: int  # its column; -1 for any
    is_signed: bool
    base: float


class Scaled(NamedTuple):
    """timm's entry: `base + gain * magnitude`, within `least` and `most`."""

    kind: int
    probability: float
    magnitude: float  # from 0 to `top`, where 1 is the nominal strength
    deviation: float  # infinite: anywhere up to the magnitude
    top: float
    base: float = 0
    gain: float = 0
    is_signed: bool = False
    is_whole: bool = False
    least: float = -np.inf
    most: float = np.inf


@dataclass(frozen=True)
class BinnedMenu:
    entries: np.ndarray  # [field of Binned, entry]
    tabulate: Callable[[int, int], np.ndarray]  # width, height -> [name, bin]
    _tables: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)

    def values(self, chosen: np.ndarray, size: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        entry = Binned(*self.entries[:, chosen])
        sizes = list(zip(*size.tolist(), strict=True))
        tables: Mapping[tuple[int, int], np.ndarray] = {s: self._table(s) for s in set(sizes)}
        count = tables[sizes[0]].shape[1]
        bins = np.where(entry.bin < 0, numbers[0] * count, entry.bin).astype(int).tolist()
        names = np.asarray(entry.name, int).tolist()
        found = [tables[s][name, at] for s, name, at in zip(sizes, names, bins, strict=True)]
        return entry.base + np.where(entry.is_signed * numbers[1] >= 0.5, -1, 1) * found

    def _table(self, size: tuple[int, int]) -> np.ndarray:
        if (table := self._tables.get(size)) is None:
            table = self.tabulate(*size)
            if len(self._tables) < _MOST_SIZES_KEPT:
                self._tables[size] = table
        return table


@dataclass(frozen=True)
class ScaledMenu:
    entries: np.ndarray  # [field of Scaled, entry]

    def values(self, chosen: np.ndarray, size: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        entry = Scaled(*self.entries[:, chosen])
        is_uniform = np.isinf(entry.deviation)
        noise = np.where(is_uniform, 0, entry.deviation) * normal(numbers[0], numbers[2])
        magnitude = np.where(is_uniform, entry.magnitude * numbers[0], entry.magnitude + noise)
        change = entry.gain * magnitude.clip(0, entry.top)
        change = np.where(entry.is_whole, np.trunc(change), change)
        change = np.where(entry.is_signed * numbers[1] >= 0.5, -change, change)
        return (entry.base + change).clip(entry.least, entry.most)


@dataclass(frozen=True)
class AugmentPolicy:
    """`layers` entries in a row: any, one of `sequences`, or distinct ones by `weights`."""

    menu: BinnedMenu | ScaledMenu
    sampling: Sampling
    layers: int
    sequences: np.ndarray | None = None  # [sequence, layer]
    weights: np.ndarray | None = None

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        size = drawing.size[:, dice.rows]
        numbers = dice.inner(-1).many(4 * self.layers).reshape(self.layers, 4, len(dice))
        for layer, (chosen, own) in enumerate(zip(self._choose(dice), numbers, strict=True)):
            kinds, probabilities = self.menu.entries[:2, chosen]
            kinds = np.where(own[3] < probabilities, kinds, Edit.NONE)
            values = self.menu.values(chosen, size, own)
            colours, warps = kinds > 0, (kinds < 0) & (values != 0)
            rows = dice.rows[colours]
            second = (kinds[colours] == Edit.SOLARIZE_ADD) * _SOLARIZE_ADD_BELOW
            drawing.edits.add(kinds[colours], values[colours], second, rows=rows)
            if warps.any():
                matrix = _matrix(kinds[warps], values[warps], size[:, warps])
                self.sampling.add(drawing, dice.inner(layer, warps), matrix)

    def _choose(self, dice: Dice) -> np.ndarray:
        """[layer, row] of entries."""
        count = self.menu.entries.shape[1]
        if self.sequences is not None:
            return self.sequences[(dice(0) * len(self.sequences)).astype(int)].T
        if self.weights is None:
            return (dice.many(self.layers) * count).astype(int)
        with np.errstate(divide="ignore"):  # a race: the first to arrive are drawn in turn
            waits = -np.log1p(-dice.many(count)) / self.weights[:, None]
        return waits.argsort(0)[: self.layers]


def _matrix(kinds: np.ndarray, values: np.ndarray, size: np.ndarray) -> np.ndarray:
    def of(kind: int) -> np.ndarray:
        return values * (kinds == kind)

    matrix = about(rotation(of(ROTATE)), size / 2)
    matrix[0, 1] += of(SHEAR_X)
    matrix[1, 0] += of(SHEAR_Y)
    matrix[0, 2] += of(SHIFT_X) + of(SLIDE_X) * size[0]
    matrix[1, 2] += of(SHIFT_Y) + of(SLIDE_Y) * size[1]
    return matrix
