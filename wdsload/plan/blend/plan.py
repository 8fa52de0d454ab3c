"""The plan of a blend: it is endless, and its sources may change from state to state."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.common.arguments import whole
from wdsload.common.lazy import lazy
from wdsload.errors import UsageError
from wdsload.plan import runs
from wdsload.plan.blend.position import BatchKind, BlendPosition, BlendSetting
from wdsload.plan.blend.rounds import PoolRecord
from wdsload.plan.blend.sources import BlendSource
from wdsload.plan.blend.steps import MOST_STEPS, SourceRecord
from wdsload.plan.hashing import derive, scramble, uniform
from wdsload.plan.order import FULL_SHUFFLE_BYTES, RUN_BYTES
from wdsload.plan.packs import default_run, ranges
from wdsload.plan.plan import TRIES_IN_A_BUCKET, Batches, Holding, Plan
from wdsload.plan.position import Position
from wdsload.plan.schedule import Bucket, Steps, window_bounds
from wdsload.plan.windows import SAMPLES_A_RUN, samples_to_mix, windows_a_sample

NO_LENGTH = "A blend is endless, so it has no length. Loop over loader.steps(total)."
_JUDGED_SHARE = 1 / 16  # a lighter source cannot make whole batches alike
_FEWEST_SAMPLES = 3  # whose windows make a run; each run fetches one more
_ROWS_A_SOURCE = 32  # in a window, since each source costs some Python


class BlendPlan(Plan):
    """Turns the members that a position's `Blending` draws from each pool into entries."""

    start: BlendPosition
    no_length = NO_LENGTH

    def __init__(
        self, sources: Sequence[BlendSource], nbytes: float, seed: int, batches: Batches
    ) -> None:
        """`nbytes` is the stored size of all the sources' samples."""
        super().__init__(batches)
        self._sources = {source.name: source for source in sources}
        self._firsts = np.array([source.first for source in sources])
        self._name_keys = np.array([*map(derive, self._sources)], np.uint64)
        self._adjusted: set[str] = set()  # the sources whose run is not that of their size
        self._windows: dict[str, float] = {}  # of a sample, where a run has whole samples' worth
        self._kind: BatchKind = "rows"
        if batches.buckets is not None:
            self._kind = "whole-buckets" if batches.drop_last else "buckets"
        self.samples_an_entry = sum(source.samples_drawn for source in sources)
        records = tuple(self._record(source, nbytes <= FULL_SHUFFLE_BYTES) for source in sources)
        self.start = BlendSetting(records, seed, self._kind).position(0)

    def _record(self, source: BlendSource, is_small: bool) -> SourceRecord:
        """As if the source had never been drawn from."""
        name, entries, sizes = source.name, source.entries, self._batches.sizes
        pools = tuple(PoolRecord(pool.count, sizes[at]) for at, pool in source.pools)
        fills_none = all(pool.members < pool.size for pool in pools)
        if self._kind == "whole-buckets" and source.share and fills_none:
            raise UsageError(
                f"Source {name!r} of the blend fills no batch of any bucket, so drop_last "
                "would leave nothing of it. Use a smaller size, or drop_last=False."
            )
        # A source of less than one run would only be turned, so it is shuffled in full.
        is_small |= entries.selection.nbytes <= RUN_BYTES
        samples = 1 if is_small else max(round(RUN_BYTES / entries.sample_bytes), 1)
        run, is_permuted = default_run(samples, entries.packs)
        if entries.run is not None:
            run, is_permuted = entries.run, False
        elif run < SAMPLES_A_RUN * (
            windows := 0 if is_small or entries.packs else windows_a_sample(entries.selection)
        ):
            samples = max(samples_to_mix(entries.sample_bytes, max(sizes)), _FEWEST_SAMPLES)
            run, is_permuted = round(min(samples, SAMPLES_A_RUN) * windows), True
            self._windows[name] = windows
            self._adjusted.add(name)
        elif source.share >= _JUDGED_SHARE and (own := self._varied_run(run, entries, name)) != run:
            run = own
            self._adjusted.add(name)
        return SourceRecord(name, source.share, run, is_permuted, source.contents(), pools)

    def resumed(self, saved: Position) -> BlendPosition:
        assert isinstance(saved, BlendPosition)
        known = {record.name: record for record in saved.setting.sources}
        wanted = [
            self._continued(known[new.name], new, saved.step) if new.name in known else new
            for new in self.start.setting.sources
            if new.share
        ]
        changed = saved.setting.changed(saved.step, wanted, self._kind, saved.keeps_debts)
        return changed.position(saved.step)

    def _continued(self, old: SourceRecord, new: SourceRecord, step: int) -> SourceRecord:
        """A state's run wins over one that is not that of the source's size."""
        new = self._sources[new.name].grown(old, new)
        if new.name not in self._adjusted or not (step or old.run != new.run):
            return new
        self.refusals.pop(new.name, None)
        return new._replace(run=old.run, is_permuted=old.is_permuted)

    def steps_left(self, position: Position) -> None:
        return None

    def windows(self, position: Position, rows: int, steps: int | None) -> Iterator[Steps]:
        rows = max(rows, _ROWS_A_SOURCE * len(self._sources))
        each = max(rows * self._batches.world // max(self._batches.sizes), 1)
        for first, stop in window_bounds(MOST_STEPS if steps is None else steps, each):
            yield self._steps(position, first, stop)

    def step_at(self, position: Position, step: int) -> Steps:
        whole("The step of a blend", position.step + step, 0, MOST_STEPS)
        return self._steps(position, step, step + 1)

    def _steps(self, position: Position, first: int, stop: int) -> Steps:
        setting, rank, world = _setting(position), self._batches.rank, self._batches.world
        drawn = setting.blending.steps(position.step + first, position.step + stop, rank, world)
        entries, buckets = np.empty_like(drawn.members), np.empty_like(drawn.members)
        counts, packed = np.ones_like(entries), []
        order = np.lexsort((drawn.pools, drawn.sources))
        is_new = (np.diff(drawn.sources[order]) != 0) | (np.diff(drawn.pools[order]) != 0)
        for rows in np.split(order, np.flatnonzero(is_new) + 1):
            record = setting.sources[drawn.sources[rows[0]]]
            source = self._sources[record.name]
            buckets[rows], pool = source.pools[drawn.pools[rows[0]]]
            if source.entries.packs is None:
                entries[rows] = source.first + pool.entries(drawn.members[rows])
            else:
                counts[rows], samples, own = source.packs(record).parts(drawn.members[rows])
                packed.append((rows, source.first + samples, own))
        firsts = np.cumsum([0, *drawn.sizes[:-1]])
        steps = Steps(entries, drawn.valid, drawn.sizes, buckets[firsts].tolist(), drawn.rounds)
        if not packed:
            return steps
        entries, starts = entries.repeat(counts), counts.cumsum() - counts
        parts = np.zeros((len(entries), 3), np.int64)
        for rows, samples, own in packed:
            places = ranges(starts[rows], counts[rows])
            entries[places], parts[places] = samples, own
        return steps.unpacked(counts, entries, parts)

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
        source, bucket = self._source_of(bad), int(bad["bucket"][0])
        # A pack is merged as its first row's source says, so that row must stay of its source.
        if attempt > TRIES_IN_A_BUCKET and source.entries.packs is None:
            # A bucket's rows all take one sample, so their sizes agree.
            own = bad["seed" if self._kind == "rows" else "bucket"]
            place = int(scramble(own, derive("any source", attempt))[0]) >> 2
            entries, buckets = self.spot_check(range(place, place + 1))
            return int(entries[0]), int(buckets[0])
        draw = int(scramble(bad["seed"], derive("substitute", attempt))[0])
        return source.drawn(dict(source.pools)[bucket], draw), bucket

    def peers(self, bad: np.ndarray) -> np.ndarray:
        source = self._source_of(bad)
        pool = dict(source.pools)[int(bad["bucket"][0])]
        return source.first + pool.entries(np.arange(pool.count))

    def _source_of(self, bad: np.ndarray) -> BlendSource:
        return [*self._sources.values()][self._firsts.searchsorted(bad["entry"][0], "right") - 1]

    def spot_check(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        """As the weights give them, without end."""
        pools, ends = self._weighted_pools
        draws = scramble(np.array(places), derive("spot check"))
        chosen = [pools[at] for at in ends.searchsorted(uniform(draws, "pool") * ends[-1], "right")]
        pairs = zip(chosen, draws.tolist(), strict=True)
        entries = [source.drawn(pool, draw) for (source, _, pool), draw in pairs]
        return np.array(entries), np.array([bucket for _, bucket, _ in chosen])

    @lazy
    def _weighted_pools(self) -> tuple[list[tuple[BlendSource, int, Bucket]], np.ndarray]:
        """Every pool with its source and bucket, and the running sum of their weights."""
        pools = [(source, *pool) for source in self._sources.values() for pool in source.pools]
        weights = (
            source.samples_drawn * pool.count / sum(each.count for _, each in source.pools)
            for source, _, pool in pools
        )
        return pools, np.cumsum([*weights])

    def lanes(self, position: Position) -> int:
        return -(-_setting(position).blending.lanes // self._batches.world)

    def holding(self, position: Position) -> Holding | None:
        drawn = (each for each in _setting(position).sources if each.share and each.is_permuted)
        samples = max(
            (each.run / self._windows.get(each.name, math.inf) for each in drawn), default=0
        )
        run = max(RUN_BYTES / 2 / self.entry_bytes(position), 1)
        return Holding(samples + 1, run) if samples >= 1 else None

    def entry_bytes(self, position: Position) -> float:
        drawn = (record for record in _setting(position).sources if record.share)
        return self._sources[max(drawn, key=lambda record: record.run).name].entries.mean_bytes

    def explain(self, position: Position) -> list[tuple[str, str]]:
        lines = [("order", f"a blend with seed {position.seed}, at step {position.step:,}")]
        for record in _setting(position).blending.records_at(position.step):
            members, left = (sum(getattr(p, n) for p in record.pools) for n in ("members", "left"))
            order = runs.describe(record.run, record.is_permuted)
            progress = f"{members - left:,} of {members:,} entries into round {record.round:,}"
            weight = f"weight {float(record.share):.4g}" if record.share else "left out"
            lines.append(("source", f"{record.name!r}: {weight}, {progress}, {order}"))
        return lines


def _setting(position: Position) -> BlendSetting:
    assert isinstance(position, BlendPosition)
    return position.setting
