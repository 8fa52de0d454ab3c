"""Steps that change colours or erase, and those that hold other steps."""

import math
from dataclasses import dataclass

import numpy as np

from wdsload.native import Edit
from wdsload.ops.vision.chains.drawing import Dice, Drawing, Step, between, normal, weighted

Bounds = tuple[float, float]
_ERASING_ATTEMPTS = 10


@dataclass(frozen=True)
class InOrder:
    steps: tuple[Step, ...] = ()

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        for number, step in enumerate(self.steps):
            step.apply(drawing, dice.inner(number))


@dataclass(frozen=True)
class Sometimes:
    probability: float
    step: Step

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        if len(chosen := dice.inner(0, dice(0) < self.probability)):
            self.step.apply(drawing, chosen)


@dataclass(frozen=True)
class OneOf:
    weights: tuple[float, ...]
    steps: tuple[Step, ...]

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        choices = weighted(np.array(self.weights), dice(0))
        for number in np.unique(choices).tolist():
            self.steps[number].apply(drawing, dice.inner(number, choices == number))


@dataclass(frozen=True)
class InAnyOrder:
    steps: tuple[Step, ...]

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        for choices in dice.many(len(self.steps)).argsort(0):
            for number in np.unique(choices).tolist():
                self.steps[number].apply(drawing, dice.inner(number, choices == number))


@dataclass(frozen=True)
class FixedEdit:
    kind: Edit
    values: tuple[float, ...] = ()

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        drawing.edits.add(self.kind, *self.values, rows=dice.rows)


@dataclass(frozen=True)
class Jitter:
    """Each edit with a value between its bounds, in a random order."""

    kinds: tuple[Edit, ...]
    bounds: tuple[Bounds, ...]

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        count, kinds, bounds = len(self.kinds), np.array(self.kinds), np.array(self.bounds)
        numbers = dice.many(2 * count)
        for chosen, shares in zip(numbers[:count].argsort(0), numbers[count:], strict=True):
            drawing.edits.add(kinds[chosen], between(bounds[chosen].T, shares), rows=dice.rows)


@dataclass(frozen=True)
class Blur:
    size: tuple[int, int]
    sigma: Bounds

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        sigma = between(self.sigma, dice(0))
        drawing.edits.add(Edit.GAUSSIAN_BLUR, *self.size, sigma, sigma, rows=dice.rows)


@dataclass(frozen=True)
class Erase:
    """Boxes that share an area between them. One that does not fit in ten attempts is left out."""

    area: Bounds
    log_ratio: Bounds
    levels: tuple[float, ...] | None  # None: standard normal values
    is_per_pixel: bool = True  # or one such value for each channel
    counts: tuple[int, int] = (1, 1)

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        fewest, most = self.counts
        counts = fewest + (dice(0) * (most - fewest + 1)).astype(int)
        for number in range(counts.max()):
            is_due = counts > number
            self._erase(drawing, dice.inner(number, is_due), counts[is_due])

    def _erase(self, drawing: Drawing, dice: Dice, counts: np.ndarray) -> None:
        size = drawing.size[:, dice.rows]
        numbers = dice.many(2 * _ERASING_ATTEMPTS + 8)
        shares, ratios, rest = np.split(numbers, [_ERASING_ATTEMPTS, 2 * _ERASING_ATTEMPTS])
        area = between(self.area, shares) * size.prod(0) / counts
        ratio = np.exp(between(self.log_ratio, ratios))
        boxes = np.rint(np.sqrt([area / ratio, area * ratio]))
        fits = (boxes < size[:, None]).all(0)
        box = boxes[:, fits.argmax(0), np.arange(len(dice))]
        corner = np.floor(rest[:2] * (size - box + 1))
        kept = fits.any(0) & (box > 0).all(0)
        kind, values = Edit.ERASE, normal(rest[2:5, kept], rest[5:, kept])
        if self.levels is not None:
            finish = drawing.finish
            values = np.resize(np.multiply(self.levels, finish.scale) + finish.bias, 3)
        elif self.is_per_pixel:
            kind, values = Edit.NOISE, np.floor(rest[2:3, kept] * 2**32)
        drawing.edits.add(kind, *corner[:, kept], *box[:, kept], *values, rows=dice.rows[kept])


def logarithms(bounds: Bounds) -> Bounds:
    return math.log(bounds[0]), math.log(bounds[1])
