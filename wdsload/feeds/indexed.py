"""The feed for indexed shards: from the plan's entries to rows of the indexes, and their reader."""

from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.feeds.feed import Explanation, Feed, RankShare, Supply
from wdsload.feeds.reading import KeptFiles, LocalReader
from wdsload.feeds.remote import CONNECTIONS, KeptPieces, RemoteReader, piece_limit
from wdsload.feeds.samples import INFO, Samples, Window, fill_slots, scatter
from wdsload.feeds.scattered import ScatteredReader
from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import FULL_SHUFFLE_BYTES
from wdsload.plan.schedule import Schedule, Steps
from wdsload.plan.selection import digest
from wdsload.plan.state import Position
from wdsload.spec.definition import Definition
from wdsload.spec.stages import slots_of

_TRIES_IN_A_BUCKET = 16
_WINDOW_ROWS = 4096
_MAX_WINDOW_ROWS = 2**18
_WINDOW_BYTES = 128 * 2**20


class IndexedFeed(Feed):
    """The plan says which entries each step has, and the indexes say where their bytes lie."""

    def __init__(self, definition: Definition, share: RankShare) -> None:
        super().__init__(definition, share)
        self.datasets = [branch.indexed() for branch in definition.branches]
        self.fields = tuple(dataset.fields for dataset in self.datasets)
        self.slots = [slots_of(b.stages, b.dataset.fields) for b in definition.branches]
        self.is_local = all(dataset.is_local for dataset in self.datasets)
        identity, shuffle = definition.selection.identity, definition.shuffle
        if definition.buckets is not None:
            members = (digest(each.entries(np.arange(each.count))) for each in definition.buckets)
            identity = derive(identity, definition.drop_last, *members)
        order = (shuffle.seed, shuffle.run or definition.selection.run) if shuffle else (None, 1)
        self.start = Position(f"{identity:016x}", *order)
        self._newest: tuple[Position, Schedule] | None = None
        self.clear()

    def clear(self) -> None:
        self.kept_files: KeptFiles = {}
        self.kept_pieces: KeptPieces = {}

    def schedule(self, position: Position) -> Schedule:
        if (newest := self._newest) is None or newest[0] != position:
            schedule = Schedule(
                self.definition.groups,
                self.share.sizes,
                seed=position.seed,
                run=position.run,
                epoch=position.epoch,
                drop_last=self.definition.drop_last,
                history=position.history,
            )
            newest = self._newest = position, schedule
        return newest[1]

    def steps_left(self, position: Position) -> int:
        return len(self.schedule(position))

    def supply(self, position: Position) -> Supply:
        return _IndexedSupply(self, position)

    def pick(self, position: Position, steps: Sequence[int], salt: int = 0) -> Supply:
        return _IndexedSupply(self, position, steps, salt)

    def keeps_all(self, position: Position) -> bool:
        """A full shuffle of small data would otherwise cost a request or a system call a sample."""
        nbytes = sum(dataset.nbytes for dataset in self.datasets)
        is_full_shuffle = position.seed is not None and position.run == 1
        fits = nbytes <= min(FULL_SHUFFLE_BYTES, self.share.lookahead)
        is_held = bool(self.kept_files or self.kept_pieces)
        return is_full_shuffle and fits and (not position.history or is_held)

    def explain(self, position: Position) -> Explanation:
        order = "stored order"
        if position.seed is not None:
            runs = "a full shuffle" if position.run == 1 else f"runs of {position.run:,} neighbours"
            order = f"{runs}, seed {position.seed}"
        ahead = self.share.lookahead / 2**20
        reading = f"long ranges on {CONNECTIONS} connections, up to {ahead:,.0f} MiB ahead"
        if self.is_local:
            reading = "local files"
        elif self.keeps_all(position):
            reading = "fetched whole and kept in memory, since the data is small"
        return [("order", order), ("read", f"{reading}; every field's checksum is verified")]


