"""What the index knows of a sample: all that filter, expand and bucket may see."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsload.common.arguments import choices
from wdsload.shards.dataset import Rows
from wdsload.spec.definition import Definition

_NAMES = "key", "width", "height", "frames", "fields", "variant"
_ROWS_AT_ONCE = 2**16


class Metadata(dict[str, Any]):
    """Read it as `metadata.width` or `metadata["width"]`.

    `width`, `height` (both upright) and `frames` are those of the sample's first image or video,
    or 0 if it has none. `fields` names the fields present; `variant` comes from `expand`.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(_unknown(name))

    def __missing__(self, name: str) -> Any:
        raise KeyError(_unknown(name))


def _unknown(name: str) -> str:
    return f"The index has no {name!r}; it holds no field's content. {choices(name, _NAMES)}"


def apply_to_metadata(definition: Definition, fn: Callable[[Metadata], Any]) -> Iterator[Any]:
    """`fn` of each entry, in stored order. Only indexes are read."""
    selection = definition.selection
    for first in range(0, selection.count, _ROWS_AT_ONCE):
        entries = np.arange(first, min(first + _ROWS_AT_ONCE, selection.count))
        found = selection.resolve(entries, 0)
        described: list[Any] = [None] * len(entries)
        for branch in np.unique(found.branch).tolist():
            own = np.flatnonzero(found.branch == branch)
            rows = definition.branches[branch].indexed().rows(found.number[own])
            wrapped = [None] * len(own) if found.variant is None else found.variant[own].tolist()
            variants = [each and each[0] for each in wrapped]
            for at, row in zip(
                own.tolist(), zip(*_columns(rows), variants, strict=True), strict=True
            ):
                described[at] = row
        for row in described:
            try:
                yield fn(Metadata(zip(_NAMES, row, strict=True)))
            except Exception as error:
                error.add_note(f"Raised on the metadata of sample {row[0]!r}.")
                raise


def _columns(rows: Rows) -> list[list[Any]]:
    # "png" is the picture itself, "control.png" something that goes with it.
    preferred = sorted(range(len(rows.fields)), key=lambda at: "." in rows.fields[at])
    cells = rows.cells[:, preferred]
    media = cells[np.arange(len(rows)), (cells["width"] > 0).argmax(1)]
    patterns, which = np.unique(rows.cells["size"] >= 0, axis=0, return_inverse=True)
    names = [tuple(rows.fields[at] for at in np.flatnonzero(pattern)) for pattern in patterns]
    sizes = [media[name].tolist() for name in ("width", "height", "frames")]
    return [rows.key_list(), *sizes, [names[at] for at in which.reshape(-1).tolist()]]
