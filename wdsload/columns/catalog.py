"""Which column a name means: a built-in one, the latest joined or defined, or a stored field."""

import contextlib
import functools
from collections.abc import Iterator

from wdsload.columns import fields as stored
from wdsload.columns.builtin import BUILT_IN, BUILT_IN_NAMES, CELL_COLUMNS, BuiltInColumn
from wdsload.columns.column import TableColumn
from wdsload.columns.defined import DefinedColumn
from wdsload.columns.durations import DurationColumn
from wdsload.columns.entries import EntryColumn
from wdsload.columns.fetching import BadValues
from wdsload.columns.fields import FieldColumn, PathColumn
from wdsload.columns.join.added_columns import JoinedColumn, PartnerColumn
from wdsload.columns.join.in_use import matchers
from wdsload.columns.join.matching import Matcher
from wdsload.columns.join.merging import MergedColumn
from wdsload.columns.join.right_side import PipelineSide
from wdsload.columns.origins import WHY_MISSING, origin_column
from wdsload.columns.sizes import SizesColumn
from wdsload.common.arguments import choices
from wdsload.errors import DataError, StorageError, UsageError
from wdsload.format.media_headers import JSON_TYPES, field_type
from wdsload.spec.definition import Branch, Definition, Join

_LISTED_SHARDS = 3
_JOINED = "joined."  # before a name, means the joined table's column even if a built-in has it


class Catalog:
    """The columns of one branch. Looking a name up reads as little as it can."""

    def __init__(self, branch: Branch) -> None:
        self.dataset = branch.indexed("A column")
        self._damage = BadValues(self.dataset, skips=branch.max_bad_share is not None)
        self._branch = branch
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
            found = self._exactly(name) or self._in_another_case(name)
            self._found[name] = found or origin_column(name.lower(), self.dataset)
        return self._found[name]

    def names(self) -> list[str]:
        """Without the paths into JSON fields, which only reading can tell."""
        fields = filter(stored.is_column, self._branch.fields)
        added = [*self.joined_names(), *self.defined_names()]
        return [*dict.fromkeys([*BUILT_IN_NAMES, *added, *fields, "sizes"])]

    def default_names(self) -> list[str]:
        """Those that need no sample to be read."""
        added = dict.fromkeys([*self.joined_names(False), *self.defined_names()])
        return ["key", "shard", "index", "width", "height", "frames", *added]

    def paths(self) -> Iterator[str]:
        for field in self._branch.fields:
            if field_type(field) in JSON_TYPES:
                documents = self._field(field)[1]
                most = _LISTED_SHARDS if documents.is_local else 1
                yield from documents.paths(stored.spread_shards(documents.dataset, most))

    def unknown(self, name: str) -> str:
        if name in self._branch.fields:
            return (
                f"The field {name!r} is not a column: only fields of text, JSON or whole numbers "
                "are. The column 'fields' tells which samples have it."
            )
        names = self.names()
        with contextlib.suppress(DataError, StorageError, UsageError):  # paths only add to it
            names += (each for each in WHY_MISSING if origin_column(each, self.dataset))
            names += self.paths()
        inside = [each for each in names if each.endswith(f".{name}")]
        hint = f"Did you mean {inside[0]!r}?" if inside else choices(name, names)
        if name in WHY_MISSING:
            hint += f" {WHY_MISSING[name]}"
        is_path = field_type(name.rpartition(".")[0]) in JSON_TYPES
        if is_path and self.dataset.shard_count > stored.SEARCHED_SHARDS:
            hint += f" Paths are looked for in {stored.SEARCHED_SHARDS} of the shards."
        return f"{self.dataset.name} has no column {name!r}. {hint}"

    def joined_names(self, with_hidden: bool = True) -> list[str]:
        names = dict.fromkeys(name for j in self._branch.joins for name in matcher_of(j).names)
        shown = [_JOINED + name if name in BUILT_IN_NAMES else name for name in names]
        return [name for name in shown if with_hidden or name in names]

    def defined_names(self) -> list[str]:
        return [each.name for each in self._branch.defined]

    def _in_another_case(self, name: str) -> TableColumn | None:
        alike = [each for each in self.names() if each.lower() == name.lower()]
        return self._exactly(alike[0]) if alike else None

    def _exactly(self, name: str) -> TableColumn | None:
        if name == "duration":
            return DurationColumn(self.dataset, self._damage)
        if name in BUILT_IN:
            return self._from_index(name)
        defined = {each.name: each for each in self._branch.defined}.get(name)
        later_joins = self._branch.joins[defined.joins if defined else 0 :]
        for matcher in map(matcher_of, reversed(later_joins)):
            for spelt in (name, name.removeprefix(_JOINED)):
                if (path := matcher.path(spelt)) is not None:
                    return JoinedColumn(name, matcher, path)
        if defined:
            return DefinedColumn(defined, self.dataset)
        if name == "sizes":
            return SizesColumn(self._from_index(name))
        for field in sorted(filter(stored.is_column, self._branch.fields), key=len, reverse=True):
            is_path = field_type(field) in JSON_TYPES and name.lower().startswith(f"{field}.")
            if name == field or is_path:
                owner, whole = self._field(field)
                path_column = PathColumn(whole, name[len(field) + 1 :].split("."))
                if is_path and not path_column.exists():
                    return None
                column = path_column if is_path else whole
                return column if owner is None else PartnerColumn(column, matcher_of(owner))
        return None

    def _from_index(self, name: str) -> TableColumn:
        if name in (*CELL_COLUMNS, "sizes") and self._branch.partners:
            return MergedColumn(name, self._branch, partner_matchers(self._branch))
        return BuiltInColumn(name, self.dataset)

    def _field(self, field: str) -> tuple[Join | None, FieldColumn]:
        """The field in the shards that give it, and the join of those if they are not ours."""
        for join, partner in reversed(self._branch.partners):
            if field in partner.fields:
                damage = BadValues(partner.indexed(), self._damage.skips)
                return join, FieldColumn(field, partner.indexed(), damage)
        return None, FieldColumn(field, self.dataset, self._damage)


def entry_column(definition: Definition, name: str) -> EntryColumn:
    columns = [Catalog(branch)[name] for branch in definition.branches]
    return EntryColumn(name, definition.selection, columns)


def matcher_of(join: Join) -> Matcher:
    """What does the work that a join describes. It reads nothing of the other side until asked."""
    if (matcher := matchers.get(join)) is not None:
        return matcher
    catalog, partner = Catalog(join.base), None
    if isinstance(join.other, Definition):
        partner = PipelineSide(join.other, functools.partial(entry_column, join.other))
    ours = [catalog[name] for name, _ in join.on]
    return matchers.setdefault(join, Matcher(join, ours, partner))


def partner_matchers(branch: Branch) -> list[Matcher]:
    return [matcher_of(join) for join, _ in branch.partners]
