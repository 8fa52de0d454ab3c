"""What is known of a sample before it is read: all that filter, define and the like may see."""

import functools
import operator
from collections.abc import Callable, Iterator, KeysView
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsload.columns.index_cells import field_names, media_cells
from wdsload.columns.join.added_fields import joined_rows
from wdsload.dataset.dataset import Rows
from wdsload.errors import UsageError
from wdsload.plan.selection import Resolved
from wdsload.spec.definition import Definition

if TYPE_CHECKING:
    from wdsload.columns.catalog import Catalog

_ROWS_AT_ONCE = 2**16
_ABSENT = object()


class Metadata(dict[str, Any]):
    """Read it as `metadata.width` or `metadata["width"]`.

    `width`, `height` (both upright) and `frames` are those of the sample's first image or video,
    or 0 if it has none. `fields` names the fields present; `variant` comes from `expand`. Any other
    column is read when it is first asked for. A name that is no column is refused, also by `get`.
    """

    __slots__ = ("_neighbours", "_row")
    _neighbours: "_Neighbours"
    _row: int
    # Python reaches __getattr__ only by way of an exception, which is slow.
    key, width, height, frames, fields = (
        property(operator.itemgetter(name))
        for name in ("key", "width", "height", "frames", "fields")
    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __missing__(self, name: str) -> Any:
        if (values := self._neighbours.values(name)) is None:
            raise KeyError(self._neighbours.unknown(name))
        return values[self._row]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self.get(str(name), _ABSENT) is not _ABSENT

    def get(self, name: str, default: Any = None) -> Any:
        """A null in a column counts as absent, so that the default serves such samples."""
        if super().__contains__(name):
            return self[name]
        values = self._neighbours.values(name)
        return default if values is None or values[self._row] is None else values[self._row]

    def pop(self, name: str, *default: Any) -> Any:
        if super().__contains__(name):
            return super().pop(name)
        return self.get(name, *default) if default else self[name]

    def setdefault(self, name: str, default: Any = None) -> Any:
        self[name] = self.get(name, default)
        return self[name]

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return _Names(self)

    def copy(self) -> "Metadata":
        twin = Metadata(self)
        twin._neighbours, twin._row = self._neighbours, self._row
        return twin

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


class _Names(KeysView[str]):
    """Unlike a dict's own view, it asks the metadata whether a name is there."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._metadata = metadata

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._metadata)


class _Catalogs:
    """The columns of a definition, for one call of a method."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.refusal: str | None = None  # once a name is asked for that no branch has
        self._made: dict[int, Catalog] = {}

    def catalog(self, branch: int) -> "Catalog":
        from wdsload.columns.catalog import Catalog

        if branch not in self._made:
            self._made[branch] = Catalog(self.definition.branches[branch])
        return self._made[branch]

    def values(self, branch: int, name: str, numbers: np.ndarray) -> list[Any] | None:
        if (column := self.catalog(branch).find(str(name))) is not None:
            return column.values(numbers)
        if not any(self.catalog(at).find(str(name)) for at in range(len(self.definition.branches))):
            self.refusal = self.catalog(branch).unknown(str(name))
        return None


class _Neighbours:
    """Some samples of one branch. A column is read for all of them at once."""

    def __init__(self, catalogs: _Catalogs, branch: int, numbers: np.ndarray) -> None:
        self._catalogs, self._branch, self._numbers = catalogs, branch, numbers
        self._values: dict[str, list[Any] | None] = {}
        self.unknown = functools.cache(lambda name: catalogs.catalog(branch).unknown(str(name)))

    def values(self, name: str) -> list[Any] | None:
        if name not in self._values:
            self._values[name] = self._catalogs.values(self._branch, name, self._numbers)
        return self._values[name]


def apply_to_metadata(
    definition: Definition, fn: Callable[[Metadata], Any], has_variant: bool = True
) -> Iterator[Any]:
    """`fn` of each entry, in stored order."""
    selection, catalogs = definition.selection, _Catalogs(definition)
    for first in range(0, selection.count, _ROWS_AT_ONCE):
        entries = np.arange(first, min(first + _ROWS_AT_ONCE, selection.count))
        found = selection.resolve(entries, 0)
        branches = {at: _described(catalogs, found, at) for at in np.unique(found.branch).tolist()}
        for branch in found.branch.tolist():
            metadata = next(branches[branch])
            key = metadata["key"]
            if not has_variant:
                del metadata["variant"]
            try:
                result = fn(metadata)
            except Exception as error:
                error.add_note(f"Raised on the metadata of sample {key!r}.")
                raise
            if catalogs.refusal:
                raise UsageError(
                    f"{catalogs.refusal} Your function asks for it, so it would treat every sample "
                    "alike. Correct the name, join the table that has it, or leave it out. To "
                    'test for a field, write "txt" in metadata.fields.'
                )
            yield result


def _described(catalogs: _Catalogs, found: Resolved, branch: int) -> Iterator[Metadata]:
    own = np.flatnonzero(found.branch == branch)
    neighbours = _Neighbours(catalogs, branch, found.number[own])
    rows = joined_rows(catalogs.definition.branches[branch], found.number[own])
    wrapped = [None] * len(own) if found.variant is None else found.variant[own].tolist()
    values = zip(range(len(own)), *_columns(rows), wrapped, strict=True)
    for row, key, width, height, frames, fields, variant in values:
        metadata = Metadata(
            key=key,
            width=width,
            height=height,
            frames=frames,
            fields=fields,
            variant=variant and variant[0],
        )
        metadata._neighbours, metadata._row = neighbours, row
        yield metadata


def _columns(rows: Rows) -> list[list[Any]]:
    media = media_cells(rows.cells, rows.fields)
    names, which = field_names(rows.cells, rows.fields)
    sizes = [media[name].tolist() for name in ("width", "height", "frames")]
    return [rows.key_list(), *sizes, [names[at] for at in which.tolist()]]
