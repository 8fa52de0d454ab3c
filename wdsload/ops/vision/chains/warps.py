"""Rotations, shears and shifts, as the matrices from output to input that Pillow takes."""

from dataclasses import dataclass

import numpy as np

from wdsload import native
from wdsload.native import Edit
from wdsload.ops.vision.chains.drawing import Colour, Dice, Drawing, between
from wdsload.ops.vision.chains.steps import Bounds


@dataclass(frozen=True)
class Sampling:
    """How a warp reads its input."""

    kind: Edit  # AFFINE for a PIL image, TENSOR_AFFINE for a tensor
    filters: tuple[str, ...]  # each image takes one of them
    fill: Colour

    def add(
        self, drawing: Drawing, dice: Dice, matrix: np.ndarray, size: np.ndarray | None = None
    ) -> None:
        """`matrix` is [2, 3, rows]; `size` is the new one."""
        filters = np.array([native.FILTERS.index(name) for name in self.filters])
        chosen = filters[(dice(0) * len(filters)).astype(int)] if len(filters) > 1 else filters[0]
        grown = () if size is None else size
        numbers = matrix.reshape(6, -1)
        drawing.edits.add(self.kind, *numbers, chosen, *self.fill, *grown, rows=dice.rows)


def rotation(degrees: np.ndarray) -> np.ndarray:
    """[2, 2, n], anticlockwise. Rounded, so that a quarter turn moves whole pixels."""
    angle = -np.radians(degrees % 360)
    cos, sin = np.round([np.cos(angle), np.sin(angle)], 15)
    return np.array([[cos, sin], [-sin, cos]])


def about(linear: np.ndarray, centre: np.ndarray, shift: np.ndarray | float = 0) -> np.ndarray:
    """The matrix that takes `centre` to `centre + shift`."""
    offset = (linear * -(centre + shift)).sum(1) + centre
    return np.concatenate([linear, offset[:, None]], axis=1)


def _centre(given: Bounds | None, size: np.ndarray) -> np.ndarray:
    return size / 2 if given is None else np.broadcast_to(np.array(given)[:, None], size.shape)


@dataclass(frozen=True)
class Rotate:
    sampling: Sampling
    degrees: Bounds
    centre: Bounds | None
    expands: bool

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        size, linear = drawing.size[:, dice.rows], rotation(between(self.degrees, dice(1)))
        matrix, grown = about(linear, _centre(self.centre, size)), None
        if self.expands:
            corners = size * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])[:, None, :, None]
            places = (linear * corners).sum(2) + matrix[:, 2]
            grown = (np.ceil(places.max(0)) - np.floor(places.min(0))).astype(np.int64)
            turned = np.abs(linear[0, 0]) == 0  # Pillow transposes for a quarter turn
            if self.centre is None:
                grown[:, turned] = size[::-1, turned]
            matrix[:, 2] += (linear * (size - grown) / 2).sum(1)
            drawing.resize(dice.rows, grown)
        self.sampling.add(drawing, dice, matrix, grown)


@dataclass(frozen=True)
class Affine:
    """A shear, then a clockwise rotation, a scaling and a shift by whole pixels."""

    sampling: Sampling
    degrees: Bounds
    reach: Bounds  # of the shift, as shares of the width and height
    scale: Bounds
    shear_x: Bounds
    shear_y: Bounds
    centre: Bounds | None

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        size, numbers = drawing.size[:, dice.rows], dice.many(6)
        angles = map(between, (self.degrees, self.shear_x, self.shear_y), numbers[:3])
        turn, across, down = np.radians(list(angles))
        slope_x, slope_y = np.tan(across), np.tan(down)
        unshear = np.array([[1 + slope_x * slope_y, slope_x], [slope_y, np.ones(len(dice))]])
        unturn = np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]])
        linear = np.einsum("ijn,jkn->ikn", unshear, unturn) / between(self.scale, numbers[3])
        shift = np.rint((2 * numbers[4:] - 1) * np.array(self.reach)[:, None] * size)
        self.sampling.add(drawing, dice, about(linear, _centre(self.centre, size), shift))
