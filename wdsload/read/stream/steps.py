"""One rank's steps of an epoch over unindexed shards: shuffled, and as many as every rank's.

The steps depend on the shards' contents, the seed, the epoch, the rank and the sizes alone.
"""

import itertools
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from wdsload.dataset.streams import Streams
from wdsload.errors import Advice, DataError, UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.position import Position
from wdsload.read.feed import RankShare
from wdsload.read.stream import portions
from wdsload.read.stream.shards import ShardThreads, Streamed
from wdsload.spec.definition import Definition

log = logging.getLogger("wdsload")

# These decide the order, so a saved state means other samples after any of them changes.
LANES = 8
BUFFER_SAMPLES, BUFFER_BYTES = 10_000, 256 * 2**20
_FIRST_SAMPLES, _FIRST_BYTES = 1_000, 16 * 2**20
_SPARE_SAMPLES, _SPARE_BYTES = 64, 32 * 2**20

_COUNTED_CUT_SAMPLES, _COUNTED_CUT_BYTES = 10_000, 64 * 2**20
_TOLERATED_CUT = 0.1  # of a rank's samples, where a shuffle cuts others each epoch
_WAY_OUT = "`wdsload index` stores each shard's count; then every sample comes exactly once."


class StreamStep(NamedTuple):
    samples: list[Streamed]
    valid: int  # the rest is padding
    spares: Sequence[Streamed]  # may stand in for a bad sample, with on_error="skip"


class StreamSteps:
    """A pass's steps. Unless the share is padded, they go on until the shards end."""

    def __init__(
        self,
        definition: Definition,
        share: RankShare,
        streams: Streams,
        threads: ShardThreads,
        position: Position,
    ) -> None:
        self._streams, self._threads, self._share = streams, threads, share
        self._drop_last, self._epoch = definition.drop_last, position.epoch
        self._needs_spares = definition.branches[0].max_bad_share is not None
        self._key = None if position.seed is None else derive("stream", position.seed, self._epoch)
        self._recent = _Recent()
        self.has_ended = False
        self.seen = 0
        self.due = None  # the samples that this rank should find
        if streams.total is not None:
            self.due = len(portions.share_of(streams.total, share.rank, share.world))

    def __iter__(self) -> Iterator[StreamStep]:
        share, total = self._share, self._streams.total
        samples = self._own()
        first: list[Streamed] = []
        if self._needs_spares:
            first, samples = self._first_sound(samples)
        planned, left = 0, None
        if share.is_padded and total is not None:
            planned = portions.rows_per_rank(total, share.sizes[0], share.world, self._drop_last)
            left = planned
        padding: Iterator[Streamed] | None = None
        while left != 0:
            size = share.sizes[0] // share.world
            size = size if left is None else min(size, left)
            rows = list(itertools.islice(samples, size))
            valid = len(rows)
            self._recent.extend(rows)
            if left is None:
                if valid < (size if self._drop_last else 1):
                    if share.is_padded and self.seen == valid:
                        raise self._no_batch()
                    return
            else:
                if valid < size:
                    padding = padding or self._padding(left - valid)
                    rows += itertools.islice(padding, size - valid)
                left -= size
                if not left:  # now, since the pass is closed once its last step is handed over
                    self._check_rest(samples, max((self.due or 0) - planned, 0))
            yield StreamStep(rows, valid, [*first, *self._recent] if self._needs_spares else ())

    def _no_batch(self) -> UsageError:
        way_out = "Use a smaller size, or drop_last=False" if self.seen else "Check the URL"
        return UsageError(
            f"{self._streams.name} has {self.seen:,} samples, which give no batch. {way_out}."
        )

    def _own(self) -> Iterator[Streamed]:
        streams, rank, world = self._streams, self._share.rank, self._share.world
        order = portions.shard_order(streams.shard_count, self._key)
        if streams.counts is None:
            own = list(portions.uncounted_portions(order, rank, world))
        else:
            own = list(portions.counted_portions(order, streams.counts, rank, world))
            if self._key is not None and own and own[0].start:
                own.append(own.pop(0))  # reading past another rank's samples would delay the start
        for sample in self._mixed(own, "own"):
            self.seen += 1
            yield sample
        self.has_ended = True
        self._report_end()

    def _mixed(self, chosen: Sequence[portions.Portion], purpose: str) -> Iterator[Streamed]:
        if self._key is None:
            return self._threads.interleaved(chosen, 1)
        key = derive(self._key, purpose, self._share.rank)
        return _shuffled(self._threads.interleaved(chosen, LANES), key)

    def _anyones(self) -> Iterator[Streamed]:
        key = None if self._key is None else derive(self._key, "again", self._share.rank)
        order = portions.shard_order(self._streams.shard_count, key)
        is_empty = True
        for sample in self._mixed(list(portions.uncounted_portions(order, 0, 1)), "again"):
            is_empty = False
            yield sample
        if is_empty:
            raise DataError(f"{self._streams.name} has no samples that can be read. Check the URL.")

    def _first_sound(
        self, samples: Iterator[Streamed]
    ) -> tuple[list[Streamed], Iterator[Streamed]]:
        """Spares for the first steps, which have none behind them, and `samples` as it was."""
        taken = _take(samples, _SPARE_SAMPLES, _SPARE_BYTES)
        first = [sample for sample in taken if not sample.fault]
        if taken and not first:
            first = _take(self._anyones(), _SPARE_SAMPLES, _SPARE_BYTES)
        return first, itertools.chain(taken, samples)

    def _padding(self, needed: int) -> Iterator[Streamed]:
        """Training may ignore the mask, so long padding must not be a few samples over and over."""
        recent = list(self._recent)
        if recent and (needed <= len(recent) or "-" in self._streams.urls):
            yield from itertools.cycle(recent)
        while True:
            again, count = _Recent(), 0
            for sample in self._anyones():
                again.extend([sample])
                count += 1
                yield sample
            if count == len(again):
                yield from itertools.cycle(again)

    def _report_end(self) -> None:
        streams, share, due = self._streams, self._share, self.due
        if due is None or streams.counts is not None:
            return
        if share.is_padded and self.seen < due:
            log.warning(
                "%s ran out after %s of its %s samples in epoch %d. To keep the steps equal, the "
                "other %s are padding, with __valid__ false. %s",
                *(self._who(), f"{self.seen:,}", f"{due:,}", self._epoch),
                *(f"{due - self.seen:,}", self._advice()),
            )
        elif not share.is_padded and share.world == 1 and self.seen != due:
            log.warning("%s has %d samples, but its count says %d.", streams.name, self.seen, due)

    def _check_rest(self, samples: Iterator[Streamed], dropped: int) -> None:
        """Read on, so that a stale count shows. `dropped` samples are due to drop_last."""
        if self._streams.counts is not None:
            deque(samples, maxlen=0)
            return
        deque(itertools.islice(samples, dropped), maxlen=0)
        if not (cut := len(_take(samples, _COUNTED_CUT_SAMPLES, _COUNTED_CUT_BYTES))):
            return
        excess = f"{self._who()} has more than its {self.due:,} samples in epoch {self._epoch}."
        rest = f"{'' if next(samples, None) is None else 'over '}{cut:,} samples"
        tolerated = 0 if self._key is None else _TOLERATED_CUT * (self.due or 0)
        if cut > tolerated and not self._needs_spares:
            raise DataError(
                f"{excess} To keep the steps equal, {rest} would be lost. {self._advice()}",
                Advice("To train without them, open with {}.", "on_error", "skip"),
            )
        log.warning(
            "%s To keep the steps equal, the rest is cut: %s. %s", excess, rest, self._advice()
        )

    def _who(self) -> str:
        share, name = self._share, self._streams.name
        return name if share.world == 1 else f"Rank {share.rank} of {share.world}, reading {name},"

    def _advice(self) -> str:
        uneven = "" if self._share.world == 1 else ", or the shards differ in length"
        return f"The count of {self._streams.total:,} is wrong{uneven}. {_WAY_OUT}"


