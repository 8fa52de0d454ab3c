"""How a batch holds images of several sizes: as patches, with arrays that say where those lie."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wdsload.native.patches import WHOLE, Patches

# (each image's rows and columns of patches as [n, 2], the padded length) -> an array of the batch
Note = Callable[[np.ndarray, int], np.ndarray]


@dataclass(frozen=True)
class Layout:
    key: str = "pixel_values"
    notes: tuple[tuple[str, Note], ...] = ()  # the other keys
    patches: Patches = WHOLE
    channels_last: bool = False
    is_flat: bool = True  # whether a patch has one axis
    length: int = 0  # each image's patches are padded with zeros to so many; 0: they lie end to end
    container: type = dict

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, *(key for key, _ in self.notes)

    def grids(self, sizes: np.ndarray) -> np.ndarray:
        """`sizes` is [n, 2]: widths and heights."""
        return sizes[:, ::-1] // self.patches[1::-1]

    def patch_shape(self, channels: int) -> tuple[int, ...]:
        height, width = self.patches.height * self.patches.copies, self.patches.width
        if self.is_flat:
            return (channels * height * width,)
        return (height, width, channels) if self.channels_last else (channels, height, width)


def one_frame_grids(grids: np.ndarray, length: int) -> np.ndarray:
    return np.insert(grids, 0, 1, axis=1)


def plain_grids(grids: np.ndarray, length: int) -> np.ndarray:
    return grids


def is_patch(grids: np.ndarray, length: int) -> np.ndarray:
    return np.arange(length) < grids.prod(1)[:, None]


def attention_mask(grids: np.ndarray, length: int) -> np.ndarray:
    return is_patch(grids, length).astype(np.int32)


def coordinates(grids: np.ndarray, length: int) -> np.ndarray:
    numbers = np.arange(length) * is_patch(grids, length)
    return np.stack(np.divmod(numbers, grids[:, 1:]), -1)


NAFLEX = ("patch_coord", coordinates), ("patch_valid", is_patch)
