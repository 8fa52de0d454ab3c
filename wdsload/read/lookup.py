"""One pass over indexed shards: from planned entries to rows of the indexes, and their reader."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wdsload.columns.join.added_fields import joined_cells
from wdsload.plan.lanes import permuted_grain
from wdsload.plan.packs import PENDING
from wdsload.plan.schedule import Steps
from wdsload.plan.selection import Resolved
from wdsload.plan.state import Position
from wdsload.read.feed import Supply
from wdsload.read.joined_fields import JoinedLocalReader
from wdsload.read.local import LocalReader
from wdsload.read.remote import RemoteReader, piece_limit
from wdsload.read.samples import INFO, Samples, Window, fill_slots, scatter
from wdsload.read.scattered import ScatteredReader
from wdsload.storage.backend import REQUEST_BYTES
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

if TYPE_CHECKING:
    from wdsload.read.indexed import IndexedFeed

_WINDOW_ROWS = 4096
_ROWS_A_DATASET = 1024
_MOST_LOCAL_ROWS = 2**15
_MAX_WINDOW_ROWS = 2**18
_WINDOW_BYTES = 128 * 2**20


class IndexedSupply(Supply):
    """One pass. It follows its feed's plan exactly, and only chooses how far ahead to look."""

    def __init__(
        self,
        feed: "IndexedFeed",
        position: Position,
        steps: int | None = None,
        picked: Sequence[int] | None = None,
        salt: int = 0,
    ) -> None:
        super().__init__(feed)
        self._feed, self._position, self._picked, self._salt = feed, position, picked, salt
        self._steps, self._rows_planned = steps, 0
        self.entries = feed.definition.selection.count
        has_next_epoch = steps is not None and steps > (feed.steps_left(position) or 0)
        self._keeps_all = feed.keeps_all(position.at_start(0) if has_next_epoch else position)
        branches = feed.sources
        if feed.is_local and feed.is_joined:
            self.reader = JoinedLocalReader(branches, None)
        elif feed.is_local:
            kept = feed.kept_files if self._keeps_all else None
            self.reader = LocalReader(branches, kept)
        elif feed.is_joined or any(dataset.is_scattered for dataset in feed.datasets):
            self.reader = ScatteredReader(branches, self.cancel, feed.share.lookahead)
        else:
            self.reader = RemoteReader(branches, self.cancel, feed.share.lookahead)

    @property
    def rows(self) -> int:
        epoch = max(self.definition.selection.count // self.share.world, 1)
        return epoch * max(self._rows_planned // epoch, 1)

    def windows(self) -> Iterator[Window]:
        feed, position, reader = self._feed, self._position, self.reader

        def looked_up(rows: int) -> Iterator[Window]:
            entries = min(rows, math.ceil(_MAX_WINDOW_ROWS / feed.samples_an_entry))
            return map(self._window, feed.planned(position, entries, self._steps))

        # Each dataset costs a window some Python, however few of its rows there are.
        samples = min(max(_WINDOW_ROWS, _ROWS_A_DATASET * len(feed.datasets)), _MOST_LOCAL_ROWS)
        local_rows = math.ceil(samples / feed.samples_an_entry)

        if self._picked is not None:
            steps = [feed.planned_at(position, at) for at in self._picked]
            yield self._window(Steps.joined(steps))
        elif not isinstance(reader, RemoteReader):
            yield from looked_up(local_rows)
        elif self._keeps_all:
            numbers = (np.arange(dataset.count) for dataset in feed.datasets)
            everything = [self._of_branch(at, each) for at, each in enumerate(numbers)]
            yield from reader.whole(looked_up(local_rows), everything, feed.kept_pieces)
        else:
            lanes = feed.lanes(position)
            permuted = self._permuted_at_once(lanes)
            windows = looked_up(max(self._rows_to_see(lanes), lanes * permuted))
            if any(branch.merging for branch in self.definition.branches):
                permuted = math.ceil((permuted + PENDING) * feed.samples_an_entry)
            yield from reader.ahead(windows, lanes, permuted, position.is_shared)

    def _permuted_at_once(self, lanes: int) -> int:
        """The most neighbours that a lane takes out of order: two blocks, at its end."""
        feed, position, budget = self._feed, self._position, self.share.lookahead
        if not position.is_permuted:
            return 0
        size = feed.entry_bytes(position)
        most = 2 * permuted_grain(position.run, position.run, lanes * self.share.world).block
        if position.is_shared and (shared := feed.schedule(position).shared):
            # Buckets drift further apart. A sample that cannot be held takes a request of its own.
            needed = lanes * shared.spread * size
            if (1 - budget / needed) * REQUEST_BYTES > 2 * size:
                feed.warn_of_lookahead(2 * needed)
            return max(most, int(shared.spread * min(budget / needed, 1)))
        if (needed := lanes * most * size) > budget:
            feed.warn_of_lookahead(needed, position.run)
        return most

    def _rows_to_see(self, lanes: int) -> int:
        """Enough that a piece which starts in one window ends within the next."""
        mean, budget = self._feed.entry_bytes(self._position), self.share.lookahead
        piece_rows = min(piece_limit(budget, lanes) / mean, self._position.run)
        rows = max(1.25 * lanes * piece_rows, min(_WINDOW_BYTES, budget / 4) / mean)
        return int(rows) + 1

    def _window(self, steps: Steps) -> Window:
        samples = self._lookup(steps.entries, steps.epochs)
        samples.info["valid"], samples.info["continues"] = steps.valid, steps.continues
        samples.info["group"] = np.repeat(steps.groups, steps.sizes)
        self._rows_planned += len(samples)
        return Window(samples, steps.sizes)

    def _lookup(self, entries: np.ndarray, epochs: np.ndarray | int) -> Samples:
        found = self._resolve(entries, epochs)
        seeds = self._feed.seeds(self._position, entries, epochs, self._salt)
        if len(self._feed.datasets) == 1:
            samples = self._of_branch(0, found.number)
        else:

            def part(branch: int) -> tuple[np.ndarray, Samples]:
                rows = np.flatnonzero(found.branch == branch)
                return rows, self._of_branch(branch, found.number[rows])

            threads = 1 if self._feed.is_local else MAX_REQUESTS
            parts = map_threads(part, np.unique(found.branch).tolist(), threads)
            samples = scatter(parts, len(entries))
        samples.info["entry"], samples.info["epoch"], samples.info["seed"] = entries, epochs, seeds
        samples.variants = found.variant
        samples.attached = self._feed.attacher.values(found.branch, found.number)
        return samples

    def _resolve(self, entries: np.ndarray, epochs: np.ndarray | int) -> Resolved:
        selection = self.definition.selection
        # Buckets were filled with the samples of epoch 0.
        if not selection.moves or self.definition.buckets is not None:
            return selection.resolve(entries, 0)
        branch, number, variant = np.empty_like(entries), np.empty_like(entries), None
        for later, rows in rows_by_value(epochs):
            found = selection.resolve(entries[rows], self._position.epoch + later)
            branch[rows], number[rows] = found.branch, found.number
            if found.variant is not None:
                variant = np.empty(len(entries), object) if variant is None else variant
                variant[rows] = found.variant
        return Resolved(branch, number, variant)

    def _of_branch(self, branch: int, numbers: np.ndarray) -> Samples:
        feed = self._feed
        rows = feed.datasets[branch].rows(numbers, readers=self.share.world, cancel=self.cancel)
        info = np.zeros(len(numbers), INFO)
        info["branch"], info["number"] = branch, numbers
        info["shard"], info["piece"] = rows.shard, -1
        cells, origins = joined_cells(feed.sources[branch], numbers, rows, self.share.world)
        cells, chosen = fill_slots(feed.slots[branch], feed.fields[branch], cells)
        origins = None if origins is None else np.take_along_axis(origins, chosen, 1)
        return Samples(info, rows.keys, cells, chosen, None, feed.fields, origins=origins)

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Other entries of the same groups, chosen without regard to rank or batch size."""
        infos = (bad.info[row : row + 1] for row in range(len(bad)))
        chosen = np.array([self._feed.substitute(self._position, info, attempt) for info in infos])
        samples = self._lookup(chosen[:, 0], bad.info["epoch"])
        samples.info["group"], samples.info["continues"] = chosen[:, 1], bad.info["continues"]
        return samples

    def spot_check(self, places: range) -> Samples:
        entries, groups = self._feed.drawn(places)
        samples = self._lookup(entries, 0)
        samples.info["group"] = groups
        return samples

    def shard_name(self, samples: Samples, row: int) -> str:
        info = samples.info[row]
        return self._feed.datasets[info["branch"]].shard(info["shard"]).name

    def stored_fields(self, samples: Samples, row: int) -> list[str]:
        branch, numbers = self._feed.sources[samples.info["branch"][row]], samples.info["number"]
        cells, _ = joined_cells(branch, numbers[[row]], branch.indexed().rows(numbers[[row]]))
        return [branch.fields[at] for at in np.flatnonzero(cells["size"][0] >= 0)]


def rows_by_value(values: np.ndarray | int) -> Iterator[tuple[int, np.ndarray | slice]]:
    if isinstance(values, int):
        return iter([(values, slice(None))])
    return ((value, np.flatnonzero(values == value)) for value in np.unique(values).tolist())
