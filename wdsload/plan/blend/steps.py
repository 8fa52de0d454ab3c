"""The endless steps of a blend, from the records of its sources at its last change."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from wdsload.plan.blend.draws import TICKS, Draws, Ticks
from wdsload.plan.blend.rounds import PoolRecord, Rounds
from wdsload.plan.lanes import Grain, permuted_grain

MOST_STEPS = 2**40
_MILLION = 10**6


class Contents(NamedTuple):
    """Enough of a source to tell later whether it has only grown."""

    identity: str
    digest: str  # of its shards, and of the samples that its entries stand for
    shards: tuple[int, ...]  # how many each of its datasets has
    counts: tuple[int, ...]  # its samples: at first, and after each growth if it is packed


class SourceRecord(NamedTuple):
    name: str
    share: Fraction  # 0 for one that was dropped
    run: int
    is_permuted: bool
    contents: Contents
    pools: tuple[PoolRecord, ...]
    round: int = 0
    owed: int = 0  # with buckets: what it is owed beyond its pools' debts, in the same unit


class BlendSteps(NamedTuple):
    """Consecutive steps of one rank, their rows joined."""

    sources: np.ndarray
    pools: np.ndarray
    members: np.ndarray
    rounds: np.ndarray
    valid: np.ndarray
    sizes: list[int]  # rows, per step


class Blending(ABC):
    """Every rank computes the same steps alone, and any step without those before it."""

    def __init__(self, sources: Sequence[SourceRecord], seed: int, origin: int) -> None:
        """`origin` is the step at which the records hold."""
        self._sources, self._origin = sources, origin
        draws = {place: Draws(ticks) for place, ticks in self._ticks() if ticks.start < ticks.stop}
        self.lanes = sum(len(each.rows) for each in draws.values())
        self._rounds: dict[tuple[int, int], Rounds] = {}
        for (number, pool), own in draws.items():
            source = sources[number]
            record, grain = source.pools[pool], Grain(source.run, 1)
            if source.is_permuted:
                grain = permuted_grain(source.run, record.members // len(own.rows), self.lanes)
            name = f"blend {seed} {pool} {source.name}"
            self._rounds[number, pool] = Rounds(record, name, source.round, own, grain)

    @abstractmethod
    def _ticks(self) -> Iterator[tuple[tuple[int, int], Ticks]]:
        """For each source and pool that is drawn from."""

    @abstractmethod
    def steps(self, first: int, stop: int, rank: int, world: int) -> BlendSteps: ...

    @abstractmethod
    def records_at(self, step: int) -> list[SourceRecord]:
        """How far each source has come before that step."""


class BlendedRows(Blending):
    """Each batch has every source's share of rows. A round may end at any row."""

    def _ticks(self) -> Iterator[tuple[tuple[int, int], Ticks]]:
        before = Fraction()
        for number, source in enumerate(self._sources):
            if source.share:
                size = source.pools[0].size
                start, before = int(before * size * TICKS), before + source.share
                yield (number, 0), Ticks(size, start, int(before * size * TICKS))

    def _first_draw(self, rounds: Rounds, later: int) -> int:
        first = rounds.draws.before(self._origin)
        return first + rounds.left + (later - 1) * rounds.record.members if later else first

    def steps(self, first: int, stop: int, rank: int, world: int) -> BlendSteps:
        share = next(iter(self._rounds.values())).record.size // world
        rows = range(rank * share, (rank + 1) * share)
        sources, members, numbers = np.empty((3, (stop - first) * share), np.int64)
        for (source, _), rounds in self._rounds.items():
            draws = rounds.draws
            if not ((draws.rows >= rows.start) & (draws.rows < rows.stop)).any():
                continue
            at, lanes, turns, drawn = draws.of_rows(first, stop, rows)
            places = at * share + draws.rows[lanes] - rows.start
            laters = (drawn - self._first_draw(rounds, 1)) // rounds.record.members + 1
            sources[places], numbers[places] = source, self._sources[source].round + laters
            distinct, starts = np.unique(laters, return_index=True)
            bounds = itertools.pairwise([*starts.tolist(), len(laters)])
            for later, own in zip(distinct.tolist(), itertools.starmap(slice, bounds), strict=True):
                current = rounds.round(later, self._first_draw(rounds, later))
                members[places[own]] = current.members(lanes[own], turns[own])
        pools, valid = np.zeros_like(sources), np.ones(len(sources), bool)
        return BlendSteps(sources, pools, members, numbers, valid, [share] * (stop - first))

    def records_at(self, step: int) -> list[SourceRecord]:
        records = list(self._sources)
        for (number, _), rounds in self._rounds.items():
            drawn = rounds.draws.before(step)
            later = (drawn - self._first_draw(rounds, 1)) // rounds.record.members + 1
            first = self._first_draw(rounds, later)
            pools = (rounds.after(later, first, drawn - first),)
            records[number] = records[number]._replace(
                pools=pools, round=records[number].round + later
            )
        return records


