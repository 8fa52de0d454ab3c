"""The call of `join`: check its arguments, match the samples, and say what did not match."""

import contextlib
import functools
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from wdsload.columns.column import sample_place
from wdsload.columns.entries import entry_lots, quoted
from wdsload.columns.join.lookup import NONE
from wdsload.columns.join.matching import SHARD, Joined
from wdsload.columns.reader.files import LIST_HINT, table_format
from wdsload.errors import DataError, UsageError
from wdsload.format.file_names import SELECTION_NAME, is_tar_name
from wdsload.select.open import open_definition
from wdsload.spec.definition import Branch, Definition, Join
from wdsload.spec.stages import Attach
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_Samples = tuple[int, np.ndarray]  # a branch, and numbers of its samples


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
    """Counts the samples that have no row, and notes which rows are taken."""

    def __init__(self, joined: Joined, is_mixed: bool = False) -> None:
        self.joined, self.seen, self.unmatched = joined, 0, 0
        self.first_unmatched: int | None = None
        self.is_taken: np.ndarray | None = None  # for each row
        on = {column.name for column in joined.ours}
        self.is_by_id = on in ({"key"}, {"shard", "key"}) or (is_mixed and on == {"index"})
        self._seeks_twins = self.is_by_id and not joined.is_per_shard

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
            ids = quoted(f"joined.{joined.on[-1][1]}")
            joined.idle_refusal = (
                f"{counted} A join keeps them, so this list would choose nothing. For all but the "
                f"listed samples, ask for IS NULL. For those alone: where({ids + ' IS NOT NULL'!r})"
            )
        else:
            effect = "Their joined columns are null" if joined.names else "They lack its fields"
            log.warning("%s %s.", counted, effect)
    if tallies[0].is_by_id:
        _refuse_twins(definition, tallies)


def _refuse_twins(definition: Definition, tallies: Sequence[Tally]) -> None:
    """Two samples with one id would get one row, which is right only if they are copies."""
    joins = [tally.joined for tally in tallies]
    if joins[0].shares_tables:
        for lots in _lots_by_shared_table(definition, joins):
            last = max(joins[branch].rows(numbers).max() for branch, numbers in lots)
            _check_owners(joins, lots, last + 1)
    elif taken := [tally.is_taken[:-1] for tally in tallies if tally.is_taken is not None]:
        matched = sum(tally.seen - tally.unmatched for tally in tallies)
        if np.count_nonzero(functools.reduce(np.logical_or, taken)) < matched:
            _check_owners(joins, _samples(definition), len(taken[0]))


def _check_owners(joins: Sequence[Joined], lots: Iterable[_Samples], count: int) -> None:
    """`lots` are the samples that are matched with one table, which has `count` rows."""
    owners = np.full(count, NONE)  # for each row: a sample's number and its branch, in one
    for branch, numbers in lots:
        rows = joins[branch].rows(numbers)
        rows, own = rows[rows != NONE], numbers[rows != NONE] * len(joins) + branch
        is_free = owners[rows] == NONE
        owners[rows[is_free]] = own[is_free]
        pairs = np.stack([owners[rows], own])[:, owners[rows] != own]
        firsts, seconds = (_contents(joins, samples) for samples in pairs)
        for at in np.flatnonzero(firsts != seconds)[:1]:
            raise _shared_row(joins, sorted(pairs[:, at].tolist()))


def _contents(joins: Sequence[Joined], samples: np.ndarray) -> np.ndarray:
    """A number for each sample that follows from the bytes of its fields."""
    numbers, branches = np.divmod(samples, len(joins))
    sums = np.zeros(len(samples), np.uint64)
    for branch in np.unique(branches).tolist():
        cells = joins[branch].dataset.rows(numbers[branches == branch]).cells
        sums[branches == branch] = np.where(cells["size"] >= 0, cells["checksum"], 0).sum(axis=1)
    return sums


def _shared_row(joins: Sequence[Joined], samples: Sequence[int]) -> DataError:
    numbers, branches = zip(*(divmod(sample, len(joins)) for sample in samples), strict=True)
    places = [sample_place(joins[b].dataset, n) for n, b in zip(numbers, branches, strict=True)]
    if branches[0] != branches[1]:
        way_out = "Join each part with its own table before mixing them."
    elif joins[0].is_per_shard:
        way_out = f'Keep each table beside its tar, as in "{SHARD}.parquet".'
    else:
        by_shard = ', or on=("shard", "key")' if len(joins[0].on) == 1 else ""
        way_out = f'Join on a column that tells them apart: on="index"{by_shard}.'
    return DataError(
        f"{places[0]} and {places[1]} are different samples, but would get the same row of "
        f"{joins[0].name}. {way_out}"
    )


def _lots_by_shared_table(definition: Definition, joins: Sequence[Joined]) -> list[list[_Samples]]:
    """The samples of each table that serves several shards, a shard at a time."""
    users = Counter(j.table_url(shard) for j in joins for shard in range(j.dataset.shard_count))
    found = defaultdict(list)
    for branch, numbers in _samples(definition) if max(users.values(), default=0) > 1 else ():
        shards = joins[branch].dataset.starts.searchsorted(numbers, "right") - 1
        for shard in np.unique(shards).tolist():
            if users[url := joins[branch].table_url(shard)] > 1:
                found[url].append((branch, numbers[shards == shard]))
    return list(found.values())


def _samples(definition: Definition) -> Iterator[_Samples]:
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
        is_table = bool(table_format(first)) or (is_other_file and not is_tar_name(first))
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
