"""Read several unindexed shards at once, each in a thread of its own.

Samples are taken from them in fixed turns, so the order never depends on which thread is quicker.
"""

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from wdsload.dataset.streams import Streams
from wdsload.errors import Advice, ChangedError, DataError, NotFoundError, StorageError
from wdsload.format.tar.scan import stream_samples
from wdsload.read.stream.portions import Portion

log = logging.getLogger("wdsload")

OPENED_AHEAD = 2  # shards, so that the next one's first bytes are there when its turn comes
_MOST_BYTES_PER_SHARD = 16 * 2**20
_OBJECT_BYTES = 512  # what a sample takes in memory beside its data


class Streamed(NamedTuple):
    key: str
    fields: dict[str, bytes]
    shard: int
    nbytes: int
    fault: str | None = None  # it only holds the place of a sample that was lost


class ShardThreads:
    """The threads of one pass."""

    def __init__(
        self, streams: Streams, max_bad_share: float | None, lookahead: int, cancel: threading.Event
    ) -> None:
        self._streams, self._max_bad_share = streams, max_bad_share
        self._lookahead, self._cancel = lookahead, cancel
        self._open: set[_ShardThread] = set()

    def interleaved(self, portions: Sequence[Portion], lanes: int) -> Iterator[Streamed]:
        """One sample from each of `lanes` shards in turn."""
        limit = min(self._lookahead // (lanes + OPENED_AHEAD), _MOST_BYTES_PER_SHARD)
        waiting = deque(portions)
        ahead: deque[Iterator[Streamed]] = deque()
        turns: deque[Iterator[Streamed]] = deque()
        unreadable: list[str] = []
        while True:
            while waiting and len(turns) + len(ahead) < lanes + OPENED_AHEAD:
                reading = _ShardThread(
                    self._read(waiting.popleft(), unreadable), limit, self._cancel
                )
                self._open.add(reading)
                reading.start()
                ahead.append(self._drained(reading))
            while ahead and len(turns) < lanes:
                turns.append(ahead.popleft())
            if not turns:
                return
            while (sample := next(turns[0], None)) is not None:
                turns.rotate(-1)
                yield sample
            turns.popleft()
            self._check_unreadable(unreadable, len(portions))

    def stop(self) -> None:
        for reading in list(self._open):
            reading.wake()

    def close(self) -> None:
        self.stop()
        for reading in list(self._open):
            reading.close()
        self._open.clear()

    def _drained(self, reading: "_ShardThread") -> Iterator[Streamed]:
        yield from reading
        reading.join()
        self._open.discard(reading)

    def _check_unreadable(self, causes: list[str], shards: int) -> None:
        """Without counts, lost samples can be weighed only in whole shards."""
        share = self._max_bad_share or 0
        if len(causes) > max(share * shards, shards > 1):
            raise DataError(
                f"{len(causes):,} of this rank's {shards:,} shards cannot be read, more than "
                f"max_bad_share={share:g} allows. The last: {causes[-1]}"
            )

    def _read(self, portion: Portion, unreadable: list[str]) -> Generator[Streamed, None, None]:
        streams, shard = self._streams, portion.shard
        count = None if portion.period or streams.counts is None else streams.counts[shard]
        skips = self._max_bad_share is not None
        losses: list[str] = []
        samples = stream_samples(
            streams.store,
            streams.urls[shard],
            cancel=self._cancel,
            on_error="skip" if skips else "raise",
            on_loss=losses.append,
            group=streams.groups[shard],
        )
        seen = 0
        try:
            with contextlib.closing(samples):
                for key, fields in samples:
                    if portion.holds(seen):
                        nbytes = sum(map(len, fields.values()), _OBJECT_BYTES)
                        yield Streamed(key, fields, shard, nbytes)
                    seen += 1
                    if count is not None and seen == portion.stop < count:
                        return  # the rank that has the shard's end checks its count
        except (DataError, NotFoundError) as error:
            if not skips:
                raise
            log.warning("Skipped the rest of a shard: %s", error)
            losses.append(str(error))
        if count is None and not seen:
            unreadable += losses
        if count is not None and seen != count:
            yield from self._miscounted(portion, seen, count)

    def _miscounted(self, portion: Portion, seen: int, count: int) -> Iterator[Streamed]:
        name = self._streams.shard_name(portion.shard)
        found = f"has {seen:,} samples, but its manifest or sidecar file says {count:,}"
        if self._max_bad_share is None:
            raise ChangedError(
                f"{name} {found}, so the shard has changed or that count is stale.",
                Advice(
                    "Run `wdsload index` on its folder, or use {} to pad or cut it to the count.",
                    *("on_error", "skip"),
                ),
                shard=name,
            )
        if seen > count:
            log.warning("%s %s. The other %s are left out.", name, found, f"{seen - count:,}")
        fault = f"it is lost: the shard {found}"
        for number in range(max(seen, portion.start), portion.stop):
            yield Streamed(f"#{number}", {}, portion.shard, _OBJECT_BYTES, fault)


class _ShardThread:
    """Runs `samples` about `limit` bytes ahead of whoever iterates.

    Its queues take no Python lock, since the garbage collector may close a pass from any thread.
    """

    def __init__(
        self, samples: Generator[Streamed, None, None], limit: int, cancel: threading.Event
    ) -> None:
        self._samples, self._limit, self._cancel = samples, limit, cancel
        self._ready: queue.SimpleQueue[Streamed | BaseException | None] = queue.SimpleQueue()
        self._freed: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._fill, name="wdsload-stream", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def __iter__(self) -> Iterator[Streamed]:
        taken = 0
        while isinstance(item := self._ready.get(), Streamed):
            taken += item.nbytes
            if 2 * taken >= self._limit:
                self._freed.put(taken)
                taken = 0
            yield item
        try:
            if item is not None:
                raise item
        finally:
            del item  # or it and its traceback would keep each other, and the buffered samples

    def wake(self) -> None:
        self._ready.put(_cancelled())
        self._freed.put(0)

    def join(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def close(self) -> None:
        self.join()
        while not self._ready.empty():  # an error in the queue leads back to it, by its traceback
            self._ready.get_nowait()
        self.wake()

    def _fill(self) -> None:
        held = 0
        try:
            with contextlib.closing(self._samples):
                while not self._cancel.is_set():
                    if held > self._limit:
                        held -= self._freed.get()
                        continue
                    self._ready.put(sample := next(self._samples, None))
                    if sample is None:
                        return
                    held += sample.nbytes
            self._ready.put(_cancelled())
        except BaseException as error:
            self._ready.put(error)


def _cancelled() -> StorageError:
    return StorageError("Reading was cancelled, since the pass was closed.")
