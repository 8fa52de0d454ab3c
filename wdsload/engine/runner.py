"""One pass over an epoch: keep the workers busy, and hand results over in order."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from wdsload.engine.blocks import Block, chunk_limits, cut_blocks
from wdsload.engine.buffers import BufferPool
from wdsload.engine.compute import Compute
from wdsload.engine.executor import Executor, with_original_type
from wdsload.engine.workers import Workers
from wdsload.errors import DataError, UsageError
from wdsload.feeds.indexed import Source
from wdsload.feeds.remote import LOOKAHEAD_BYTES
from wdsload.spec.definition import Definition

if TYPE_CHECKING:
    from wdsload.engine.device import DeviceFeed

log = logging.getLogger("wdsload")

STAGES = "plan", "read", "decode", "user"
ALWAYS_TOLERATED = 8  # bad samples; a share means little in a tiny set
_BLOCKS_AHEAD = 2
_CHUNKS_AHEAD_PER_THREAD = 2


@dataclass
class Stats:
    batches: int = 0
    samples: int = 0
    bad_samples: int = 0
    stored_bytes: int = 0
    waited: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))


@dataclass
class Setup:
    """What stays the same from pass to pass."""

    definition: Definition
    compute: Compute
    workers: int = 0
    start_method: str | None = None
    lookahead: int = LOOKAHEAD_BYTES
    device: "DeviceFeed | None" = None
    pool: BufferPool = field(default_factory=BufferPool)
    stats: Stats = field(default_factory=Stats)


class Runner:
    """Its threads and processes exist from the first result until `close`."""

    def __init__(self, setup: Setup, source: Source) -> None:
        self._setup, self._source = setup, source
        self._owner = os.getpid()
        self._workers = Workers()
        self._threads: list[threading.Thread] = []
        self._planned: queue.Queue[Any] = queue.Queue(2)
        self._tasks: queue.SimpleQueue[tuple[Block, int] | None] = queue.SimpleQueue()
        self._waiting: deque[Block] = deque()  # planned, but not yet given to the threads
        self._active: deque[Block] = deque()
        self._chunks_ahead = 0
        self._end: Any = None  # how planning ended: True, or its error
        self._closing = threading.RLock()
        self._bad = 0

    def __iter__(self) -> Iterator[Any]:
        setup = self._setup
        for block in self._threaded() if setup.workers else self._inline():
            setup.stats.stored_bytes += sum(block.nbytes)
            results, block.results = deque(block.results), []
            sizes = block.sizes[: len(results)]
            start = 0
            for size in sizes:
                self._check_open()
                if block.skipped:
                    self._report_skipped(block, range(start, start + size))
                start += size
                setup.stats.batches += 1
                setup.stats.samples += size
                if setup.device:
                    yield setup.compute.presented(setup.device.receive(results.popleft()))
                else:
                    yield setup.compute.presented(results.popleft())
            if block.errors:
                raise with_original_type(block.errors[min(block.errors)])

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError("This pass began in the parent process. Start another after a fork.")
        if self._source.cancel.is_set():
            raise UsageError("This pass was ended by close() or load_state_dict(). Start another.")

    def _windows(self) -> Iterator[list[Block]]:
        setup, windows = self._setup, self._source.windows()
        may_split = bool(setup.definition.batching) and not setup.compute.finishes_with_user_code
        while True:
            began = time.perf_counter()
            if (window := next(windows, None)) is None:
                return
            share = self._source.rows // max(setup.workers, 1)
            limits = chunk_limits(share, setup.lookahead, setup.compute.runs_user_code, may_split)
            blocks = [*cut_blocks(*window, limits)]
            setup.stats.busy["plan"] += time.perf_counter() - began
            yield blocks

    def _executor(self, workers: Workers | None = None) -> Executor:
        setup = self._setup
        branches, allocate = setup.definition.branches, setup.pool.allocate
        return Executor(branches, setup.compute, self._source, allocate, workers, setup.device)

    def _inline(self) -> Iterator[Block]:
        executor = self._executor()
        for blocks in self._windows():
            for block in blocks:
                self._check_open()
                began = time.perf_counter()
                for chunk in range(len(block.chunks)):
                    executor.run(block, chunk)
                    if block.errors:
                        break
                self._blame(block, time.perf_counter() - began)
                yield block

    def _threaded(self) -> Iterator[Block]:
        setup = self._setup
        workers = self._workers if setup.compute.runs_user_code else None
        if workers:
            workers.start(setup.compute, setup.workers, setup.start_method)
        self._spawn(self._plan, "wdsload-plan")
        for _ in range(len(workers.lines) if workers else setup.workers):
            self._spawn(self._work, "wdsload-work", self._executor(workers))
        while True:
            self._check_open()
            self._admit()
            if not self._active:
                break
            block, began = self._active[0], time.perf_counter()
            # The timeout also lets in windows that were planned meanwhile.
            while not block.done.wait(0.05):
                self._check_open()
                self._admit()
            self._blame(block, time.perf_counter() - began)
            self._chunks_ahead -= len(self._active.popleft().chunks)
            self._admit(may_wait=False)
            yield block
        if self._end is not True:
            raise self._end

    def _spawn(self, target: Any, name: str, *arguments: Any) -> None:
        thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _admit(self, may_wait: bool = True) -> None:
        enough = _CHUNKS_AHEAD_PER_THREAD * (len(self._threads) - 1)
        while len(self._active) < _BLOCKS_AHEAD or self._chunks_ahead < enough:
            if not self._waiting and not self._take_window(may_wait and not self._active):
                return
            block = self._waiting.popleft()
            self._active.append(block)
            self._chunks_ahead += len(block.chunks)
            for chunk in range(len(block.chunks)):
                self._tasks.put((block, chunk))

    def _take_window(self, must_wait: bool) -> bool:
        began = time.perf_counter()
        while self._end is None:
            try:
                planned = self._planned.get(must_wait, 0.1)
            except queue.Empty:
                if not must_wait:
                    break
                self._check_open()
                continue
            self._setup.stats.waited["plan"] += time.perf_counter() - began
            if isinstance(planned, list):
                self._waiting.extend(planned)
                return True
            self._end = planned
        return False

    def _plan(self) -> None:
        end: Any = True
        try:
            for blocks in self._windows():
                self._planned.put(blocks)
                if self._source.cancel.is_set():
                    return
        except BaseException as error:
            end = error
        if not self._source.cancel.is_set():
            self._planned.put(end)

    def _work(self, executor: Executor) -> None:
        while (task := self._tasks.get()) is not None and not self._source.cancel.is_set():
            try:
                executor.run(*task)
            except BaseException as error:  # such as SystemExit; the consumer must still wake
                task[0].errors[task[1]] = error
                task[0].done.set()
            del task

    def _blame(self, block: Block, waited: float) -> None:
        """Share the consumer's wait among the stages, as they shared the block's time."""
        stats = self._setup.stats
        spent = [item for seconds in block.seconds for item in seconds.copy().items()]
        total = sum(time for _, time in spent)
        for stage, seconds in spent:
            stats.busy[stage] += seconds
            stats.waited[stage] += waited * seconds / total

    def _report_skipped(self, block: Block, rows: range) -> None:
        for row in rows:
            if (message := block.skipped.get(row)) is None:
                continue
            log.warning("Skipped a bad sample: %s", message)
            self._setup.stats.bad_samples += 1
            self._bad += 1
            branch = self._setup.definition.branches[block.samples.info["branch"][row]]
            share = branch.max_bad_share or 0
            rows_in_epoch = self._source.rows
            if self._bad > max(share * rows_in_epoch, ALWAYS_TOLERATED if share else 0):
                raise DataError(
                    f"{self._bad:,} of this rank's {rows_in_epoch:,} samples are bad, more than "
                    f"max_bad_share={share:g} allows. The last: {message} Mend the data "
                    "(`wdsload verify --decode` lists all faults), or raise max_bad_share."
                )

    def close(self, is_idle: bool = False) -> None:
        if os.getpid() != self._owner:
            return
        with self._closing:
            self._source.cancel.set()
            self._source.reader.stop()
            self._workers.stop(is_idle)
            for _ in self._threads:
                self._tasks.put(None)
            with contextlib.suppress(queue.Empty):
                while True:
                    self._planned.get_nowait()
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join()
            self._threads = []
            self._workers.close()
            self._source.reader.close()
            for block in self._active:
                block.errors.clear()  # their tracebacks hold shared memory, in a cycle
            self._active.clear()
            self._waiting.clear()
