"""What a deferred image shows of its origin: a view, then edits."""

from typing import NamedTuple

import numpy as np

from wdsload import native
from wdsload.native import FLIPPED, MIRRORED, Edit
from wdsload.ops.vision.chains.drawing import Drawing

_ZEROS = (0,) * native.EDIT_LENGTH


class Look(NamedTuple):
    view: native.View[int]
    size: tuple[int, int]
    filter: int = native.FILTERS.index("bilinear")
    fill: int = 0
    edits: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def whole(cls, size: tuple[int, int]) -> "Look":
        return cls(native.resized_view(size, size), size)

    @classmethod
    def of_rows(cls, drawing: Drawing) -> list["Look"]:
        views, table = drawing.views.table().tolist(), drawing.edits.table.tolist()
        edits = (tuple(tuple(edit) for edit in row if edit[0]) for row in table)
        rows = zip(views, *drawing.size.tolist(), drawing.filters.tolist(), edits, strict=True)
        return [
            cls(native.View(*view), (width, height), filter, drawing.fill, own)
            for view, width, height, filter, own in rows
        ]

    @property
    def is_whole(self) -> bool:
        return not self.edits and self.view == native.resized_view(self.size, self.size)

    @property
    def is_crop(self) -> bool:
        """Whether it is a box of the origin as it is, apart from flips."""
        view = self.view
        is_kept = view[4:6] == view[6:8] == view[10:12] and view[8:10] == (0, 0)
        return is_kept and not self.edits

    @property
    def edit_table(self) -> np.ndarray | None:
        return np.array([self.edits], float) if self.edits else None

    def edited(self, kind: Edit, *values: float, size: tuple[int, int] | None = None) -> "Look":
        edits = *self.edits, (int(kind), *values, *_ZEROS[1 + len(values) :])
        return Look(self.view, size or self.size, self.filter, self.fill, edits)

    def cropped(self, left: int, top: int, width: int, height: int) -> "Look":
        view, size = self.view, (width, height)
        right, bottom = view.out_w - left - width, view.out_h - top - height
        if self.edits or min(left, top, right, bottom) < 0:
            return self.edited(Edit.WINDOW, left, top, *size, size=size)
        x, y = right if view.flip_x & FLIPPED else left, bottom if view.flip_y & FLIPPED else top
        if self.is_crop:
            parts = (view.crop_x + x, view.crop_y + y, *size, *size, 0, 0)
        else:
            parts = (*view[2:8], view.window_x + x, view.window_y + y)
        return Look(native.View(*view[:2], *parts, *size, *view[12:]), size, self.filter, self.fill)

    def resized(self, size: tuple[int, int], filter: int) -> "Look":
        if size == self.size:
            return self
        if not self.is_crop:
            return self.edited(Edit.RESIZE, *size, filter, size=size)
        flips = (FLIPPED | MIRRORED if flip & FLIPPED else 0 for flip in self.view[12:])
        return Look(native.View(*self.view[:6], *size, 0, 0, *size, *flips), size, filter)

    def flipped(self, across: int, down: int) -> "Look":
        if self.edits:
            return self.edited(Edit.FLIP, across, down)
        flips = self.view.flip_x ^ across * FLIPPED, self.view.flip_y ^ down * FLIPPED
        return Look(native.View(*self.view[:12], *flips), self.size, self.filter, self.fill)
