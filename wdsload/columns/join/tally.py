"""What a join matched: the samples that have no row, and those that would share one."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wdsload.columns.catalog import matcher_of
from wdsload.columns.column import sample_place
from wdsload.columns.entries import in_stretches, quoted
from wdsload.columns.join.hash_table import NONE
from wdsload.columns.join.matching import SHARD, Matcher
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError
from wdsload.spec.definition import Definition, Join

log = logging.getLogger("wdsload")

_Samples = tuple[int, np.ndarray]  # a branch, and numbers of its samples


def check_matches(definition: Definition) -> None:
    """Match all the samples with the last join."""
    is_mixed = len(definition.branches) > 1
    tallies = [Tally(branch.joins[-1], is_mixed) for branch in definition.branches]
    for branch, numbers in _samples(definition):
        tallies[branch].add(numbers, tallies[branch].evidence(numbers))
    report(definition, tallies)


class Tally:
    """Counts the samples that have no row, and notes which rows are taken."""

    def __init__(self, join: Join, is_mixed: bool = False) -> None:
        matcher = matcher_of(join)
        self.matcher, self.seen, self.unmatched = matcher, 0, 0
        self.first_unmatched: int | None = None
        self.is_taken: np.ndarray | None = None  # for each row
        on = {column.name for column in matcher.ours}
        self.is_by_id = on in ({"key"}, {"shard", "key"}) or (is_mixed and on == {"index"})
        self._seeks_twins = self.is_by_id and not matcher.is_per_shard

    def evidence(self, numbers: np.ndarray) -> np.ndarray:
        """What `add` needs of these samples' rows. Another process may work it out."""
        rows = self.matcher.rows(numbers)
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
                self.is_taken = np.zeros(self.matcher.side(0).count + 1, bool)
            self.is_taken[rows] = True  # NONE falls on the spare one


def report(definition: Definition, tallies: Sequence[Tally]) -> None:
    """`tallies` has one for each branch."""
    seen, unmatched = sum(t.seen for t in tallies), sum(t.unmatched for t in tallies)
    lacking = [(t.matcher, t.first_unmatched) for t in tallies if t.first_unmatched is not None]
    for matcher, number in lacking[:1]:
        if unmatched == seen:
            raise matcher.no_match(number)
        counted = (
            f"{unmatched:,} of {seen:,} samples have no match in {matcher.name}, the first being "
            f"{sample_place(matcher.dataset, number)}."
        )
        if matcher.is_list:  # leaving samples out is what it is for
            ids = quoted(f"joined.{matcher.on[-1][1]}")
            matcher.idle_refusal = (
                f"{counted} A join keeps them, so this list would choose nothing. For all but the "
                f"listed samples, ask for IS NULL. For those alone: where({ids + ' IS NOT NULL'!r})"
            )
        else:
            effect = "Their joined columns are null" if matcher.names else "They lack its fields"
            log.warning("%s %s.", counted, effect)
    if tallies[0].is_by_id:
        _refuse_twins(definition, tallies)


def _refuse_twins(definition: Definition, tallies: Sequence[Tally]) -> None:
    """Two samples with one id would get one row, which is right only if they are copies."""
    matchers = [tally.matcher for tally in tallies]
    if matchers[0].shares_tables:
        for users in _samples_by_shared_table(definition, matchers):
            last = max(matchers[branch].rows(numbers).max() for branch, numbers in users)
            _check_owners(matchers, users, last + 1)
    elif taken := [tally.is_taken[:-1] for tally in tallies if tally.is_taken is not None]:
        matched = sum(tally.seen - tally.unmatched for tally in tallies)
        if np.count_nonzero(functools.reduce(np.logical_or, taken)) < matched:
            _check_owners(matchers, _samples(definition), len(taken[0]))


def _check_owners(matchers: Sequence[Matcher], users: Iterable[_Samples], count: int) -> None:
    """`users` are the samples that are matched with one table, which has `count` rows."""
    owners = np.full(count, NONE)  # for each row: a sample's number and its branch, in one
    for branch, numbers in users:
        rows = matchers[branch].rows(numbers)
        rows, own = rows[rows != NONE], numbers[rows != NONE] * len(matchers) + branch
        is_free = owners[rows] == NONE
        owners[rows[is_free]] = own[is_free]
        pairs = np.stack([owners[rows], own])[:, owners[rows] != own]
        firsts, seconds = (_contents(matchers, samples) for samples in pairs)
        for at in np.flatnonzero(firsts != seconds)[:1]:
            raise _shared_row(matchers, sorted(pairs[:, at].tolist()))


def _contents(matchers: Sequence[Matcher], samples: np.ndarray) -> np.ndarray:
    """A number for each sample that follows from the bytes of its fields."""
    numbers, branches = np.divmod(samples, len(matchers))
    sums = np.zeros(len(samples), np.uint64)
    for branch in np.unique(branches).tolist():
        cells = DatasetReader(matchers[branch].dataset).rows(numbers[branches == branch]).cells
        sums[branches == branch] = np.where(cells["size"] >= 0, cells["checksum"], 0).sum(axis=1)
    return sums


def _shared_row(matchers: Sequence[Matcher], samples: Sequence[int]) -> DataError:
    numbers, branches = zip(*(divmod(sample, len(matchers)) for sample in samples), strict=True)
    places = [sample_place(matchers[b].dataset, n) for n, b in zip(numbers, branches, strict=True)]
    if branches[0] != branches[1]:
        way_out = "Join each part with its own table before mixing them."
    elif matchers[0].is_per_shard:
        way_out = f'Keep each table beside its tar, as in "{SHARD}.parquet".'
    else:
        by_shard = ', or on=("shard", "key")' if len(matchers[0].on) == 1 else ""
        way_out = f'Join on a column that tells them apart: on="index"{by_shard}.'
    return DataError(
        f"{places[0]} and {places[1]} are different samples, but would get the same row of "
        f"{matchers[0].name}. {way_out}"
    )


def _samples_by_shared_table(
    definition: Definition, matchers: Sequence[Matcher]
) -> list[list[_Samples]]:
    """The samples of each table that serves several shards, a shard at a time."""
    users = Counter(j.table_url(shard) for j in matchers for shard in range(j.dataset.shard_count))
    found = defaultdict(list)
    for branch, numbers in _samples(definition) if max(users.values(), default=0) > 1 else ():
        shards = matchers[branch].dataset.starts.searchsorted(numbers, "right") - 1
        for shard in np.unique(shards).tolist():
            if users[url := matchers[branch].table_url(shard)] > 1:
                found[url].append((branch, numbers[shards == shard]))
    return list(found.values())


def _samples(definition: Definition) -> Iterator[_Samples]:
    """A branch's samples, some at a time: all that any epoch may bring."""
    if definition.selection.is_thinned:
        for branch, own in enumerate(definition.branches):
            yield from ((branch, numbers) for numbers in in_stretches(own.indexed().count))
        return
    for entries in in_stretches(definition.selection.count):
        found = definition.selection.resolve(entries, 0)
        if len(definition.branches) == 1:
            yield 0, found.number
            continue
        for branch in np.unique(found.branch).tolist():
            yield branch, found.number[found.branch == branch]