class _IndexedSupply(Supply):
    def __init__(
        self,
        feed: IndexedFeed,
        position: Position,
        picked: Sequence[int] | None = None,
        salt: int = 0,
    ) -> None:
        super().__init__(feed)
        self._feed, self._position, self._picked, self._salt = feed, position, picked, salt
        self._key = derive("samples", position.seed or 0, position.epoch)
        branches = feed.definition.branches
        if feed.is_local:
            kept = feed.kept_files if feed.keeps_all(position) else None
            self.reader = LocalReader(branches, kept)
        elif any(dataset.is_scattered for dataset in feed.datasets):
            self.reader = ScatteredReader(branches, self.cancel, feed.share.lookahead)
        else:
            self.reader = RemoteReader(branches, self.cancel, feed.share.lookahead)

    @property
    def rows(self) -> int:
        return self.definition.selection.count // self.share.world

    def windows(self) -> Iterator[Window]:
        feed, share, reader = self._feed, self.share, self.reader
        schedule = feed.schedule(self._position)

        def looked_up(rows: int) -> Iterator[Window]:
            return map(self._window, schedule.windows(share.rank, share.world, rows))

        if self._picked is not None:
            steps = [schedule.steps(at, at + 1, share.rank, share.world) for at in self._picked]
            yield self._window(Steps.joined(steps))
        elif not isinstance(reader, RemoteReader):
            yield from looked_up(_WINDOW_ROWS)
        elif feed.keeps_all(self._position):
            numbers = (np.arange(dataset.count) for dataset in feed.datasets)
            everything = [self._of_branch(at, each) for at, each in enumerate(numbers)]
            yield from reader.whole(looked_up(_WINDOW_ROWS), everything, feed.kept_pieces)
        else:
            lanes = sum(share.sizes) // share.world if self._position.seed is not None else 1
            yield from reader.ahead(looked_up(self._rows_to_see(lanes)), lanes)

    def _rows_to_see(self, lanes: int) -> int:
        """Enough that a piece which starts in one window ends within the next."""
        selection, budget = self.definition.selection, self.share.lookahead
        mean = max(selection.nbytes / max(selection.distinct, 1), 1)
        piece_rows = min(piece_limit(budget, lanes) / mean, self._position.run)
        rows = max(1.25 * lanes * piece_rows, min(_WINDOW_BYTES, budget / 4) / mean)
        return min(int(rows) + 1, _MAX_WINDOW_ROWS)

    def _window(self, steps: Steps) -> Window:
        samples = self._lookup(steps.entries)
        samples.info["valid"] = steps.valid
        samples.info["group"] = np.repeat(steps.groups, steps.sizes)
        return Window(samples, steps.sizes)

    def _lookup(self, entries: np.ndarray) -> Samples:
        # Buckets were filled with the samples of epoch 0.
        epoch = self._position.epoch if self.definition.buckets is None else 0
        found = self.definition.selection.resolve(entries, epoch)
        if len(self._feed.datasets) == 1:
            samples = self._of_branch(0, found.number)
        else:
            owned = {at: np.flatnonzero(found.branch == at) for at in set(found.branch.tolist())}
            parts = [(rows, self._of_branch(at, found.number[rows])) for at, rows in owned.items()]
            samples = scatter(parts, len(entries))
        samples.info["entry"] = entries
        samples.info["seed"] = scramble(entries, self._key ^ self._salt)
        samples.variants = found.variant
        return samples

    def _of_branch(self, branch: int, numbers: np.ndarray) -> Samples:
        feed = self._feed
        rows = feed.datasets[branch].rows(numbers, readers=self.share.world, cancel=self.cancel)
        info = np.zeros(len(numbers), INFO)
        info["branch"], info["number"] = branch, numbers
        info["shard"], info["piece"] = rows.shard, -1
        cells, chosen = fill_slots(feed.slots[branch], rows.fields, rows.cells)
        return Samples(info, rows.keys, cells, chosen, None, feed.fields)

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Other entries of the same groups, chosen without regard to rank or batch size."""
        groups, key = self.definition.groups, derive(self._key, "substitute", attempt)
        owners, draws = bad.info["group"].tolist(), scramble(bad.info["entry"], key).tolist()
        if attempt > _TRIES_IN_A_BUCKET and len(groups) > 1:
            # The whole bucket is bad. Its rows all take one sample, so their sizes agree.
            draws = scramble(bad.info["group"], key).tolist()
            owners = [(draw >> 32) % len(groups) for draw in draws]
        entries = [
            groups[group].entries(np.array([draw % groups[group].count]))
            for group, draw in zip(owners, draws, strict=True)
        ]
        samples = self._lookup(np.concatenate(entries))
        samples.info["group"] = owners
        return samples

    def shard_name(self, samples: Samples, row: int) -> str:
        info = samples.info[row]
        return self._feed.datasets[info["branch"]].shard(info["shard"]).name

    def stored_fields(self, samples: Samples, row: int) -> list[str]:
        rows = self._feed.datasets[samples.info["branch"][row]].rows(samples.info["number"][[row]])
        return [rows.fields[at] for at in np.flatnonzero(rows.cells["size"][0] >= 0)]
