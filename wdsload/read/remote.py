"""Fetch the samples of coming steps in long ranges, under a byte budget."""

import itertools
import os
import threading
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from wdsload.common.memory import new_bytes
from wdsload.dataset.ranges import MAX_PIECE_BYTES, Cut, cut_pieces
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import Advice, DataError, NotFoundError, StorageError, UsageError
from wdsload.plan.order import RUN_BYTES
from wdsload.read.held import Keeping, cut_to_fit, distinct_spans
from wdsload.read.local import Arena, ChunkBytes, FieldReader, branch_and_shard, shard_ids
from wdsload.read.room import Room
from wdsload.read.samples import BadSamples, Samples, Window
from wdsload.spec.definition import Branch
from wdsload.storage.parallel import map_threads

CONNECTIONS = 32
_SAMPLE_REFETCHES = 4
_BAD_CHECKSUM = 2  # a status of native.gather
_LANES_SHARE = 0.75  # of the budget, for pieces in use; the rest is for those on their way
MOST_HELD = 0.9  # of the budget, with the pieces that wait for their last rows

Content = bytes | bytearray | memoryview
KeptPieces = dict[tuple[int, int, int], tuple[Content, int]]
Failures = dict[int, tuple["Piece", int, int]]  # row -> its piece, slot and status


@dataclass(slots=True, eq=False)
class Piece:
    shard_id: int
    start: int
    stop: int
    needed: np.ndarray | None = None  # the spans that will be looked at
    users: int = 0
    is_started: bool = False
    offset: int | None = None  # in the reader's room
    done: threading.Event = field(default_factory=threading.Event)
    data: Content = b""
    shard_size: int = 0
    fault: str | None = None
    error: BaseException | None = None
    second_copy: "Piece | None" = None  # fetched after a sample failed its check


def piece_limit(budget: int, lanes: int) -> int:
    """Every lane holds a piece, so pieces shrink until they all fit."""
    return max(min(int(budget * _LANES_SHARE / lanes), MAX_PIECE_BYTES), 1)