class _Timetable(NamedTuple):
    """When one pool's batches are due, on a clock that counts the whole blend's samples."""

    size: int
    members: tuple[int, int]  # that it gives in the round under way, and in each later one
    seconds: tuple[float, float]  # that those rounds of its source last
    phase: float  # how much of a batch is owed before it comes
    owed: float  # members that it is behind when the clock starts; negative if it is ahead
    lead: float  # seconds by which all of its source's batches are due earlier

    def batches(self, later: int) -> int:
        return -(-self.members[later > 0] // self.size)

    def place(self, batch: int) -> tuple[int, int]:
        """That batch's round, and its number in that round."""
        if batch < self.batches(0):
            return 0, batch
        later, within = divmod(batch - self.batches(0), self.batches(1))
        return later + 1, within

    def time(self, batch: int) -> float:
        if batch >= self.batches(0) and not self.batches(1):
            return np.inf
        later, within = self.place(batch)
        members, before = self.members[later > 0], within * self.size
        due = before + self.phase * min(self.size, members - before)
        if later:
            return self.seconds[0] + (later - 1 + due / members) * self.seconds[1] - self.lead
        return (due - self.owed) / (members - self.owed) * self.seconds[0] - self.lead

    def given(self, batches: int) -> int:
        """The members in so many batches."""
        if batches <= self.batches(0):
            return min(batches * self.size, self.members[0])
        later, within = self.place(batches)
        return self.members[0] + (later - 1) * self.members[1] + within * self.size

    def earned(self, later: int, time: float) -> float:
        """How many members of that round its share comes to by then."""
        time += self.lead
        if later:
            return ((time - self.seconds[0]) / self.seconds[1] - later + 1) * self.members[1]
        return self.owed + time / self.seconds[0] * (self.members[0] - self.owed)

    def due_before(self, time: float) -> int:
        own = max(time + self.lead, 0)
        later, done = 0, own / self.seconds[0] if self.seconds[0] else 0.0
        if own >= self.seconds[0]:
            whole, done = divmod((own - self.seconds[0]) / self.seconds[1], 1)
            later = int(whole) + 1
        batch = self.batches(0) + (later - 1) * self.batches(1) if later else 0
        batch += int(done * self.members[later > 0] / self.size)
        while batch and self.time(batch - 1) >= time:
            batch -= 1
        while self.time(batch) < time:
            batch += 1
        return batch


class BlendedBuckets(Blending):
    """Each step is one source's batch of one bucket, and they come in the order that they are due.

    All buckets of a source end their round together, each with a short batch. The clock starts
    again at each change, so the records say how far each pool was from its next batch.
    """

    def __init__(
        self, sources: Sequence[SourceRecord], seed: int, origin: int, drop_last: bool
    ) -> None:
        super().__init__(sources, seed, origin)
        # Sources of equal weight must not all be due at once.
        heaviest, *others = sorted(
            {number for number, _ in self._rounds}, key=lambda at: (-sources[at].share, at)
        )
        phases = {number: (at + 0.5) / len(others) for at, number in enumerate(others)}
        self._tables: dict[tuple[int, int], _Timetable] = {}
        for number, phase in sorted((phases | {heaviest: 0.5}).items()):
            pools, share = sources[number].pools, sources[number].share
            given = [
                [count - count % pool.size * drop_last for count in (pool.left, pool.members)]
                for pool in pools
            ]
            # With drop_last, a new size can leave less of the round than was owed.
            debts = [
                Fraction(pool.owed, _MILLION) if pool.owed < left * _MILLION else Fraction()
                for pool, (left, _) in zip(pools, given, strict=True)
            ]
            now, later = map(sum, zip(*given, strict=True))
            seconds = float((now - sum(debts)) / share), float(later / share)
            lead = float(sources[number].owed / share / _MILLION)
            for at, (pool, (left, members)) in enumerate(zip(pools, given, strict=True)):
                self._tables[number, at] = _Timetable(
                    pool.size, (left, members), seconds, phase, float(debts[at]), lead
                )

    def _ticks(self) -> Iterator[tuple[tuple[int, int], Ticks]]:
        for number, source in enumerate(self._sources):
            for at, pool in enumerate(source.pools if source.share else ()):
                yield (number, at), Ticks(pool.size, 0, pool.size * TICKS)

    def _batches(self, step: int) -> tuple[dict[tuple[int, int], int], Iterator[tuple[int, int]]]:
        """Each pool's batches before that step, and whose turns follow."""
        tables, count = self._tables, step - self._origin
        low, high = 0.0, (count + 2.0 * len(tables)) * max(each.size for each in tables.values())
        taken = dict.fromkeys(tables, 0)
        while count - sum(taken.values()) > 2 * len(tables) and low < (low + high) / 2 < high:
            middle = (low + high) / 2
            due = {place: table.due_before(middle) for place, table in tables.items()}
            if sum(due.values()) <= count:
                low, taken = middle, due
            else:
                high = middle
        times = (
            zip(map(table.time, itertools.count(taken[place])), itertools.repeat(place))
            for place, table in tables.items()
        )
        turns = (place for _, place in heapq.merge(*times))
        for place in itertools.islice(turns, count - sum(taken.values())):
            taken[place] += 1
        return taken, turns

    def steps(self, first: int, stop: int, rank: int, world: int) -> BlendSteps:
        taken, turns = self._batches(first)
        parts = []
        for place in itertools.islice(turns, stop - first):
            table = self._tables[place]
            later, within = table.place(taken[place])
            taken[place] += 1
            count = min(table.size, table.members[later > 0] - within * table.size)
            share = -(-count // world)
            slots = np.arange(rank * share, (rank + 1) * share)
            current = self._rounds[place].round(later, 0)
            members = current.members(slots % count, np.full(share, within))
            parts.append((*place, self._sources[place[0]].round + later, members, slots < count))
        sources, pools, rounds, members_, valid = zip(*parts, strict=True)
        sizes = [len(each) for each in valid]
        return BlendSteps(
            np.repeat(sources, sizes),
            np.repeat(pools, sizes),
            np.concatenate(members_),
            np.repeat(rounds, sizes),
            np.concatenate(valid),
            sizes,
        )

    def records_at(self, step: int) -> list[SourceRecord]:
        records, (taken, _) = list(self._sources), self._batches(step)
        # The pools' debts are as of the last batch's time. The samples given are a little off that.
        counts = [(self._tables[place], count) for place, count in taken.items()]
        outset = min(0, *(table.time(0) for table, _ in counts))
        time = max((table.time(count - 1) for table, count in counts if count), default=outset)
        lag = sum(table.given(count) for table, count in counts) - time
        for number, own in itertools.groupby(self._tables, lambda place: place[0]):
            places = list(own)
            tables = [self._tables[place] for place in places]
            beyond = sum(taken[place] for place in places) - sum(t.batches(0) for t in tables)
            later = beyond // sum(t.batches(1) for t in tables) + 1 if beyond >= 0 else 0
            pools = []
            for place, table in zip(places, tables, strict=True):
                earlier = table.batches(0) + (later - 1) * table.batches(1) if later else 0
                given = min((taken[place] - earlier) * table.size, table.members[later > 0])
                owed = round((table.earned(later, time) - given) * _MILLION)
                pools.append(self._rounds[place].after(later, 0, given)._replace(owed=owed))
            source = records[number]
            records[number] = source._replace(
                pools=tuple(pools),
                round=source.round + later,
                owed=round(source.share * lag * _MILLION),
            )
        return records
