"""Share unindexed shards among ranks.

The portions of all ranks hold each sample exactly once, whether or not the counts are known.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdsload.plan.permutation import Permutation


class Portion(NamedTuple):
    """The samples `start` to `stop` of a shard or, with a period, of every `period` in it."""

    shard: int
    start: int
    stop: int
    period: int | None = None

    def holds(self, number: int) -> bool:
        return self.start <= (number % self.period if self.period else number) < self.stop


def shard_order(count: int, key: int | None) -> list[int]:
    numbers = np.arange(count)
    return (numbers if key is None else Permutation(count, key).at(numbers)).tolist()


def share_of(total: int, rank: int, world: int) -> range:
    size, extra = divmod(total, world)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def counted_portions(
    order: Sequence[int], counts: Sequence[int], rank: int, world: int
) -> Iterator[Portion]:
    """An equal run of the samples. An empty shard is somebody's too, so that it is checked."""
    total = sum(counts)
    share, start = share_of(total, rank, world), 0
    for shard in order:
        stop = start + counts[shard]
        if max(start, share.start) < min(stop, share.stop):
            yield Portion(shard, max(share.start - start, 0), min(share.stop, stop) - start)
        elif start == stop and (start in share or (start == total and rank == 0)):
            yield Portion(shard, 0, 0)
        start = stop


def uncounted_portions(order: Sequence[int], rank: int, world: int) -> Iterator[Portion]:
    """An equal run of the shards. Ranks take turns at the samples of one that they share."""
    start, stop = rank * len(order), (rank + 1) * len(order)  # in `world`ths of a shard
    for place in range(start // world, -(-stop // world)):
        base = place * world
        yield Portion(order[place], max(start - base, 0), min(stop - base, world), world)


def rows_per_rank(total: int, size: int, world: int, drop_last: bool) -> int:
    """The rows of an epoch at the global batch size `size`, padding included."""
    return total // size * (size // world) if drop_last else -(-total // world)