def _new_room(budget: int) -> Room:
    size = min(budget, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    try:
        return Room(size)
    except OSError:  # as under `ulimit -v`
        raise UsageError(
            f"This process may not take the {size / 2**20:,.0f} MiB that it would read ahead into.",
            Advice("Choose a smaller {}.", "lookahead"),
        ) from None


def _hand_out(pieces: np.ndarray, horizon: list[Samples]) -> None:
    for samples, own in zip(horizon, np.split(pieces, [len(horizon[0])]), strict=False):
        samples.info["piece"] = own


class RemoteReader(FieldReader):
    """Fetches ahead of use, in order of use, and holds no more than `budget` bytes for that."""

    def __init__(self, branches: Sequence[Branch], cancel: threading.Event, budget: int) -> None:
        super().__init__(branches)
        self._cancel, self._budget, self._room_bytes = cancel, budget, budget
        self._pieces: dict[int, Piece] = {}
        self._numbers = itertools.count()
        self._kept: KeptPieces | None = None
        self._changed = threading.Condition()
        self._waiting: deque[Piece] = deque()  # in order of first use
        self._urgent: deque[Piece] = deque()
        self._threads: list[threading.Thread] = []
        self._room: Room | None = None
        self._held = self._spread = 0
        self._drifts = False
        self._connections = CONNECTIONS

    def ahead(
        self,
        windows: Iterator[Window],
        lanes: int,
        spread: int = 0,
        drifts: bool = False,
        keeping: Keeping | None = None,
    ) -> Iterator[Window]:
        """Pass windows on, each with its fetches scheduled. A piece may reach into the next.

        A lane may take neighbours `spread` turns apart. One that `drifts`, as shared lanes do,
        holds several pieces at a time, so its pieces are shortened until those fit.

        With `keeping`, samples come again and again, and stay while each window uses them.
        """
        self._spread, self._drifts = spread, drifts
        assign = partial(self._assign_held, keeping) if keeping else self._assign
        if piece_limit(self._budget, lanes) < RUN_BYTES:  # each run then takes two requests or more
            self._connections = 2 * CONNECTIONS
        head = next(windows, None)
        while head is not None:
            try:
                following = next(windows, None)
            except Exception:
                assign([head.samples], lanes)
                yield head
                raise
            assign([head.samples, following.samples] if following else [head.samples], lanes)
            yield head
            head = following

    def whole(
        self, windows: Iterator[Window], everything: Sequence[Samples], kept: KeptPieces
    ) -> Iterator[Window]:
        """Like `ahead`, for data so small that it is fetched once into `kept` and left there."""
        self._kept = kept
        piece_of = []
        for samples in everything:
            piece_of.append(np.empty(len(samples), np.int64))
            if len(samples):
                ids, (starts, stops) = shard_ids(samples), samples.spans()
                cut = cut_pieces(self._sections(ids, starts), starts, stops, MAX_PIECE_BYTES)
                numbers = self._register(cut, np.arange(len(cut.starts)), ids, starts, stops)
                piece_of[-1][:] = numbers[cut.pieces()]
        queued: set[int] = set()
        for window in windows:
            info = window.samples.info
            for branch, pieces in enumerate(piece_of):
                rows = info["branch"] == branch
                info["piece"][rows] = pieces[info["number"][rows]]
            new = [each for each in dict.fromkeys(info["piece"].tolist()) if each not in queued]
            queued.update(new)
            self._queue(new)
            yield window

    def _assign(self, horizon: list[Samples], lanes: int) -> None:
        assigned = np.concatenate([samples.info["piece"] for samples in horizon])
        rows = np.flatnonzero(assigned < 0)
        if not len(rows):
            return
        ids = np.concatenate([shard_ids(samples) for samples in horizon])[rows]
        starts, stops = np.concatenate([samples.spans() for samples in horizon], axis=1)[:, rows]
        limit = piece_limit(self._budget, lanes)
        counts = [(samples.info["entry"], samples.info["number"]) for samples in horizon]
        places = np.concatenate(counts, axis=1).T[rows]
        # The last neighbours that a lane permutes are seen only in part.
        settled = max(len(horizon[0]), len(assigned) - self._spread * lanes)
        unsettled = int(rows.searchsorted(settled))
        sections = self._sections(ids, starts)
        cut = cut_pieces(sections, starts, stops, limit, places=places, unsettled=unsettled)
        if (cut.stops - cut.starts).sum() > self._budget // 2:
            for shorter in (limit >> halvings for halvings in range(limit.bit_length())):
                cut = cut_pieces(
                    sections, starts, stops, shorter, 4 * lanes, places, self._spread, unsettled
                )
                may_shrink = self._drifts and len(cut.starts) < len(rows)
                if not may_shrink or cut.most_held() <= self._budget * MOST_HELD:
                    break
        self._schedule(horizon, assigned, rows, cut, np.stack([ids, starts, stops]))

    def _assign_held(self, keeping: Keeping, horizon: list[Samples], lanes: int) -> None:
        assigned = np.concatenate([samples.info["piece"] for samples in horizon])
        spans = np.concatenate([[shard_ids(each), *each.spans()] for each in horizon], axis=1)
        firsts, sample = distinct_spans(spans)
        # The first window is not handed on yet, so its pieces are sure to be there.
        known = np.full(len(firsts), -1)
        known[sample[assigned >= 0]] = assigned[assigned >= 0]
        later = np.flatnonzero((assigned < 0) & (known[sample] >= 0))
        assigned[later] = known[sample[later]]
        with self._changed:
            for number, count in Counter(assigned[later].tolist()).items():
                self._pieces[number].users += count
        last_rows = dict(zip(assigned.tolist(), itertools.count()))
        last_rows.pop(-1, None)
        held = [(row, self._pieces[n].stop - self._pieces[n].start) for n, row in last_rows.items()]

        rows, new = np.flatnonzero(assigned < 0), firsts[known < 0]
        if not len(rows):
            _hand_out(assigned, horizon)
            return
        ids, starts, stops = spans[:, new]
        numbers = np.concatenate([samples.info["number"] for samples in horizon])[new, None]
        limit = min(piece_limit(self._budget, lanes), keeping.piece_bytes)
        sections = self._sections(ids, starts)
        known[known < 0] = cut_pieces(
            sections, starts, stops, limit, places=numbers, unsettled=0
        ).pieces()

        def room_for(needed: int) -> float:
            self._budget = max(self._budget, keeping.budget_for(needed))
            return self._budget * MOST_HELD

        cut = cut_to_fit(known[sample[rows]], rows, spans[1:, rows], held, room_for)
        self._schedule(horizon, assigned, rows, cut, spans[:, rows])

    def _schedule(
        self,
        horizon: list[Samples],
        assigned: np.ndarray,
        rows: np.ndarray,
        cut: Cut,
        spans: np.ndarray,
    ) -> None:
        """Queue the pieces of these rows that the first window needs."""
        first_uses = rows[cut.first_uses()]
        due = np.flatnonzero(first_uses < len(horizon[0]))
        due = due[first_uses[due].argsort()]
        numbers = np.full(len(first_uses), -1)
        numbers[due] = self._register(cut, due, *spans)
        assigned[rows] = numbers[cut.pieces()]
        _hand_out(assigned, horizon)
        self._queue(numbers[due].tolist())

    def _register(
        self, cut: Cut, which: np.ndarray, ids: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> np.ndarray:
        spans = np.stack([starts, stops], axis=1)[cut.order]
        edges = cut.bounds[which], cut.bounds[which + 1], cut.starts[which], cut.stops[which]
        numbers = []
        for first, last, start, stop in zip(*(each.tolist() for each in edges), strict=True):
            numbers.append(next(self._numbers))
            shard_id = int(ids[cut.order[first]])
            self._pieces[numbers[-1]] = Piece(
                shard_id, start, stop, spans[first:last], last - first
            )
        return np.array(numbers, np.int64)

    def _queue(self, numbers: list[int]) -> None:
        with self._changed:
            for piece in map(self._pieces.__getitem__, numbers):
                if self._kept and (
                    kept := self._kept.get((piece.shard_id, piece.start, piece.stop))
                ):
                    piece.data, piece.shard_size = kept
                    piece.is_started = True
                    piece.done.set()
                else:
                    self._waiting.append(piece)
            if self._waiting and self._room is None:
                self._room = _new_room(self._room_bytes)
            wanted = min(len(self._threads) + len(self._waiting), self._connections)
            while len(self._threads) < wanted and not self._cancel.is_set():
                thread = threading.Thread(target=self._serve, name="wdsload-fetch", daemon=True)
                self._threads.append(thread)
                thread.start()
            self._changed.notify()

    def _serve(self) -> None:
        while (piece := self._claim()) is not None:
            self._fetch(piece)
            self._finish(piece)

    def _finish(self, piece: Piece) -> None:
        is_planned = piece.needed is not None
        if self._kept is not None and is_planned and not (piece.fault or piece.error):
            self._kept[piece.shard_id, piece.start, piece.stop] = piece.data, piece.shard_size
        piece.done.set()

    def _claim(self) -> Piece | None:
        with self._changed:
            while not self._cancel.is_set():
                queue = self._urgent or self._waiting
                if queue and queue[0].is_started:
                    queue.popleft()
                    continue
                size = queue[0].stop - queue[0].start if queue else 0
                fits = self._held + size <= self._budget
                offset = self._room.take(size) if self._room and size and fits else None
                # What a budget has grown by lies outside the room.
                has_place = offset is not None or (fits and self._budget > self._room_bytes)
                # A piece that a worker waits for starts whatever is held, or nothing would move.
                if queue and (queue is self._urgent or has_place or not size):
                    piece = queue.popleft()
                    piece.is_started, piece.offset = True, offset
                    self._held += size
                    self._changed.notify()
                    return piece
                self._changed.wait()
        return None

    def _fetch(self, piece: Piece, refresh: bool = False) -> None:
        branch, number = branch_and_shard(piece.shard_id)
        dataset = self._branches[branch].indexed()
        size, into = piece.stop - piece.start, None
        try:
            if self._room is not None and piece.offset is not None:
                into = self._room.memory[piece.offset : piece.offset + size]
            elif size > 0:
                into = new_bytes(size).data
            if size > 0:
                if refresh:
                    DatasetReader(dataset).renew_copy(number)
                shard = DatasetReader(dataset).shard(number)
                piece.data, piece.shard_size = dataset.store.read_range(
                    *(shard.url, piece.start, piece.stop),
                    identity=shard.digest,
                    needed=piece.needed,
                    refresh=refresh,
                    cancel=self._cancel,
                    into=into,
                )
                piece.fault = self._size_fault(branch, shard, piece.shard_size)
        except (DataError, NotFoundError) as error:
            piece.fault = str(error).rstrip(".")
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # or whoever keeps it keeps the room too
            piece.error, into = error, None

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        stored = ChunkBytes(samples, arena)
        pieces, holder = self._pieces_of(samples)
        failed = self._gather(stored, pieces, holder, np.arange(len(samples)))
        if failed and (failed := self._try_again(samples, stored, failed)):
            raise BadSamples(
                {
                    row: piece.fault or self._cause(samples, row, slot, status, piece.shard_size)
                    for row, (piece, slot, status) in failed.items()
                }
            )
        return stored

    def _try_again(self, samples: Samples, stored: ChunkBytes, failed: Failures) -> Failures:
        """The damage may have happened on the way or in the cache. Returns what still fails.

        A piece is fetched whole once more. After that only its bad samples are, so that a shard
        which really is damaged costs little.
        """
        pieces = list(dict.fromkeys(piece for piece, *_ in failed.values()))
        holder = np.array([pieces.index(piece) for piece, *_ in failed.values()])
        copies = map_threads(self._second_copy, pieces, CONNECTIONS)
        failed = self._gather(stored, copies, holder, np.array([*failed]))
        for _ in range(_SAMPLE_REFETCHES):
            suspects = [row for row, (*_, status) in failed.items() if status == _BAD_CHECKSUM]
            if not suspects:
                break
            for row in suspects:
                del failed[row]
            rows = np.array(suspects)
            failed |= self._gather(stored, *self._fetch_now(samples[rows], refresh=True), rows)
        return failed

    def _second_copy(self, piece: Piece) -> Piece:
        fresh = Piece(piece.shard_id, piece.start, piece.stop, piece.needed)
        with self._changed:
            copy = piece.second_copy = piece.second_copy or fresh
        if copy is fresh:
            self._fetch(copy, refresh=True)
            if not (copy.fault or copy.error):
                piece.data = copy.data
            self._finish(copy)
        return copy

    def _gather(
        self, stored: ChunkBytes, pieces: list[Piece], holder: np.ndarray, rows: np.ndarray
    ) -> Failures:
        for piece in pieces:
            while not piece.done.wait(0.1):
                if self._cancel.is_set():
                    raise StorageError("The loader was closed.")
            if piece.error:
                raise piece.error
        bases = np.array([piece.start for piece in pieces])[holder]
        contents = [b"" if piece.fault else piece.data for piece in pieces]
        failures = stored.gather(contents, holder, bases, rows)
        holder_of = dict(zip(rows.tolist(), holder.tolist(), strict=True)) if failures else {}
        return {row: (pieces[holder_of[row]], *why) for row, why in failures.items()}

    def _pieces_of(self, samples: Samples) -> tuple[list[Piece], np.ndarray]:
        numbers = samples.info["piece"]
        distinct = sorted(set(numbers.tolist()) - {-1})
        pieces = [self._pieces[number] for number in distinct]
        holder = np.searchsorted(distinct, numbers)
        if late := [piece for piece in pieces if not piece.is_started]:
            with self._changed:
                self._urgent.extend(late)
                self._changed.notify()
        if len(unplanned := np.flatnonzero(numbers < 0)):
            more, own = self._fetch_now(samples[unplanned])
            holder[unplanned] = own + len(pieces)
            pieces += more
        return pieces, holder

    def _fetch_now(self, samples: Samples, refresh: bool = False) -> tuple[list[Piece], np.ndarray]:
        ids, (starts, stops) = shard_ids(samples), samples.spans()
        cut = cut_pieces(self._sections(ids, starts), starts, stops, MAX_PIECE_BYTES)
        ranges = ids[cut.order[cut.bounds[:-1]]].tolist(), cut.starts.tolist(), cut.stops.tolist()
        pieces = [Piece(*where) for where in zip(*ranges, strict=True)]

        def fetch(piece: Piece) -> None:
            self._fetch(piece, refresh)
            if piece.error:
                raise piece.error
            piece.done.set()

        map_threads(fetch, pieces, CONNECTIONS)
        return pieces, cut.pieces()

    def release(self, samples: Samples) -> None:
        if self._kept is not None:
            return
        numbers, counts = np.unique(samples.info["piece"], return_counts=True)
        with self._changed:
            for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
                if (piece := self._pieces.get(number)) is not None:
                    piece.users -= count
                    if not piece.users:
                        self._held -= (piece.stop - piece.start) * piece.is_started
                        if self._room and piece.offset is not None and piece.done.is_set():
                            self._room.give_back(piece.offset, piece.stop - piece.start)
                        piece.data, piece.is_started = b"", True
                        del self._pieces[number]
                        self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        # An error's traceback holds the frames that hold its piece, and through them all the rest.
        for piece in list(self._pieces.values()):
            piece.data, piece.error, piece.second_copy = b"", None, None
        self._room = None
        self._pieces.clear()
        self._waiting.clear()
        self._urgent.clear()
