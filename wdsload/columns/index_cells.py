"""What the cells of an index say about each sample as a whole."""

import itertools
from collections.abc import Sequence

import numpy as np

from wdsload.format.media_headers import IMAGE_TYPES, field_type


def media_cells(cells: np.ndarray, fields: Sequence[str]) -> np.ndarray:
    """The cell of each sample's first image or video."""
    # "png" is the picture itself, "control.png" something that goes with it.
    preferred = np.array(sorted(range(len(fields)), key=lambda at: "." in fields[at]))
    first = (cells["width"][:, preferred] > 0).argmax(1)
    return cells[np.arange(len(cells)), preferred[first]]


def image_sizes(cells: np.ndarray, fields: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """How many images each sample has, and [width, height] of them all, in stored order."""
    images = cells[:, [at for at, field in enumerate(fields) if field_type(field) in IMAGE_TYPES]]
    is_present = images["size"] >= 0
    found = images[is_present]
    found = found[np.lexsort((found["offset"], is_present.nonzero()[0]))]
    return is_present.sum(1), np.stack([found["width"], found["height"]], 1).astype(np.int64)


def field_names(
    cells: np.ndarray, fields: Sequence[str]
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """The sets of fields that these samples have, and which of them each has."""
    is_present = cells["size"] >= 0
    packed = np.ascontiguousarray(np.packbits(is_present, axis=1))
    patterns = packed.view(f"S{packed.shape[1]}").reshape(-1)
    _, firsts, which = np.unique(patterns, return_index=True, return_inverse=True)
    return [tuple(itertools.compress(fields, is_present[row])) for row in firsts], which
