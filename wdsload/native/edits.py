"""What is done to an image after its view, as a table that the kernel reads."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from wdsload.errors import UsageError

EDIT_LENGTH = 13  # the kind, and up to twelve values
# In the order of the kernel's Padding.
PADDINGS = ("constant", "edge", "reflect", "symmetric")


class Edit(IntEnum):
    """An operation on 8-bit levels, in the kernel's order. Its values are in the comment.

    The arithmetic is the installed Pillow's. Where torchvision's on tensors differs, that has a
    kind of its own. A filter or a padding is its place in FILTERS or PADDINGS.
    """

    NONE = 0
    BRIGHTNESS = 1  # factor
    CONTRAST = 2  # factor
    SOLARIZE = 3  # threshold: levels from it on are inverted
    SOLARIZE_ADD = 4  # amount, threshold: levels below it gain the amount
    POSTERIZE = 5  # bits kept
    INVERT = 6
    AUTOCONTRAST = 7
    EQUALIZE = 8
    SATURATION = 9  # factor
    HUE = 10  # turns, from -0.5 to 0.5
    TENSOR_HUE = 11  # turns
    GREY = 12
    SHARPNESS = 13  # factor
    GAUSSIAN_BLUR = 14  # odd kernel width and height, sigma across and down; as torchvision's
    PILLOW_BLUR = 15  # radius, as ImageFilter.GaussianBlur's
    # Six numbers from output to input as Image.transform takes them, a filter (nearest, bilinear
    # or bicubic), the fill's red, green and blue, and a new width and height or zeros.
    AFFINE = 16
    TENSOR_AFFINE = 17  # the same, without bicubic; a red of -1 stands for fill=None
    WINDOW = 18  # left, top, width, height, padding, red, green, blue: crops, pads or both
    FLIP = 19  # across, down
    RESIZE = 20  # width, height, filter
    # ERASE and NOISE come after all others wherever they stand, and write values, not levels.
    ERASE = 21  # left, top, width, height, and a value for each channel
    NOISE = 22  # left, top, width, height, a seed below 2**32: standard normal values
    TENSOR_CONTRAST = 23  # factor
    TENSOR_SATURATION = 24  # factor
    TENSOR_BRIGHTNESS = 25  # factor
    TENSOR_SHARPNESS = 26  # factor


class Edits:
    """Collects a list of edits for each of many images, without a loop over the images.

    Image i's list is `table[i]`, in the order added, followed by Edit.NONE.
    """

    def __init__(self, count: int) -> None:
        self._table = np.zeros((count, 8, EDIT_LENGTH))
        self._lengths = np.zeros(count, np.intp)
        self._rows = np.arange(count)

    def add(self, kind: ArrayLike, *values: ArrayLike, rows: np.ndarray | None = None) -> None:
        """Append an edit to each of `rows`: distinct numbers, a mask, or None for all.

        The kind and each value is one number, or an array with one for each of those rows.
        """
        if len(values) >= EDIT_LENGTH:
            raise UsageError(f"An edit has at most {EDIT_LENGTH - 1} values, not {len(values)}.")
        rows = self._rows if rows is None else self._rows[rows]
        places = self._lengths[rows]
        if places.max(initial=0) == self._table.shape[1]:
            self._table = np.concatenate([self._table, np.zeros_like(self._table)], axis=1)
        added = np.zeros((len(rows), EDIT_LENGTH))
        for column, value in enumerate((kind, *values)):
            added[:, column] = value
        self._table[rows, places] = added
        self._lengths[rows] = places + 1

    @property
    def table(self) -> np.ndarray:
        """float64 [images, edits, EDIT_LENGTH], which is what rendering takes."""
        return np.ascontiguousarray(self._table[:, : self._lengths.max(initial=0)])
