"""Group a tar's members into samples as webdataset does, but never lose a field in silence."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from wdsload.errors import Advice, DataError, UsageError
from wdsload.format.index import MAX_FIELDS, FieldLimitError
from wdsload.format.manifest import Split
from wdsload.format.tar.members import Corrupt, Kind, Member, MemberReader, TarDamage
from wdsload.format.tar.names import split_name

log = logging.getLogger("wdsload")

Value = TypeVar("Value")
Result = TypeVar("Result")

SKIP_ADVICE = Advice("Replace the shard, or use {} to keep its good samples.", "on_error", "skip")
LAST_DOT_ADVICE = Advice("If the keys have dots, use {}.", "group", "last_dot")
_WHOLE = "Open it with index=True, which reads it whole, or make it with --sort=name."


def check_on_error(on_error: object) -> None:
    if on_error not in ("raise", "skip"):
        raise UsageError(f'on_error is "raise" or "skip", not {on_error!r}.')


class Grouper(Generic[Value]):
    """Iterate for each run of members with one key: its sample's number, the key and the fields.

    A key that comes again with other fields continues its sample, and one that comes again with
    the same fields starts a new one. Without `joins`, the former is an error.

    `load(member, field)` gives a field's value, or None for a hard link that it cannot follow.
    It also sees files outside any sample (with no field), since links may lead to them.
    With `skip`, whatever is doubtful is left out and `loss` describes it.
    """

    def __init__(
        self,
        reader: MemberReader,
        name: str,
        load: Callable[[Member, str | None], Value | None],
        *,
        skip: bool,
        group: str | None,
        joins: bool,
    ) -> None:
        self.joined: set[str] = set()  # keys whose fields lie apart
        self.withdrawn: set[str] = set()  # keys that proved bad after they were yielded
        self._reader, self._name, self._load, self._skip = reader, name, load, skip
        self._group, self._joins = group, joins
        self._first_problem: str | None = None
        self._problems = 0
        self._key: str | None = None
        self._fields: dict[str, Value] = {}
        self._is_bad = self._follows_gap = False
        self._seen: dict[str, tuple[int, frozenset[str]]] = {}  # each key's latest sample
        self._repeated: set[str] = set()
        self._count = 0
        self._outside: str | None = None
        self._previous: frozenset[str] = frozenset()

    @property
    def loss(self) -> str | None:
        """What was left out and why, without the shard's name."""
        if self._problems > 1:
            return f"{self._first_problem}; {self._problems - 1:,} more problems follow"
        return self._first_problem

    def __iter__(self) -> Iterator[tuple[int, str, dict[str, Value]]]:
        is_loading = False
        try:
            for member in self._reader:
                if member.kind is Kind.JOIN:
                    yield from self._finish()
                elif member.kind is Kind.GAP or member.kind is Kind.SHIFT:
                    self._report(member.detail)
                    self._is_bad |= member.kind is Kind.SHIFT and self._key is not None
                    yield from self._finish(at_damage=True)
                    self._follows_gap = True
                elif (parts := split_name(member.name, self._group)) is None:
                    if self._group == "folder" and split_name(member.name):
                        self._outside = self._outside or member.name[:200]
                    if member.kind is not Kind.UNUSABLE:
                        self._load(member, None)
                else:
                    if parts[0] != self._key:
                        yield from self._finish()
                        self._key = parts[0]
                    is_loading = True
                    self._add(member, parts[1])
                    is_loading = False
        except Corrupt as error:
            self._report(f"{error}, so none of its samples can be trusted")
            self.withdrawn.update(self._seen)
        except TarDamage as error:
            self._report(str(error))
            self._is_bad |= is_loading
            yield from self._finish(at_damage=True)
        else:
            yield from self._finish()
        if self._problems and self.joined:  # any sample may have lost a field to the damage
            fullest = max((names for _, names in self._seen.values()), key=len)
            self.withdrawn.update(k for k, (_, names) in self._seen.items() if fullest - names)
        if self._outside:
            cause = f"{self._name}: {self._outside!r} lies in no folder, so it is in no sample."
            if not self._seen:
                raise DataError(cause, Advice("Leave out {}.", "group", "folder"))
            log.warning("%s Such files are left out.", cause)

    def _add(self, member: Member, field: str) -> None:
        if member.kind is Kind.UNUSABLE:
            cause = member.detail
        elif field in self._fields:
            cause = f"is a duplicate of the field {field!r} (names are compared in lower case)"
        elif (value := self._load(member, field)) is None:
            cause = f"is a hard link to {member.detail[:200]!r}, which is not earlier in the tar"
        else:
            self._fields[field] = value
            return
        self._report(f"{member.name[:200]!r} {cause}")
        self._is_bad = True

    def _finish(self, *, at_damage: bool = False) -> list[tuple[int, str, dict[str, Value]]]:
        key, fields = self._key, self._fields
        if key is None:
            return []
        names = self._previous if fields.keys() == self._previous else frozenset(fields)
        is_bad = self._is_bad
        if at_damage or self._follows_gap:
            # Beside damage, a sample counts as whole if it has all that the last good one had.
            is_bad |= not (self._previous and names >= self._previous)
        number, before = self._seen.get(key, (self._count, None))
        is_apart = before is not None and before.isdisjoint(names)
        if not is_bad and before is not None:
            fields_seen = f"{sorted(before)} earlier and {sorted(names)} here"
            if is_apart and not self._joins:
                self._report(f"its fields lie apart, {fields_seen}, which needs an index", _WHOLE)
                is_bad = True
            elif key in (self._repeated if is_apart else self.joined):
                self._report(
                    f"it is unclear which of its files belong together, as it has {fields_seen} "
                    "and one of them twice",
                    "Unpack the tar and make it again, which keeps the last copy of each file.",
                )
                is_bad = True
            if is_bad:
                self.withdrawn.add(key)
        self._key, self._fields, self._is_bad, self._follows_gap = None, {}, False, False
        if is_bad:
            return []
        self._previous = names
        if before is not None:
            (self.joined if is_apart else self._repeated).add(key)
        if before is not None and is_apart:
            names |= before
        else:
            number, self._count = self._count, self._count + 1
        self._seen[key] = number, names
        return [(number, key, fields)]

    def _report(self, cause: str, way_out: str | None = None) -> None:
        key = self._key or next(reversed(self._seen), None)
        problem = f"at sample {key[:200]!r}: {cause}" if key else f"before any sample: {cause}"
        if not self._skip:
            if way_out:
                raise DataError(f"{self._name}, {problem}. {way_out}", shard=self._name, key=key)
            raise DataError(f"{self._name}, {problem}.", SKIP_ADVICE, shard=self._name, key=key)
        self._first_problem = self._first_problem or problem
        self._problems += 1


def allowing_dotted_keys(
    name: str,
    group: str | None,
    build: Callable[[str | None], Result],
    splits_of: Callable[[Result], Iterable[Split]],
) -> Result:
    """`build(group)`. Where dots in the keys make too many fields, keys end at the last dot.

    That is taken only if it gives all samples a field in common, as real samples have.
    """
    try:
        return build(group)
    except FieldLimitError as error:
        if group is not None:
            raise
        result = build("last_dot")
        if any(
            split.table.counts.sum() not in split.fields.values() for split in splits_of(result)
        ):
            raise FieldLimitError(error.problem, LAST_DOT_ADVICE) from None
    log.warning(
        "The file names in %s have dots in their keys, which would make over %d different fields. "
        'So each key ends at its last dot; choose group="last_dot" to say so yourself.',
        *(name, MAX_FIELDS),
    )
    return result
