"""A crop, resize or flip as a step: within the view where it fits, and else as edits."""

import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.native import Edit
from wdsload.ops.vision.chains import geometry, sequences
from wdsload.ops.vision.chains.drawing import Colour, Dice, Drawing, Move

_FILTER_NUMBER = 100  # past those that a crop's attempts take


@dataclass(frozen=True)
class Frame:
    operation: geometry.Framing
    filters: tuple[str, ...] = ()  # of a resize; each image takes one of them
    fill: Colour = (0, 0, 0)
    padding: str = "constant"

    @property
    def is_flip(self) -> bool:
        return isinstance(self.operation, geometry.Flip)

    def fits_view(self, earlier: list["Frame"]) -> bool:
        """A view has flips anywhere, one resize, and after that one window of one level."""
        others = [frame for frame in earlier if not frame.is_flip]
        if self.is_flip or self.filters:
            return self.is_flip or not others
        is_level = self.padding == "constant" and len(set(self.fill)) == 1
        return is_level and all(frame.filters for frame in others)

    def apply_to_view(self, drawing: Drawing, dice: Dice) -> None:
        self._draw(drawing, drawing.views, dice)
        if self.filters:
            drawing.filters[:] = self._filters(dice)
        elif not self.is_flip:
            drawing.fill = self.fill[0]

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        rows, add = dice.rows, drawing.edits.add
        views = geometry.Views(*drawing.size[:, rows])
        self._draw(drawing, views, dice)
        drawing.moves.append(Move(rows, views))
        if self.is_flip:
            is_flipped = views.flip.any(0)
            add(Edit.FLIP, *views.flip[:, is_flipped], rows=rows[is_flipped])
        elif self.filters:
            if isinstance(self.operation, geometry.RandomResizedCrop | sequences.CropToSequence):
                add(Edit.WINDOW, *views.crop_at, *views.crop, rows=rows)
            add(Edit.RESIZE, *views.out, self._filters(dice), rows=rows)
        else:
            padding = native.PADDINGS.index(self.padding)
            add(Edit.WINDOW, *views.window_at, *views.out, padding, *self.fill, rows=rows)

    def _draw(self, drawing: Drawing, views: geometry.Views, dice: Dice) -> None:
        self.operation.apply(views, dice)
        if isinstance(self.operation, geometry.RandomCrop):
            for at in np.flatnonzero(views.too_small).tolist():
                row = int(dice.rows[at])
                drawing.too_small.setdefault(row, tuple(drawing.size[:, row].tolist()))
        drawing.too_large |= {int(dice.rows[at]): cause for at, cause in views.refused.items()}
        if not self.is_flip:
            drawing.resize(dice.rows, views.out)

    def _filters(self, dice: Dice) -> np.ndarray | int:
        numbers = [native.FILTERS.index(name) for name in self.filters]
        if len(numbers) == 1:
            return numbers[0]
        return np.take(numbers, (dice(_FILTER_NUMBER) * len(numbers)).astype(int))


@dataclass(frozen=True)
class DownFirst:
    """Pillow 13's order of passes, for a view: down first where the height shrinks much more.

    Levels are clipped between the passes, so the order shows at sharp edges, as of print.
    """

    @staticmethod
    @functools.cache
    def is_pillows() -> bool:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 20), np.uint8))
        return image.resize((19, 30)) == image.resize((20, 30)).resize((19, 30))

    def apply(self, drawing: Drawing, dice: Dice) -> None:
        views = drawing.views
        across, down = views.crop - views.resized
        is_due = (across != 0) & (down > np.maximum(2 * across, 0))
        if not len(rows := np.flatnonzero(is_due)):
            return
        width, size = views.resized[0, rows], views.out[:, rows]
        left = views.window_at[0, rows]
        left = np.where(views.flip[0, rows], width - left - size[0], left)
        drawing.edits.add(Edit.RESIZE, width, size[1], drawing.filters[rows], rows=rows)
        is_cut = size[0] < width
        drawing.edits.add(Edit.WINDOW, left[is_cut], 0, *size[:, is_cut], rows=rows[is_cut])
        is_put_off = np.stack([is_due, np.zeros_like(is_due)])
        views.window_at = np.where(is_put_off, 0, views.window_at)
        views.resized = np.where(is_put_off, views.crop, views.resized)
        views.out = np.where(is_put_off, views.crop, views.out)
