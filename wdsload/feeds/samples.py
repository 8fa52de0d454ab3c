"""Samples as rows of arrays: where their bytes lie, and what was drawn for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.shards.index import CELL, decode_keys

# One row a sample. Slicing a single array is what keeps the cost per chunk low.
INFO = np.dtype(
    [
        ("entry", "i8"),
        ("seed", "u8"),
        ("branch", "i8"),
        ("number", "i8"),
        ("shard", "i8"),
        ("piece", "i8"),  # the fetched range that holds the sample; -1: read it directly
        ("group", "i4"),
        ("valid", "?"),
    ],
    align=True,
)
VIEW_LENGTH = 14


@dataclass(slots=True)
class Samples:
    info: np.ndarray  # INFO [n]
    keys: np.ndarray  # bytes [n]
    cells: np.ndarray  # CELL [n, slots]; size -1 where a slot is empty
    chosen: np.ndarray  # [n, slots]: which of the slot's fields it is
    views: np.ndarray | None  # [n, slots, VIEW_LENGTH]: crops, for native.render
    variants: np.ndarray | None  # objects [n]
    fields: tuple[tuple[str, ...], ...]  # of each branch's dataset

    def __len__(self) -> int:
        return len(self.info)

    def __getitem__(self, rows: slice | np.ndarray) -> "Samples":
        return Samples(
            self.info[rows],
            self.keys[rows],
            self.cells[rows],
            self.chosen[rows],
            None if self.views is None else self.views[rows],
            None if self.variants is None else self.variants[rows],
            self.fields,
        )

    def key_list(self) -> list[str]:
        return decode_keys(self.keys)

    def key(self, row: int) -> str:
        return self[row : row + 1].key_list()[0]

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where in its shard each sample's wanted bytes start and stop. Both are 0 for none."""
        offsets, sizes = self.cells["offset"], self.cells["size"]
        stops = np.where(sizes >= 0, offsets + sizes, 0).max(1, initial=0)
        starts = np.where(sizes >= 0, offsets, stops[:, None]).min(1, initial=2**62)
        return np.minimum(starts, stops), stops


def scatter(parts: list[tuple[np.ndarray, Samples]], count: int) -> Samples:
    """Put each part at its rows; a later part replaces an earlier one's."""
    members = [part for _, part in parts]
    slots = max(part.cells.shape[1] for part in members)
    has_views = any(part.views is not None for part in members)
    joined = Samples(
        np.empty(count, INFO),
        np.empty(count, f"S{max(part.keys.itemsize for part in members)}"),
        np.zeros((count, slots), CELL),
        np.zeros((count, slots), np.int16),
        np.zeros((count, slots, VIEW_LENGTH), np.int32) if has_views else None,
        np.empty(count, object) if any(part.variants is not None for part in members) else None,
        members[0].fields,
    )
    for rows, part in parts:
        own: Any = rows, slice(part.cells.shape[1])
        joined.info[rows], joined.keys[rows] = part.info, part.keys
        joined.cells["size"][rows] = -1
        joined.cells[own], joined.chosen[own] = part.cells, part.chosen
        if joined.views is not None and part.views is not None:
            joined.views[own] = part.views
        if joined.variants is not None:
            joined.variants[rows] = part.variants
    return joined


class BadSamples(Exception):
    """Rows of a chunk whose data is at fault, each with its cause."""

    def __init__(self, causes: dict[int, str]) -> None:
        super().__init__(causes)
        self.causes = causes


class CodeFailed(Exception):
    """User code raised on a row of a chunk. The engine adds the shard and key."""

    def __init__(self, row: int, stage: str, error: BaseException) -> None:
        super().__init__(row, stage, error)
        self.row, self.stage, self.error = row, stage, error
