"""A blend's sources as they are today, and whether each has only grown since a state was saved."""

from fractions import Fraction

import numpy as np

from wdsload.errors import StateError
from wdsload.plan.blend.steps import Contents, SourceRecord
from wdsload.plan.hashing import derive
from wdsload.plan.packs import Packs
from wdsload.plan.plan import Entries
from wdsload.plan.position import TAKE_OUT
from wdsload.plan.schedule import Bucket
from wdsload.plan.selection import Everything, Resolved, digest

_MOST_COMPARED = 2**18  # of a source's entries, evenly spaced, to tell whether it has only grown


class BlendSource:
    """`first` is its first entry among the blend's."""

    def __init__(
        self,
        name: str,
        share: Fraction,
        entries: Entries,
        first: int,
        buckets: tuple[Bucket, ...] | None,
    ) -> None:
        self.name, self.share, self.entries, self.first = name, share, entries, first
        self.samples_drawn = float(share) * entries.mean_samples  # for each row of the blend
        # Each pool's bucket, and its members among the source's entries.
        self.pools = [(0, Bucket(entries.count))] if buckets is None else self._pools(buckets)
        self._packs: dict[tuple[int, ...], Packs] = {}

    def _pools(self, buckets: tuple[Bucket, ...]) -> list[tuple[int, Bucket]]:
        pools, bounds = [], [self.first, self.first + self.entries.selection.count]
        for number, bucket in enumerate(buckets):
            members = bucket.members
            assert members is not None
            if len(own := members[slice(*members.searchsorted(bounds))] - self.first):
                pools.append((number, Bucket(len(own), bucket.name, own)))
        return sorted(pools, key=lambda pool: pool[1].drawn(0))

    def drawn(self, pool: Bucket, draw: int) -> int:
        """The entry of the blend that a random number picks from one of its pools."""
        own = draw % self.entries.selection.count if self.entries.packs else pool.drawn(draw)
        return self.first + own

    def packs(self, record: SourceRecord) -> Packs:
        """Cut wherever the source ended before it grew."""
        assert self.entries.packs is not None
        if (cuts := record.contents.counts[:-1]) not in self._packs:
            self._packs[cuts] = self.entries.packs.cut_at(cuts)
        return self._packs[cuts]

    def contents(self) -> Contents:
        selection, shards = self.entries.selection, self.entries.stored.shards
        own = self._own_digest(shards, selection.count)
        return Contents(f"{selection.identity:016x}", own, shards, (selection.count,))

    def grown(self, old: SourceRecord, new: SourceRecord) -> SourceRecord:
        """`new`, if it begins with all that `old` had."""
        before, now = old.contents, new.contents
        count = before.counts[-1]
        if (count, before.shards) == (now.counts[-1], now.shards):
            if before.identity != now.identity or not (
                before.digest == now.digest or self._begins_with(before)
            ):
                raise StateError(
                    f"Source {new.name!r} of the blend has {count:,} samples, as when this state "
                    "was saved, but other shards, another choice of samples, or other buckets or "
                    "packs. Build it as it was, or give it a new name, under which it starts "
                    f"afresh. {TAKE_OUT}"
                )
        elif not (
            len(before.shards) == len(now.shards)
            and count <= now.counts[-1]
            and self._begins_with(before)
        ):
            raise StateError(
                f"Source {new.name!r} of the blend has changed since this state was saved, and not "
                f"only by growing: it had {count:,} samples in {sum(before.shards):,} shards, and "
                f"has {now.counts[-1]:,} in {sum(now.shards):,}. Its old shards, and the samples, "
                "buckets and lengths taken from them, must be the same and come first; so they are "
                "not after split without by=, repeat, mix, balance or weighted. Open it as it was, "
                f"or give it a new name, under which it starts afresh. {TAKE_OUT}"
            )
        if self.entries.packs is None:
            return new
        counts = before.counts if count == now.counts[-1] else (*before.counts, *now.counts)
        new = new._replace(contents=now._replace(counts=counts))
        return new._replace(pools=(new.pools[0]._replace(members=self.packs(new).count),))

    def _begins_with(self, before: Contents) -> bool:
        """A choice that keeps every sample, such as a saved one, is like no choice."""
        shards, count = before.shards, before.counts[-1]
        if self._own_digest(shards, count) == before.digest:
            return True
        entries, found = self._compared(count)
        is_whole = not found.branch.any() and np.array_equal(found.number, entries)
        digests = (self._digest(shards, count, each) for each in (None, found))
        return is_whole and before.digest in digests

    def _own_digest(self, shards: tuple[int, ...], count: int) -> str:
        """Of its first shards, and of what its first entries stand for."""
        is_whole = isinstance(self.entries.selection, Everything)
        return self._digest(shards, count, None if is_whole else self._compared(count)[1])

    def _compared(self, count: int) -> tuple[np.ndarray, Resolved]:
        entries = np.arange(count - 1, -1, -(count // _MOST_COMPARED + 1))
        return entries, self.entries.selection.resolve(entries, 0)

    def _digest(self, shards: tuple[int, ...], count: int, found: Resolved | None) -> str:
        parts, packs = self.entries.stored.fingerprints(shards), self.entries.packs
        if found is not None:
            parts += [digest(found.branch), digest(found.number)]
        for members in (pool.members for _, pool in self.pools):
            if members is not None and members[0] < count:
                parts.append(digest(members[members < count]))
        return f"{derive(*parts, packs.identity(count) if packs else None):016x}"
