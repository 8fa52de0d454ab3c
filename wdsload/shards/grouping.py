"""Group a tar's members into samples as webdataset does, but never lose a field in silence."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from wdsload.errors import Advice, DataError
from wdsload.shards.members import Corrupt, Damage, Kind, Member, MemberReader
from wdsload.shards.names import split_name

Value = TypeVar("Value")

SKIP_ADVICE = Advice("Replace the shard, or use {} to keep its good samples.", "on_error", "skip")


class Samples(Generic[Value]):
    """Iterate for each sample's key and fields.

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
    ) -> None:
        self.withdrawn: set[str] = set()  # keys that proved bad after they were yielded
        self._reader, self._name, self._load, self._skip = reader, name, load, skip
        self._first_problem: str | None = None
        self._problems = 0
        self._key: str | None = None
        self._fields: dict[str, Value] = {}
        self._is_bad = self._follows_gap = False
        self._seen: dict[str, frozenset[str]] = {}
        self._previous: frozenset[str] = frozenset()

    @property
    def loss(self) -> str | None:
        """What was left out and why, without the shard's name."""
        if self._problems > 1:
            return f"{self._first_problem}; {self._problems - 1:,} more problems follow"
        return self._first_problem

    def __iter__(self) -> Iterator[tuple[str, dict[str, Value]]]:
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
                elif (parts := split_name(member.name)) is None:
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
        except Damage as error:
            self._report(str(error))
            self._is_bad |= is_loading
            yield from self._finish(at_damage=True)
        else:
            yield from self._finish()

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

    def _finish(self, *, at_damage: bool = False) -> list[tuple[str, dict[str, Value]]]:
        key, fields = self._key, self._fields
        if key is None:
            return []
        names = self._previous if fields.keys() == self._previous else frozenset(fields)
        is_bad = self._is_bad
        if at_damage or self._follows_gap:
            # Beside damage, a sample counts as whole if it has all that the last good one had.
            is_bad |= not (self._previous and names >= self._previous)
        if not is_bad and key in self._seen and self._seen[key].isdisjoint(names):
            self._report(
                f"its fields lie apart, {sorted(self._seen[key])} earlier and {sorted(names)} "
                "here, so they would read as two samples (make the tar with --sort=name)"
            )
            self.withdrawn.add(key)
            is_bad = True
        self._key, self._fields, self._is_bad, self._follows_gap = None, {}, False, False
        if is_bad:
            return []
        self._seen[key] = self._previous = names
        return [(key, fields)]

    def _report(self, cause: str) -> None:
        key = self._key or next(reversed(self._seen), None)
        problem = f"at sample {key[:200]!r}: {cause}" if key else f"before any sample: {cause}"
        if not self._skip:
            raise DataError(f"{self._name}, {problem}.", SKIP_ADVICE)
        self._first_problem = self._first_problem or problem
        self._problems += 1