class _Recent:
    """The latest sound samples."""

    def __init__(self) -> None:
        self._samples: deque[Streamed] = deque()
        self._nbytes = 0

    def __iter__(self) -> Iterator[Streamed]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def extend(self, samples: Sequence[Streamed]) -> None:
        kept = self._samples
        for sample in samples[-_SPARE_SAMPLES:]:
            if not sample.fault:
                kept.append(sample)
                self._nbytes += sample.nbytes
        while len(kept) > _SPARE_SAMPLES or (self._nbytes > _SPARE_BYTES and len(kept) > 1):
            self._nbytes -= kept.popleft().nbytes


def _take(samples: Iterable[Streamed], count: int, nbytes: int) -> list[Streamed]:
    """Samples until either limit is reached, but two however large they are."""
    taken = []
    for sample in samples:
        taken.append(sample)
        nbytes -= sample.nbytes
        if len(taken) >= count or (nbytes <= 0 and len(taken) > 1):
            break
    return taken


def _shuffled(samples: Iterator[Streamed], key: int) -> Iterator[Streamed]:
    """The buffer starts small, for a quick first batch, and takes two for one until it is full."""
    draw = random.Random(key).random  # the one method whose numbers no Python version changes
    held = _take(samples, min(_FIRST_SAMPLES, BUFFER_SAMPLES), min(_FIRST_BYTES, BUFFER_BYTES))
    nbytes = sum(sample.nbytes for sample in held)
    while held:
        at = int(draw() * len(held))
        held[at], held[-1] = held[-1], held[at]
        nbytes -= held[-1].nbytes
        yield held.pop()
        for _ in range(2):
            if len(held) >= BUFFER_SAMPLES or nbytes >= BUFFER_BYTES:
                break
            if (sample := next(samples, None)) is not None:
                held.append(sample)
                nbytes += sample.nbytes
