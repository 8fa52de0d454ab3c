"""Which column a name means: a built-in one, a joined one, or a stored field, in that order."""

from collections.abc import Iterator

from wdsload.common.arguments import choices
from wdsload.errors import UsageError
from wdsload.shards.probe import JSON_TYPES, field_type
from wdsload.spec.definition import Branch
from wdsload.table import stored
from wdsload.table.builtin import BUILT_IN, BuiltInColumn
from wdsload.table.column import TableColumn
from wdsload.table.fetching import Damage
from wdsload.table.stored import FieldColumn, PathColumn

_LISTED_SHARDS = 3


class Catalog:
    """The columns of one branch. Looking a name up reads as little as it can."""

    def __init__(self, branch: Branch) -> None:
        self.dataset = branch.indexed("A column")
        self._damage = Damage(self.dataset, skips=branch.max_bad_share is not None)
        self._found: dict[str, TableColumn | None] = {}

    def __getitem__(self, name: str) -> TableColumn:
        if not isinstance(name, str):
            raise UsageError(f'A column is named by a string, such as "cls", not by {name!r}.')
        if (column := self.find(name)) is None:
            raise UsageError(self.unknown(name))
        return column

    def find(self, name: str) -> TableColumn | None:
        """As in SQL, letter case matters only where two names differ in nothing else."""
        if name not in self._found:
            alike = (each for each in self.names() if each.lower() == name.lower() != "")
            spellings = dict.fromkeys([name, *alike])
            self._found[name] = next(filter(None, map(self._exactly, spellings)), None)
        return self._found[name]

    def names(self) -> list[str]:
        """Without the paths into JSON fields, which only reading can tell."""
        return [*dict.fromkeys([*BUILT_IN, *filter(stored.is_column, self.dataset.fields)])]

    def default_names(self) -> list[str]:
        """Those that need no sample to be read."""
        return ["key", "shard", "index", "width", "height", "frames"]

    def paths(self) -> Iterator[str]:
        shards = stored.spread_shards(self.dataset, _LISTED_SHARDS)
        for field in self.dataset.fields:
            if field_type(field) in JSON_TYPES:
                yield from self._field(field).paths(shards)

    def unknown(self, name: str) -> str:
        if name in self.dataset.fields:
            return (
                f"The field {name!r} is not a column: only fields of text, JSON or whole numbers "
                "are. The column 'fields' tells which samples have it."
            )
        names = [*self.names(), *self.paths()]
        inside = [each for each in names if each.endswith(f".{name}")]
        hint = f"Did you mean {inside[0]!r}?" if inside else choices(name, names)
        is_path = field_type(name.rpartition(".")[0]) in JSON_TYPES
        if is_path and self.dataset.shard_count > stored.SEARCHED_SHARDS:
            hint += f" Paths are looked for in {stored.SEARCHED_SHARDS} of the shards."
        return f"{self.dataset.name} has no column {name!r}. {hint}"

    def _exactly(self, name: str) -> TableColumn | None:
        if name in BUILT_IN:
            return BuiltInColumn(name, self.dataset)
        if name in self.dataset.fields:
            return self._field(name) if stored.is_column(name) else None
        for field in sorted(self.dataset.fields, key=len, reverse=True):
            if field_type(field) in JSON_TYPES and name.lower().startswith(f"{field}."):
                column = PathColumn(self._field(field), name[len(field) + 1 :].split("."))
                return column if column.exists() else None
        return None

    def _field(self, field: str) -> FieldColumn:
        return FieldColumn(field, self.dataset, self._damage)
