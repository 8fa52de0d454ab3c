"""Samples as rows of arrays: which they are, and where their bytes lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsload.format.index import CELL, decode_keys
from wdsload.spec.stages import Slot

# One row a sample. Slicing a single array is what keeps the cost per chunk low.
INFO = np.dtype(
    [
        ("entry", "i8"),
        ("epoch", "i8"),  # counted from the pass's first; in a blend, the source's round
        ("seed", "u8"),
        ("branch", "i8"),
        ("number", "i8"),
        ("shard", "i8"),
        ("piece", "i8"),  # the fetched range that holds the sample; -1: read it directly
        ("bucket", "i4"),
        ("part", "i4", 3),  # in a pack: the start and stop of its part, and its whole length
        ("valid", "?"),
        ("continues", "?"),  # the pack of the row before
        ("excluded", "?"),  # so it has no bytes, and must be replaced
    ],
    align=True,
)


@dataclass(slots=True)
class Samples:
    """Consecutive rows of a rank's steps. Every array has a row for each."""

    info: np.ndarray  # INFO [n]
    keys: np.ndarray  # bytes [n]
    cells: np.ndarray  # CELL [n, slots]; size -1 where a slot is empty
    chosen: np.ndarray  # [n, slots]: which of its branch's fields fills the slot
    variants: np.ndarray | None  # objects [n]
    fields: tuple[tuple[str, ...], ...]  # of each branch
    attached: np.ndarray | None = None  # objects [n, values of the branch's Attach stages]
    origins: np.ndarray | None = None  # partners.ORIGIN [n, slots], if other shards are joined

    def __len__(self) -> int:
        return len(self.info)

    def __getitem__(self, rows: slice | np.ndarray) -> "Samples":
        return Samples(
            self.info[rows],
            self.keys[rows],
            self.cells[rows],
            self.chosen[rows],
            None if self.variants is None else self.variants[rows],
            self.fields,
            None if self.attached is None else self.attached[rows],
            None if self.origins is None else self.origins[rows],
        )

    def key_list(self) -> list[str]:
        return decode_keys(self.keys)

    def key(self, row: int) -> str:
        return self[row : row + 1].key_list()[0]

    def field(self, row: int, slot: int) -> str:
        return self.fields[self.info["branch"][row]][self.chosen[row, slot]]

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where in its shard each sample's wanted bytes start and stop. Both are 0 for none."""
        offsets, sizes = self.cells["offset"], self.cells["size"]
        stops = np.where(sizes >= 0, offsets + sizes, 0).max(1, initial=0)
        starts = np.where(sizes >= 0, offsets, stops[:, None]).min(1, initial=2**62)
        return np.minimum(starts, stops), stops


class Window(NamedTuple):
    """Consecutive steps."""

    samples: Samples
    sizes: list[int]  # the rows of each step


def fill_slots(
    slots: Sequence[Slot], fields: tuple[str, ...], cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From one cell per field, each slot's cell and which field that is."""
    # numpy moves plain bytes several times faster than records.
    raw = np.ascontiguousarray(cells).view(f"V{CELL.itemsize}")
    picked = np.zeros((len(cells), len(slots)), CELL)
    picked["size"] = -1
    chosen = np.zeros(picked.shape, np.int16)
    for at, slot in enumerate(slots):
        places = [fields.index(field) for field in slot.fields if field in fields]
        for place in reversed(places):
            rows = slice(None) if place == places[-1] else cells["size"][:, place] >= 0
            picked.view(raw.dtype)[rows, at] = raw[rows, place]
            chosen[rows, at] = place
    return picked, chosen


def scatter(parts: list[tuple[np.ndarray, Samples]], count: int) -> Samples:
    """Put each part at its rows; a later part replaces an earlier one's."""
    members = [part for _, part in parts]
    slots = max(part.cells.shape[1] for part in members)
    joined = Samples(
        np.empty(count, INFO),
        np.empty(count, f"S{max(part.keys.itemsize for part in members)}"),
        np.zeros((count, slots), CELL),
        np.zeros((count, slots), np.int16),
        np.empty(count, object) if any(part.variants is not None for part in members) else None,
        members[0].fields,
        _scattered([(rows, part.attached) for rows, part in parts], count),
        _scattered([(rows, part.origins) for rows, part in parts], count, slots),
    )
    for rows, part in parts:
        own = rows, slice(part.cells.shape[1])
        joined.info[rows], joined.keys[rows] = part.info, part.keys
        joined.cells["size"][rows] = -1
        joined.cells[own], joined.chosen[own] = part.cells, part.chosen
        if joined.variants is not None:
            joined.variants[rows] = part.variants
    return joined


def _scattered(
    parts: list[tuple[np.ndarray, np.ndarray | None]], count: int, width: int = 0
) -> np.ndarray | None:
    present = [part for _, part in parts if part is not None]
    if not present:
        return None
    joined = np.zeros((count, max(width, *(part.shape[1] for part in present))), present[0].dtype)
    for rows, part in parts:
        joined[rows] = np.zeros(1, joined.dtype)
        if part is not None:
            joined[rows, : part.shape[1]] = part
    return joined


class SampleFault(NamedTuple):
    """A bad sample, and what is wrong with it."""

    shard: str
    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.shard}, sample {self.key!r}: {self.reason}."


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
