"""The call of `join`: check its arguments, match the samples, and say what did not match."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from wdsload.errors import UsageError
from wdsload.shards.finding import SELECTION_NAME, is_tar_name
from wdsload.spec.definition import Branch, Definition, Join
from wdsload.spec.stages import Attach
from wdsload.storage import urls
from wdsload.table.column import sample_place
from wdsload.table.entries import entry_lots, quoted
from wdsload.table.files import LIST_HINT, is_table_name
from wdsload.table.joins import SHARD, Joined
from wdsload.table.lookup import NONE
from wdsload.table.saved import open_definition

log = logging.getLogger("wdsload")


def join(definition: Definition, given: object, on: object) -> tuple[tuple[Branch, ...], str]:
    """The branches with the join added, and the name of what was joined."""
    branches = unchecked_join(definition.branches, given, on)
    joins = [branch.joins[-1].joined for branch in branches]
    tallies = [Tally(joined, is_mixed=len(joins) > 1) for joined in joins]
    for branch, numbers in _samples(definition):
        tallies[branch].add(numbers, tallies[branch].evidence(numbers))
    report(definition, tallies)
    return branches, repr(joins[0].name)


def unchecked_join(branches: Sequence[Branch], given: object, on: object) -> tuple[Branch, ...]:
    """Nothing is read yet."""
    source, pairs = _source(given), _pairs(on)
    staged = (s for branch in branches for s in branch.stages if not isinstance(s, Attach))
    if isinstance(source, Definition) and any(staged):
        raise UsageError("join a pipeline before decode and the other stages, which pick fields.")
    return tuple(
        branch._replace(joins=(*branch.joins, Join(branch._replace(stages=()), source, pairs)))
        for branch in branches
    )


class Tally:
    """Counts the samples that have no row, and notices two that have the same key."""

    def __init__(self, joined: Joined, is_mixed: bool = False) -> None:
        self.joined, self.seen, self.unmatched = joined, 0, 0
        self.first_unmatched: int | None = None
        self.is_taken: np.ndarray | None = None  # for each row
        on = [column.name for column in joined.ours]
        may_repeat = on == ["key"] or (is_mixed and on == ["index"])
        self._seeks_twins = may_repeat and not joined.is_per_shard

    def evidence(self, numbers: np.ndarray) -> np.ndarray:
        """What `add` needs of these samples' rows. Another process may work it out."""
        rows = self.joined.rows(numbers)
        return rows if self._seeks_twins else np.minimum(rows, 0).astype(np.int8)

    def add(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        is_matched = rows != NONE
        self.seen += len(rows)
        if not is_matched.all():
            self.unmatched += len(rows) - int(np.count_nonzero(is_matched))
            if self.first_unmatched is None:
                self.first_unmatched = int(numbers[is_matched.argmin()])
        if self._seeks_twins:
            if self.is_taken is None:
                self.is_taken = np.zeros(self.joined.side(0).count + 1, bool)
            self.is_taken[rows] = True  # NONE falls on the spare one

    def twins(self, lots: Iterable[np.ndarray]) -> list[int]:
        """Two samples with one row. It goes through the samples only if there may be such."""
        is_taken = self.is_taken
        if is_taken is None or np.count_nonzero(is_taken[:-1]) == self.seen - self.unmatched:
            return []
        owners = np.full(len(is_taken), NONE)
        for numbers in lots:
            rows = self.joined.rows(numbers)
            earlier = owners[rows]
            owners[rows] = numbers
            others = np.where(earlier == NONE, owners[rows], earlier)
            for at in np.flatnonzero((others != numbers) & (rows != NONE))[:1]:
                return sorted([int(others[at]), int(numbers[at])])
        return []


def report(definition: Definition, tallies: Sequence[Tally]) -> None:
    """`tallies` has one for each branch."""
    seen, unmatched = sum(t.seen for t in tallies), sum(t.unmatched for t in tallies)
    lacking = [(t.joined, t.first_unmatched) for t in tallies if t.first_unmatched is not None]
    for joined, number in lacking[:1]:
        if unmatched == seen:
            raise joined.no_match(number)
        counted = (
            f"{unmatched:,} of {seen:,} samples have no match in {joined.name}, the first being "
            f"{sample_place(joined.dataset, number)}."
        )
        if joined.is_list:  # leaving samples out is what it is for
            condition = quoted(f"joined.{joined.names[0]}") + " IS NOT NULL"
            joined.idle_warning = f"{counted} A join keeps them. To drop them: where({condition!r})"
        else:
            effect = "Their joined columns are null" if joined.names else "They lack its fields"
            log.warning("%s %s.", counted, effect)
    _warn_of_twins_in_a_mix(tallies)
    _warn_of_namesakes([tally.joined for tally in tallies])
    for branch, tally in enumerate(tallies):
        joined, own = tally.joined, (lot for at, lot in _samples(definition) if at == branch)
        if not (twins := tally.twins(own)):
            continue
        log.warning(
            "Keys repeat across shards, so %s and %s get the same row of %s. To tell them apart, "
            'join on="index", or on=("shard", "key").',
            *(sample_place(joined.dataset, number) for number in twins),
            joined.name,
        )


def _warn_of_twins_in_a_mix(tallies: Sequence[Tally]) -> None:
    if len(tallies) == 1:
        return
    firsts: dict[str, int] = {}  # a mix may hold one dataset twice
    owners: np.ndarray | None = None
    for at, tally in enumerate(tallies):
        if tally.is_taken is None:
            continue
        rows = np.flatnonzero(tally.is_taken[:-1])
        owners = np.full(len(tally.is_taken), NONE, np.int32) if owners is None else owners
        own, earlier = firsts.setdefault(tally.joined.dataset.fingerprint, at), owners[rows]
        for other in earlier[(earlier != NONE) & (earlier != own)][:1].tolist():
            log.warning(
                "%s and %s have equal %s, which get the same row of %s. To tell them apart, "
                "join each with a table of its own before mixing them.",
                *(tallies[other].joined.dataset.name, tally.joined.dataset.name),
                "keys" if tally.joined.ours[0].name == "key" else "indexes, as each counts from 0",
                tally.joined.name,
            )
            return
        owners[rows] = own


def _warn_of_namesakes(joins: Sequence[Joined]) -> None:
    if not (joined := joins[0]).goes_by_shard_name:
        return
    firsts: dict[str, str] = {}
    other_way = 'join on="index"' if len(joins) == 1 else "join before mixing"
    datasets = [each.dataset for each in joins]
    for url in (own.shard_name(shard) for own in datasets for shard in range(own.shard_count)):
        if (first := firsts.setdefault(urls.basename(url), url)) != url:
            log.warning(
                "%s and %s have one name, so their samples get the same rows of %s. To tell them "
                'apart, keep each table beside its tar, as in "%s.parquet", or %s.',
                *(first, url, joined.name, SHARD, other_way),
            )
            return


def _samples(definition: Definition) -> Iterator[tuple[int, np.ndarray]]:
    """Lots of a branch's samples: all that any epoch may bring."""
    if definition.selection.is_thinned:
        for branch, own in enumerate(definition.branches):
            yield from ((branch, numbers) for numbers in entry_lots(own.indexed().count))
        return
    for entries in entry_lots(definition.selection.count):
        found = definition.selection.resolve(entries, 0)
        if len(definition.branches) == 1:
            yield 0, found.number
            continue
        for branch in np.unique(found.branch).tolist():
            yield branch, found.number[found.branch == branch]


def table_url(text: str) -> str:
    """So that it means the same in any working directory."""
    path = None if text.startswith(SHARD) else urls.local_path(text)
    return text if path is None else os.path.abspath(os.path.expanduser(path))


def table_or_dataset(text: str, ours: Branch) -> str | Definition:
    """For the command line, which has no `open`. A folder with Parquet files is a table."""
    dataset, first = ours.indexed(), urls.expand(text.replace(SHARD, "shard"))[0]
    path = urls.local_path(first) or ""
    if os.path.isdir(path):
        names = [name for _, _, files in os.walk(path) for name in files]
        is_table = SELECTION_NAME not in names and any(n.endswith(".parquet") for n in names)
    else:
        is_other_file = urls.is_glob(first) or os.path.isfile(path)
        is_table = is_table_name(first) or (is_other_file and not is_tar_name(first))
    if is_table or SHARD in text:
        return text
    with contextlib.suppress(UsageError):  # it has no split of that name
        return open_definition(
            text, dataset.store, split=dataset.split, tolerated=ours.max_bad_share
        )
    return open_definition(text, dataset.store, tolerated=ours.max_bad_share)


def _source(given: object) -> "tuple[str, ...] | pa.Table | Definition":
    if isinstance(given, Definition):
        branch, *others = given.branches
        is_done = given.batching or given.tuple_names or given.blend or given.packs
        branch.indexed("join")
        if others or is_done or branch.stages or branch.partners:
            raise UsageError(
                "join takes a pipeline as open gives it, or a choice of its samples. Join each "
                "dataset on its own, and decode afterwards."
            )
        return given
    if isinstance(given, str | os.PathLike):
        text = os.fspath(given)
        return (table_url(text),) if SHARD in text else tuple(urls.expand(text))
    if isinstance(given, list | tuple):
        if not any(SHARD in str(each) for each in given):
            return tuple(urls.expand(given))
        if len(given) > 1:
            raise UsageError(f"A pattern with {SHARD} needs a join of its own, not {given!r}.")
        return _source(given[0])
    try:
        return pa.table(given)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UsageError(
            "join takes a path, a URL, a pyarrow table, a DataFrame or a pipeline. This "
            f"{type(given).__name__} makes no table: {str(error).rstrip('.')}. {LIST_HINT}"
        ) from error


def _pairs(on: object) -> tuple[tuple[str, str], ...]:
    pairs: list[tuple[object, object]] = []
    if isinstance(on, str):
        pairs = [(on, on)]
    elif isinstance(on, Mapping):
        pairs = list(on.items())
    elif isinstance(on, list | tuple) and sorted(map(str, on)) == ["key", "shard"]:
        pairs = [("shard", "shard"), ("key", "key")]
    elif isinstance(on, list | tuple) and len(on) in (1, 2):
        pairs = [(on[0], on[-1])]
    named = tuple((a, b) for a, b in pairs if isinstance(a, str) and isinstance(b, str))
    if not named or len(named) < len(pairs):
        raise UsageError(
            'on is a column\'s name, ours and theirs as in ("json.uid", "uid"), or a dict of '
            f"several such pairs, not {on!r}."
        )
    return named
