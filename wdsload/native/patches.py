"""How an image is cut into patches."""

from typing import NamedTuple

import numpy as np

_MOST_PIXELS = 2**24  # of a patch with its copies


class Patches(NamedTuple):
    """They come row by row. Each is written as an image of its own, planar or not."""

    width: int
    height: int
    merge: int = 1  # squares of so many a side come row by row, and their patches stay together
    copies: int = 1  # how often a patch is repeated below itself, for a model that takes frames

    def fit(self, width: int, height: int, room: int) -> bool:
        """Whether an image of this size is cut without a rest, into at most `room` pixels."""
        if not self.width:
            return width * height <= room
        if min(self) < 1 or self.width * self.height * self.copies > _MOST_PIXELS:
            return False
        has_rest = width % (self.width * self.merge) or height % (self.height * self.merge)
        return not has_rest and width * height * self.copies <= room

    def cut(self, image: np.ndarray) -> np.ndarray:
        """[patches, height, width, channels] of an HWC image: the kernel's result, in numpy."""
        if not self.width:
            return image[None]
        width, height, merge, copies = self
        rows, channels = len(image) // height // merge, image.shape[2]
        squares = image.reshape(rows, merge, height, -1, merge, width, channels)
        patches = squares.transpose(0, 3, 1, 4, 2, 5, 6).reshape(-1, height, width, channels)
        return np.tile(patches, (1, copies, 1, 1))


WHOLE = Patches(0, 0)
