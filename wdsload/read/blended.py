"""The feed for a blend: its plan is endless, and its sources may change from state to state."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wdsload.common.arguments import whole
from wdsload.dataset.dataset import Dataset
from wdsload.errors import StateError, UsageError
from wdsload.plan.blend.rounds import PoolRecord
from wdsload.plan.blend.state import BatchKind, BlendPosition, BlendSetting, has_debts, saved_blend
from wdsload.plan.blend.steps import MOST_STEPS, Contents, SourceRecord
from wdsload.plan.hashing import derive, scramble, uniform
from wdsload.plan.order import FULL_SHUFFLE_BYTES, RUN_BYTES
from wdsload.plan.packs import Packs, default_run, ranges
from wdsload.plan.schedule import Group, Steps, window_spans
from wdsload.plan.selection import Everything, Resolved, digest
from wdsload.plan.state import Position
from wdsload.read.feed import Explanation, RankShare
from wdsload.read.indexed import IndexedFeed, describe_runs
from wdsload.spec.definition import BlendPart, Definition

_MOST_COMPARED = 2**18  # of a source's entries, evenly spaced, to tell whether it has only grown
_JUDGED_SHARE = 1 / 16  # a lighter source cannot make whole batches alike
_ROWS_A_SOURCE = 32  # in a window, since each source costs some Python


class _Source(NamedTuple):
    """A part of the blend, with its place in the whole."""

    part: BlendPart
    first: int  # its first entry among the blend's
    datasets: list[Dataset]
    pools: list[tuple[int, Group]]  # each one's bucket, and its members among the source's entries

    @property
    def sample_bytes(self) -> float:
        return max(self.part.selection.nbytes / max(self.part.selection.distinct, 1), 1)

    @property
    def entry_bytes(self) -> float:
        return self.sample_bytes * (self.part.packs.mean_samples if self.part.packs else 1)

    def entry(self, pool: Group, draw: int) -> int:
        """The entry of the blend that a random number picks from one of its pools."""
        if self.part.packs:
            return self.first + draw % self.part.selection.count
        return self.first + int(pool.entries(np.array([draw % pool.count]))[0])

    def digest(self, shards: tuple[int, ...], count: int) -> str:
        """Of its first shards, and of what its first entries stand for."""
        is_whole = isinstance(self.part.selection, Everything)
        return self._digest(shards, count, None if is_whole else self._compared(count)[1])

    def begins_with(self, before: Contents) -> bool:
        """A choice that keeps every sample, such as a saved one, is like no choice."""
        shards, count = before.shards, before.counts[-1]
        if self.digest(shards, count) == before.digest:
            return True
        entries, found = self._compared(count)
        is_whole = not found.branch.any() and np.array_equal(found.number, entries)
        digests = (self._digest(shards, count, each) for each in (None, found))
        return is_whole and before.digest in digests

    def _compared(self, count: int) -> tuple[np.ndarray, Resolved]:
        entries = np.arange(count - 1, -1, -(count // _MOST_COMPARED + 1))
        return entries, self.part.selection.resolve(entries, 0)

    def _digest(self, shards: tuple[int, ...], count: int, found: Resolved | None) -> str:
        pairs, packs = zip(self.datasets, shards, strict=True), self.part.packs
        parts: list[int | str] = [dataset.fingerprint_of(first) for dataset, first in pairs]
        if found is not None:
            parts += [digest(found.branch), digest(found.number)]
        for members in (group.members for _, group in self.pools):
            if members is not None and members[0] < count:
                parts.append(digest(members[members < count]))
        return f"{derive(*parts, packs.identity(count) if packs else None):016x}"


class BlendedFeed(IndexedFeed):
    """The blend's plan gives members of each source's pools. The rest is as for any index."""

    start: BlendPosition
    has_epochs = False

    def __init__(self, definition: Definition, share: RankShare) -> None:
        self._sources = {source.part.name: source for source in _sources(definition)}
        self._firsts = np.array([source.first for source in self._sources.values()])
        self._name_keys = np.array([*map(derive, self._sources)], np.uint64)
        self._packs: dict[tuple[str, tuple[int, ...]], Packs] = {}
        self._shortened: set[str] = set()  # the sources whose run is not that of their size
        self._kind: BatchKind = "rows"
        if definition.buckets is not None:
            self._kind = "whole-buckets" if definition.drop_last else "buckets"
        super().__init__(definition, share)

    def _first_position(self) -> BlendPosition:
        assert self.definition.shuffle is not None
        records = tuple(map(self._record, self._sources.values()))
        return BlendSetting(records, self.definition.shuffle.seed, self._kind).position(0)

    def _record(self, source: _Source) -> SourceRecord:
        """As if the source had never been drawn from."""
        part, count = source.part, source.part.selection.count
        shards = tuple(dataset.shard_count for dataset in source.datasets)
        identity = f"{part.selection.identity:016x}"
        contents = Contents(identity, source.digest(shards, count), shards, (count,))
        pools = tuple(PoolRecord(group.count, self.share.sizes[at]) for at, group in source.pools)
        fills_none = all(pool.members < pool.size for pool in pools)
        if self._kind == "whole-buckets" and part.share and fills_none:
            raise UsageError(
                f"Source {part.name!r} of the blend fills no batch of any bucket, so drop_last "
                "would leave nothing of it. Use a smaller size, or drop_last=False."
            )
        # A source of less than one run would only be turned, so it is shuffled in full.
        is_small = self.definition.selection.nbytes <= FULL_SHUFFLE_BYTES
        is_small |= part.selection.nbytes <= RUN_BYTES
        samples = 1 if is_small else max(round(RUN_BYTES / source.sample_bytes), 1)
        run, is_permuted = default_run(samples, part.packs)
        if part.run is not None:
            run, is_permuted = part.run, False
        elif part.share >= _JUDGED_SHARE:
            varied = self._varied_run(run, part.selection, part.packs, source.datasets, part.name)
            if varied != run:
                run = varied
                self._shortened.add(part.name)
        return SourceRecord(part.name, part.share, run, is_permuted, contents, pools)

    def restored(self, position: Position, state: object) -> BlendPosition:
        saved = saved_blend(state)
        known = {record.name: record for record in saved.setting.sources}
        wanted = [
            self._resumed(known[record.name], record, saved.step)
            if record.name in known
            else record
            for record in self.start.setting.sources
            if record.share
        ]
        changed = saved.setting.changed(saved.step, wanted, self._kind, has_debts(state))
        return changed.position(saved.step)

    def _resumed(self, old: SourceRecord, new: SourceRecord, step: int) -> SourceRecord:
        """A state's run wins over a shortened one."""
        new = self._grown(old, new)
        if new.name not in self._shortened or not (step or old.run != new.run):
            return new
        self.refusals.pop(new.name, None)
        return new._replace(run=old.run, is_permuted=old.is_permuted)

    def _grown(self, old: SourceRecord, new: SourceRecord) -> SourceRecord:
        """`new`, if it begins with all that `old` had."""
        source, before, now = self._sources[new.name], old.contents, new.contents
        count, is_alike = before.counts[-1], len(before.shards) == len(now.shards)
        is_same_size = (count, before.shards) == (now.counts[-1], now.shards)
        if is_same_size:
            is_alike = before.identity == now.identity and (
                before.digest == now.digest or source.begins_with(before)
            )
        else:
            is_alike = is_alike and count <= now.counts[-1] and source.begins_with(before)
        if not is_alike and is_same_size:
            raise StateError(
                f"Source {new.name!r} of the blend has {count:,} samples, as when this state was "
                "saved, but other shards, another choice of samples, or other buckets or packs. "
                "Build it as it was, or give it a new name, under which it starts afresh."
            )
        if not is_alike:
            raise StateError(
                f"Source {new.name!r} of the blend has changed since this state was saved, and not "
                f"only by growing: it had {count:,} samples in {sum(before.shards):,} shards, and "
                f"has {now.counts[-1]:,} in {sum(now.shards):,}. Its old shards, and the samples, "
                "buckets and lengths taken from them, must be the same and come first; so they are "
                "not after split without by=, repeat, mix, balance or weighted. Open it as it was, "
                "or give it a new name, under which it starts afresh."
            )
        if source.part.packs is None:
            return new
        counts = before.counts if count == now.counts[-1] else (*before.counts, *now.counts)
        new = new._replace(contents=now._replace(counts=counts))
        return new._replace(pools=(new.pools[0]._replace(members=self._packs_of(new).count),))

    def _packs_of(self, record: SourceRecord) -> Packs:
        packs, cuts = self._sources[record.name].part.packs, record.contents.counts[:-1]
        assert packs is not None
        if (record.name, cuts) not in self._packs:
            self._packs[record.name, cuts] = packs.cut_at(cuts)
        return self._packs[record.name, cuts]

    def steps_left(self, position: Position) -> None:
        return None

    def drawn(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        """As the weights give them, without end."""
        pools, ends = self._weighted_pools
        draws = scramble(np.array(places), derive("spot check"))
        chosen = ends.searchsorted(uniform(draws, "pool") * ends[-1], "right")
        entries = [
            pools[at][0].entry(pools[at][2], draw)
            for at, draw in zip(chosen, draws.tolist(), strict=True)
        ]
        return np.array(entries), np.array([pools[at][1] for at in chosen])

    @functools.cached_property
    def _weighted_pools(self) -> tuple[list[tuple[_Source, int, Group]], np.ndarray]:
        """Every pool with its source and bucket, and the running sum of their weights."""
        pools = [(source, *pool) for source in self._sources.values() for pool in source.pools]
        weights = (
            _samples_drawn(source.part) * pool.count / sum(each.count for _, each in source.pools)
            for source, _, pool in pools
        )
        return pools, np.cumsum([*weights])

    def planned(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        rows = max(rows, _ROWS_A_SOURCE * len(self._sources))
        each = max(rows * self.share.world // max(self.share.sizes), 1)
        for first, stop in window_spans(MOST_STEPS if steps is None else steps, each):
            yield self._steps(position, first, stop)

    def planned_at(self, position: Position, step: int) -> Steps:
        whole("The step of a blend", position.step + step, 0, MOST_STEPS)
        return self._steps(position, step, step + 1)

    def _steps(self, position: Position, first: int, stop: int) -> Steps:
        setting, (_, rank, world) = _setting(position), self.share[:3]
        drawn = setting.blending.steps(position.step + first, position.step + stop, rank, world)
        entries, groups = np.empty_like(drawn.members), np.empty_like(drawn.members)
        counts, packed = np.ones_like(entries), []
        order = np.lexsort((drawn.pools, drawn.sources))
        is_new = (np.diff(drawn.sources[order]) != 0) | (np.diff(drawn.pools[order]) != 0)
        for rows in np.split(order, np.flatnonzero(is_new) + 1):
            record = setting.sources[drawn.sources[rows[0]]]
            source = self._sources[record.name]
            groups[rows], pool = source.pools[drawn.pools[rows[0]]]
            if source.part.packs is None:
                entries[rows] = source.first + pool.entries(drawn.members[rows])
            else:
                counts[rows], samples = self._packs_of(record).samples(drawn.members[rows])
                packed.append((rows, source.first + samples))
        firsts = np.cumsum([0, *drawn.sizes[:-1]])
        steps = Steps(entries, drawn.valid, drawn.sizes, groups[firsts].tolist(), drawn.rounds)
        if not packed:
            return steps
        entries, starts = entries.repeat(counts), counts.cumsum() - counts
        for rows, samples in packed:
            entries[ranges(starts[rows], counts[rows])] = samples
        return steps.unpacked(counts, entries)

    def seeds(
        self, position: Position, entries: np.ndarray, epochs: np.ndarray | int, salt: int
    ) -> np.ndarray:
        """They stay the same when other sources come, go or grow."""
        owners = self._firsts.searchsorted(entries, "right") - 1
        rounds = scramble(np.broadcast_to(epochs, len(entries)), derive("samples", position.seed))
        own = scramble(entries - self._firsts[owners], salt)
        return scramble(scramble(rounds ^ self._name_keys[owners], 0) ^ own, 0)

    def substitute(self, position: Position, bad: np.ndarray, attempt: int) -> tuple[int, int]:
        """Of the same source and bucket, so that the weights hold, unless those are all bad."""
        owner = int(self._firsts.searchsorted(bad["entry"][0], "right")) - 1
        source, group = [*self._sources.values()][owner], int(bad["group"][0])
        # A pack is merged as its first row's source says, so that row must stay of its source.
        if attempt > self.tries_in_a_bucket and source.part.packs is None:
            # A bucket's rows all take one sample, so their sizes agree.
            own = bad["seed" if self.definition.buckets is None else "group"]
            place = int(scramble(own, derive("any source", attempt))[0]) >> 2
            entries, groups = self.drawn(range(place, place + 1))
            return int(entries[0]), int(groups[0])
        draw = int(scramble(bad["seed"], derive("substitute", attempt))[0])
        return source.entry(dict(source.pools)[group], draw), group

    def lanes(self, position: Position) -> int:
        return -(-_setting(position).blending.lanes // self.share.world)

    def entry_bytes(self, position: Position) -> float:
        """Of the source whose runs are the longest, since a window must see one to its end."""
        longest = max((each for each in _setting(position).sources if each.share), key=_run)
        return self._sources[longest.name].entry_bytes

    @property
    def samples_an_entry(self) -> float:
        return sum(_samples_drawn(source.part) for source in self._sources.values())

    def _order(self, position: Position) -> Explanation:
        lines = [("order", f"a blend with seed {position.seed}, at step {position.step:,}")]
        for record in _setting(position).blending.records_at(position.step):
            members, left = (sum(getattr(p, n) for p in record.pools) for n in ("members", "left"))
            runs = describe_runs(record.run, record.is_permuted)
            progress = f"{members - left:,} of {members:,} entries into round {record.round:,}"
            weight = f"weight {float(record.share):.4g}" if record.share else "left out"
            lines.append(("source", f"{record.name!r}: {weight}, {progress}, {runs}"))
        return lines


def _samples_drawn(part: BlendPart) -> float:
    """For each row of the blend."""
    return float(part.share) * (part.packs.mean_samples if part.packs else 1)


def _run(record: SourceRecord) -> int:
    return record.run


def _setting(position: Position) -> BlendSetting:
    assert isinstance(position, BlendPosition)
    return position.setting


def _sources(definition: Definition) -> Iterator[_Source]:
    branches, first = iter(definition.branches), 0
    for part in definition.blend:
        datasets = [each.indexed() for each in itertools.islice(branches, part.selection.branches)]
        stop = first + part.selection.count
        pools = [(0, Group(part.packs.count if part.packs else part.selection.count))]
        if definition.buckets is not None:
            pools = []
            for number, bucket in enumerate(definition.buckets):
                members = bucket.members
                assert members is not None
                if len(own := members[slice(*members.searchsorted([first, stop]))] - first):
                    pools.append((number, Group(len(own), bucket.name, own)))
            pools.sort(key=lambda pool: pool[1].entries(np.array([0]))[0])
        yield _Source(part, first, datasets, pools)
        first = stop
