"""From a position in an epoch to the samples of the coming steps, and a reader for their bytes."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from wdsload.engine.compute import Compute
from wdsload.feeds.reading import LocalReader, Reader
from wdsload.feeds.remote import LOOKAHEAD_BYTES, Kept, RemoteReader, Window, piece_limit
from wdsload.feeds.samples import INFO, Samples, scatter
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES
from wdsload.plan.schedule import Schedule, Steps
from wdsload.plan.selection import digest
from wdsload.plan.state import Position
from wdsload.spec.definition import Definition

_TRIES_IN_A_BUCKET = 16
_WINDOW_ROWS = 4096
_MAX_WINDOW_ROWS = 2**18
_WINDOW_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Share:
    """This rank's part of a job."""

    sizes: tuple[int, ...]  # the global batch size of each group
    rank: int = 0
    world: int = 1
    lookahead: int = LOOKAHEAD_BYTES
    kept: Kept = field(default_factory=dict)  # a small dataset, from epoch to epoch


class Source(Protocol):
    reader: Reader
    cancel: threading.Event

    @property
    def rows(self) -> int:
        """About how many this rank takes in the whole epoch."""

    def windows(self) -> Iterator[Window]: ...

    def substitutes(self, bad: Samples, attempt: int) -> Samples: ...

    def shard_name(self, samples: Samples, row: int) -> str: ...


def schedule_at(definition: Definition, sizes: Sequence[int], position: Position) -> Schedule:
    return Schedule(
        definition.groups,
        sizes,
        seed=position.seed,
        run=position.run,
        epoch=position.epoch,
        drop_last=bool(definition.batching and definition.batching.drop_last),
        history=position.history,
    )


def start_of(definition: Definition) -> Position:
    """The start of epoch 0."""
    shuffle, batching = definition.shuffle, definition.batching
    identity = definition.selection.identity
    if batching and batching.buckets is not None:
        members = (digest(group.entries(np.arange(group.count))) for group in batching.buckets)
        identity = derive(identity, batching.drop_last, *members)
    if shuffle is None:
        return Position(f"{identity:016x}", None, 1)
    return Position(f"{identity:016x}", shuffle.seed, shuffle.run or definition.selection.run)


class IndexedSource:
    def __init__(
        self, definition: Definition, compute: Compute, share: Share, position: Position
    ) -> None:
        self._definition, self._compute = definition, compute
        self._share, self._position = share, position
        self._datasets = [branch.dataset for branch in definition.branches]
        self._key = derive("samples", position.seed or 0, position.epoch)
        self.cancel = threading.Event()
        self.rows = definition.selection.count // share.world
        self.reader: Reader
        if all(dataset.is_local for dataset in self._datasets):
            kept = share.kept if is_fetched_whole(definition, share, position) else None
            self.reader = LocalReader(definition.branches, compute.field_of, kept)
        else:
            self.reader = RemoteReader(
                definition.branches, compute.field_of, self.cancel, share.lookahead
            )

    def windows(self) -> Iterator[Window]:
        share, position, reader = self._share, self._position, self.reader
        schedule = schedule_at(self._definition, share.sizes, position)

        def looked_up(rows: int) -> Iterator[Window]:
            for steps in schedule.windows(share.rank, share.world, rows):
                yield self.samples_of(steps), steps.sizes

        if not isinstance(reader, RemoteReader):
            yield from looked_up(_WINDOW_ROWS)
        elif is_fetched_whole(self._definition, share, position):
            numbers = (np.arange(dataset.count) for dataset in self._datasets)
            everything = [self._of_branch(at, each, each) for at, each in enumerate(numbers)]
            yield from reader.whole(looked_up(_WINDOW_ROWS), everything, share.kept)
        else:
            lanes = sum(share.sizes) // share.world if position.seed is not None else 1
            yield from reader.ahead(looked_up(self._rows_to_see(lanes)), lanes)

    def _rows_to_see(self, lanes: int) -> int:
        """Enough that a piece which starts in one window ends within the next."""
        selection, budget = self._definition.selection, self._share.lookahead
        mean = max(selection.nbytes / max(selection.distinct, 1), 1)
        piece_rows = min(piece_limit(budget, lanes) / mean, self._position.run)
        rows = max(1.25 * lanes * piece_rows, min(_WINDOW_BYTES, budget / 4) / mean)
        return min(int(rows) + 1, _MAX_WINDOW_ROWS)

    def samples_of(self, steps: Steps) -> Samples:
        samples = self.lookup(steps.entries)
        samples.info["valid"] = steps.valid
        samples.info["group"] = np.repeat(steps.groups, steps.sizes)
        return samples

    def lookup(self, entries: np.ndarray, salt: int = 0) -> Samples:
        """Find these entries and draw their crops. Another `salt` draws other random numbers."""
        batching = self._definition.batching
        is_bucketed = batching and batching.buckets is not None  # by the samples of epoch 0
        found = self._definition.selection.resolve(
            entries, 0 if is_bucketed else self._position.epoch
        )
        if len(self._datasets) == 1:
            samples = self._of_branch(0, found.number, entries, salt)
        else:
            owned = {at: np.flatnonzero(found.branch == at) for at in set(found.branch.tolist())}
            parts = [
                (rows, self._of_branch(branch, found.number[rows], entries[rows], salt))
                for branch, rows in owned.items()
            ]
            samples = scatter(parts, len(entries))
        samples.variants = found.variant
        return samples

    def _of_branch(
        self, branch: int, numbers: np.ndarray, entries: np.ndarray, salt: int = 0
    ) -> Samples:
        rows = self._datasets[branch].rows(numbers, readers=self._share.world, cancel=self.cancel)
        seeds = scramble(entries, self._key ^ salt)
        info = np.zeros(len(numbers), INFO)
        info["entry"], info["seed"], info["branch"], info["number"] = (
            entries,
            seeds,
            branch,
            numbers,
        )
        info["shard"], info["piece"], info["valid"] = rows.shard, -1, True
        program = self._compute.programs[branch]
        cells, chosen = program.choose(rows.cells)
        fields = tuple(dataset.fields for dataset in self._datasets)
        return Samples(info, rows.keys, cells, chosen, program.views(cells, seeds), None, fields)

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Other entries of the same groups, chosen without regard to rank or batch size."""
        groups, key = self._definition.groups, derive(self._key, "substitute", attempt)
        owners, draws = bad.info["group"].tolist(), scramble(bad.info["entry"], key).tolist()
        if attempt > _TRIES_IN_A_BUCKET and len(groups) > 1:
            # The whole bucket is bad. Its rows all take one sample, so their sizes agree.
            draws = scramble(bad.info["group"], key).tolist()
            owners = [(draw >> 32) % len(groups) for draw in draws]
        entries = [
            groups[group].entries(np.array([draw % groups[group].count]))
            for group, draw in zip(owners, draws, strict=True)
        ]
        samples = self.lookup(np.concatenate(entries))
        samples.info["valid"], samples.info["group"] = False, owners
        return samples

    def shard_name(self, samples: Samples, row: int) -> str:
        info = samples.info[row]
        return self._datasets[info["branch"]].shard(info["shard"]).name


def is_fetched_whole(definition: Definition, share: Share, position: Position) -> bool:
    """A full shuffle of small data would otherwise cost a request or a system call a sample."""
    nbytes = sum(branch.dataset.nbytes for branch in definition.branches)
    is_full_shuffle = position.seed is not None and position.run == 1
    fits = nbytes <= min(FULL_SHUFFLE_BYTES, share.lookahead)
    return is_full_shuffle and fits and (not position.history or bool(share.kept))
