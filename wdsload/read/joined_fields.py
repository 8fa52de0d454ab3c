"""What joins add to a feed: the values of attached columns, and fields that lie in other shards."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wdsload.read.local import Arena, ChunkBytes, LocalReader
from wdsload.read.samples import BadSamples, Samples
from wdsload.spec.definition import Branch
from wdsload.spec.stages import Attach

if TYPE_CHECKING:
    from wdsload.columns.column import TableColumn


class Attacher:
    """Looks up the values of all `Attach` stages, so that workers need no storage for them."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._columns = [_attached_columns(branch) for branch in branches]
        self._width = max(map(len, self._columns))

    def values(self, branches: np.ndarray, numbers: np.ndarray) -> np.ndarray | None:
        if not self._width:
            return None
        values = np.empty((len(numbers), self._width), object)
        for branch in np.unique(branches).tolist():
            rows = np.flatnonzero(branches == branch)
            for at, column in enumerate(self._columns[branch]):
                values[rows, at] = np.fromiter(column.values(numbers[rows]), object, len(rows))
        return values


def _attached_columns(branch: Branch) -> list["TableColumn"]:
    columns = []
    for stage in branch.stages:
        if isinstance(stage, Attach):
            from wdsload.columns.catalog import Catalog

            joins, defined = branch.joins[: stage.joins], branch.defined[: stage.defined]
            catalog = Catalog(branch._replace(joins=joins, defined=defined))
            columns += [catalog[name] for name in stage.columns]
    return columns


def branches_to_read(branches: Sequence[Branch]) -> list[Branch]:
    """What readers read from: all the branches, then each one's first partner, and so on."""
    sides = [[branch, *(partner for _, partner in branch.partners)] for branch in branches]
    return [own[min(at, len(own) - 1)] for at in range(max(map(len, sides))) for own in sides]


def field_rows(samples: Samples, rows: np.ndarray, slots: np.ndarray) -> Samples:
    """A row for each of these cells. Its branch counts among the `branches_to_read`."""
    rows, at = rows.ravel(), (rows.reshape(-1, 1), slots.reshape(-1, 1))
    info, fields = samples.info[rows], samples.fields
    if samples.origins is not None:
        origins = samples.origins[at].reshape(-1)
        info["branch"] += origins["source"] * len(fields)
        for name in ("shard", "number"):
            info[name] = np.where(origins["source"] > 0, origins[name], info[name])
        fields *= int(origins["source"].max(initial=0)) + 1
    return Samples(info, samples.keys[rows], samples.cells[at], samples.chosen[at], None, fields)


def read_by_field(
    read: Callable[[Samples, Arena], ChunkBytes],
    samples: Samples,
    fields: Samples,
    arena: Arena,
    branches: Sequence[Branch],
) -> ChunkBytes:
    """`fields` has the cells of `samples` slot by slot, which is how a chunk's bytes lie."""
    try:
        stored = read(fields, arena)
    except BadSamples as error:
        causes = {}
        for row, cause in error.causes.items():
            if (branch := fields.info["branch"][row]) >= len(samples.fields):
                shard = branches[branch].indexed().shard_name(fields.info["shard"][row])
                cause = f"in the joined shard {shard}, {cause}"
            causes[row % len(samples)] = cause
        raise BadSamples(causes) from None
    return ChunkBytes(samples, lambda size: stored.data)


class JoinedLocalReader(LocalReader):
    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        fields = field_rows(samples, *np.indices(samples.cells.T.shape)[::-1])
        return read_by_field(super().read, samples, fields, arena, self._branches)
