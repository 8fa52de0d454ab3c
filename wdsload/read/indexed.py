"""The feed for indexed shards. It follows any plan, and only chooses how to read."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.plan.hashing import derive, scramble
from wdsload.plan.lanes import permuted_grain
from wdsload.plan.order import FULL_SHUFFLE_BYTES
from wdsload.plan.packs import PENDING
from wdsload.plan.permutation import Permutation
from wdsload.plan.position import Position
from wdsload.plan.schedule import Steps
from wdsload.read.feed import Explanation, Feed, RankShare, Supply
from wdsload.read.held import Keeping
from wdsload.read.joined_fields import JoinedLocalReader
from wdsload.read.local import KeptFiles, LocalReader
from wdsload.read.lookup import IndexLookup
from wdsload.read.picture_checks import PictureChecks
from wdsload.read.planning import plan_for
from wdsload.read.remote import CONNECTIONS, MOST_HELD, KeptPieces, RemoteReader, piece_limit
from wdsload.read.samples import Samples, Window
from wdsload.read.scattered import ScatteredReader
from wdsload.spec.definition import Definition
from wdsload.storage.backend import REQUEST_BYTES

_WINDOW_ROWS = 4096
_ROWS_A_DATASET = 1024
_MOST_LOCAL_ROWS = 2**15
_MAX_WINDOW_ROWS = 2**18
_WINDOW_BYTES = 128 * 2**20
_PEERS_AT_ONCE = 256
_ROOM_TO_HOLD = 1.5  # times the held samples, since the next are on their way
_TURNS_APART = 8  # at most, for two uses of a sample; times the samples that are mixed with it


class IndexedFeed(Feed):
    """The plan says which entries each step has, and the indexes say where their bytes lie."""

    def __init__(self, definition: Definition, share: RankShare) -> None:
        super().__init__(definition, share)
        self.lookup = IndexLookup(definition, share.world)
        self.plan = plan = plan_for(definition, share)
        self.start, self.refusals, self.no_length = plan.start, plan.refusals, plan.no_length
        self.fields, self.check_pictures = self.lookup.fields, PictureChecks(definition).check
        self._has_warned = False
        self.clear()

    def clear(self) -> None:
        self.kept_files: KeptFiles = {}
        self.kept_pieces: KeptPieces = {}

    def resumed(self, saved: Position) -> Position:
        return self.plan.resumed(saved)

    def steps_left(self, position: Position) -> int | None:
        return self.plan.steps_left(position)

    def padding_steps(self) -> int:
        return self.plan.padding_steps()

    def supply(self, position: Position, steps: int | None = None) -> Supply:
        self.plan.check_runs()
        return _IndexedSupply(self, position, steps)

    def pick(self, position: Position, steps: Sequence[int], salt: int = 0) -> Supply:
        return _IndexedSupply(self, position, picked=steps, salt=salt)

    def keeps_all(self, position: Position) -> bool:
        """A full shuffle of small data would otherwise cost a request or a system call a sample."""
        if position.is_sticky and self.share.world > 1 and not self.lookup.is_local:
            return False  # a rank fetches its own share, in long ranges
        nbytes = sum(dataset.nbytes for dataset in self.lookup.datasets)
        is_full_shuffle = position.seed is not None and position.run == 1
        fits = nbytes <= min(FULL_SHUFFLE_BYTES, self.share.lookahead) and not self.lookup.is_joined
        is_held = bool(self.kept_files or self.kept_pieces)
        return is_full_shuffle and fits and (not position.history or is_held)

    def warn_of_lookahead(self, needed: float, run: int | None = None) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("wdsload").warning(
                "This shuffle keeps fetched samples until their turn comes, for which lookahead is "
                "too small, so it takes many more requests. Pass load(lookahead='%dMiB')%s.",
                needed // 2**20 + 1,
                f", or shuffle(run={run}), which takes neighbours in their stored order"
                if run
                else "",
            )

    def explain(self, position: Position) -> Explanation:
        ahead = self.share.lookahead / 2**20
        reading = f"long ranges on {CONNECTIONS} connections or more, up to {ahead:,.0f} MiB ahead"
        if self.lookup.is_local:
            reading = "local files"
        elif self.keeps_all(position):
            reading = "fetched whole and kept in memory, since the data is small"
        order = self.plan.explain(position)
        return [*order, ("read", f"{reading}; every field's checksum is verified")]


class _IndexedSupply(Supply):
    def __init__(
        self,
        feed: IndexedFeed,
        position: Position,
        steps: int | None = None,
        picked: Sequence[int] | None = None,
        salt: int = 0,
    ) -> None:
        super().__init__(feed, position)
        self._feed, self._plan, self._lookup = feed, feed.plan, feed.lookup
        self._position, self._picked, self._salt = position, picked, salt
        self._steps, self._rows_planned = steps, 0
        self.entries = feed.definition.selection.count
        has_next_epoch = steps is not None and steps > (feed.steps_left(position) or 0)
        self._keeps_all = feed.keeps_all(position.at_start(0) if has_next_epoch else position)
        lookup, branches = feed.lookup, feed.lookup.branches
        if lookup.is_local and lookup.is_joined:
            self.reader = JoinedLocalReader(branches, None)
        elif lookup.is_local:
            self.reader = LocalReader(branches, feed.kept_files if self._keeps_all else None)
        elif lookup.is_joined or any(dataset.is_scattered for dataset in lookup.datasets):
            self.reader = ScatteredReader(branches, self.cancel, feed.share.lookahead)
        else:
            self.reader = RemoteReader(branches, self.cancel, feed.share.lookahead)
        self.reader.barriers = lookup.barriers

    @property
    def rows(self) -> int:
        epoch = max(self.entries // self.share.world, 1)
        return epoch * max(self._rows_planned // epoch, 1)

    def windows(self) -> Iterator[Window]:
        plan, lookup, position, reader = self._plan, self._lookup, self._position, self.reader

        def looked_up(rows: int) -> Iterator[Window]:
            entries = min(rows, math.ceil(_MAX_WINDOW_ROWS / plan.samples_an_entry))
            return map(self._window, plan.windows(position, entries, self._steps))

        # Each dataset costs a window some Python, however few of its rows there are.
        samples = min(max(_WINDOW_ROWS, _ROWS_A_DATASET * len(lookup.datasets)), _MOST_LOCAL_ROWS)
        local_rows = math.ceil(samples / plan.samples_an_entry)

        if self._picked is not None:
            yield self._window(Steps.joined([plan.step_at(position, at) for at in self._picked]))
        elif not isinstance(reader, RemoteReader):
            yield from looked_up(local_rows)
        elif self._keeps_all:
            numbers = enumerate(np.arange(dataset.count) for dataset in lookup.datasets)
            everything = [lookup.of_branch(at, each, self.cancel) for at, each in numbers]
            yield from reader.whole(looked_up(local_rows), everything, self._feed.kept_pieces)
        elif holding := plan.holding(position):
            lanes, size = plan.lanes(position), plan.entry_bytes(position)
            # A sample is kept only if each window uses it again.
            rows = max(self._rows_to_see(lanes), math.ceil(_TURNS_APART * lanes * holding.samples))
            piece = math.ceil((2 * holding.run - 1) * size)
            yield from reader.ahead(
                looked_up(rows), lanes, keeping=Keeping(piece, self._budget_for)
            )
        else:
            lanes = plan.lanes(position)
            permuted = self._permuted_at_once(lanes)
            windows = looked_up(max(self._rows_to_see(lanes), lanes * permuted))
            if any(branch.merging for branch in self.definition.branches):
                permuted = math.ceil((permuted + PENDING) * plan.samples_an_entry)
            yield from reader.ahead(windows, lanes, permuted, position.is_shared)

    def _budget_for(self, held: int) -> int:
        """What the reader may hold, where the windows' samples take so many bytes."""
        share = self.share
        budget = max(share.lookahead, min(int(_ROOM_TO_HOLD * held), share.spare_memory))
        if held > budget * MOST_HELD:
            self._feed.warn_of_lookahead(2 * held)  # later samples may be larger
        return budget

    def _permuted_at_once(self, lanes: int) -> int:
        """The most neighbours that a lane takes out of order: two sweeps, at its end."""
        position, budget = self._position, self.share.lookahead
        if not position.is_permuted:
            return 0
        size = self._plan.entry_bytes(position)
        most = 2 * permuted_grain(position.run, position.run, lanes * self.share.world).sweep
        if spread := self._plan.shared_spread(position):
            # Buckets drift further apart. A sample that cannot be held takes a request of its own.
            needed = lanes * spread * size
            if (1 - budget / needed) * REQUEST_BYTES > 2 * size:
                self._feed.warn_of_lookahead(2 * needed)
            return max(most, int(spread * min(budget / needed, 1)))
        if (needed := lanes * most * size) > budget:
            self._feed.warn_of_lookahead(needed, position.run)
        return most

    def _rows_to_see(self, lanes: int) -> int:
        """Enough that a piece which starts in one window ends within the next."""
        mean, budget = self._plan.entry_bytes(self._position), self.share.lookahead
        piece_rows = min(piece_limit(budget, lanes) / mean, self._position.run)
        rows = max(1.25 * lanes * piece_rows, min(_WINDOW_BYTES, budget / 4) / mean)
        return int(rows) + 1

    def _window(self, steps: Steps) -> Window:
        samples = self._samples(steps.entries, steps.epochs, self._plan.buckets_of(steps))
        if groups := self.definition.groups:  # a row that fills a group up is augmented afresh
            places = fillers = np.flatnonzero(~steps.valid)
            if self._picked is not None and len(self._picked) == len(samples):  # single rows
                places = np.take(self._picked, fillers)
            samples.info["seed"][fillers] ^= scramble(places % groups.size, derive("filler"))
        samples.info["valid"] = steps.valid & ~samples.info["excluded"]
        samples.info["continues"] = steps.continues
        if steps.parts is not None:
            samples.info["part"] = steps.parts
        self._rows_planned += len(samples)
        return Window(samples, steps.sizes)

    def _samples(
        self, entries: np.ndarray, epochs: np.ndarray | int, buckets: np.ndarray
    ) -> Samples:
        samples = self._lookup.samples(entries, self._position.epoch, epochs, self.cancel)
        samples.info["seed"] = self._plan.seeds(self._position, entries, epochs, self._salt)
        samples.info["bucket"] = buckets
        return samples

    def substitutes(self, bad: Samples, attempt: int) -> Samples:
        """Other entries of the same buckets, chosen without regard to rank or batch size."""
        infos = (bad.info[row : row + 1] for row in range(len(bad)))
        chosen = np.array([self._plan.substitute(self._position, info, attempt) for info in infos])
        samples = self._samples(chosen[:, 0], bad.info["epoch"], chosen[:, 1])
        samples.info["continues"] = bad.info["continues"]
        return samples

    def peers(self, bad: Samples) -> Iterator[Samples]:
        entries = self._plan.peers(bad.info)
        order = Permutation(len(entries), derive("peers"))
        for first in range(0, len(entries), _PEERS_AT_ONCE):
            some = entries[order.at(np.arange(first, min(first + _PEERS_AT_ONCE, len(entries))))]
            samples = self._samples(some, int(bad.info["epoch"][0]), bad.info["bucket"])
            yield samples[~samples.info["excluded"]]

    def spot_check(self, places: range) -> Samples:
        entries, buckets = self._plan.spot_check(places)
        samples = self._samples(entries, 0, buckets)
        return samples[~samples.info["excluded"]]

    def shard_name(self, samples: Samples, row: int) -> str:
        info = samples.info[row]
        return self._lookup.datasets[info["branch"]].shard_name(info["shard"])

    def stored_fields(self, samples: Samples, row: int) -> list[str]:
        return self._lookup.stored_fields(samples, row)
