"""One pass: keep the workers busy, and hand results over in order."""

import atexit
import contextlib
import functools
import logging
import os
import queue
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from wdsload.engine.bundles import Bundle, chunk_limits, cut_bundles
from wdsload.engine.chunks import QUEUED, ChunkRunner, with_original_type
from wdsload.engine.device import DeviceSender
from wdsload.engine.pool import Pool
from wdsload.engine.substitutes import BucketSearch
from wdsload.engine.tolerance import Tolerance
from wdsload.engine.waiting import Wait
from wdsload.engine.workers import Workers
from wdsload.errors import UsageError
from wdsload.ops.chunk_values import allocate_new
from wdsload.ops.compiled_pipeline import CompiledPipeline
from wdsload.read.feed import Supply
from wdsload.read.samples import SampleFault

log = logging.getLogger("wdsload")

STAGES = "plan", "read", "decode", "user"
SKIPPED_KEPT = 1000
_BUNDLES_AHEAD = 2
_CHUNKS_AHEAD_PER_THREAD = 2
_GRACE_SECONDS = 1.0  # for busy workers to finish a chunk, if they can then serve another pass

_End = BaseException | Literal[True]  # how planning ended


@dataclass
class Stats:
    batches: int = 0
    samples: int = 0
    bad_samples: int = 0
    stored_bytes: int = 0
    by_branch: Counter[int] = field(default_factory=Counter)  # a blend's samples
    # The latest, each with its step.
    skipped: deque[tuple[int, SampleFault]] = field(
        default_factory=lambda: deque(maxlen=SKIPPED_KEPT)
    )
    waited: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))


class Pass:
    """Runs the steps of one supply, and hands their batches over in order.

    Its threads exist from the first result until `close`. An error comes in its step's turn.
    """

    def __init__(
        self,
        supply: Supply,
        compiled: CompiledPipeline,
        pool: Pool,
        sender: DeviceSender | None,
        stats: Stats,
    ) -> None:
        self._supply, self._compiled, self._pool = supply, compiled, pool
        self._sender, self._stats = sender, stats
        self._owner = os.getpid()
        self._workers: Workers | None = None
        self._threads: list[threading.Thread] = []
        self._planned: queue.Queue[list[Bundle] | _End] = queue.Queue(2)
        self._tasks: queue.SimpleQueue[tuple[Bundle, int] | None] = queue.SimpleQueue()
        self._waiting: deque[Bundle] = deque()  # planned, but not yet given to the threads
        self._active: deque[Bundle] = deque()
        self._chunks_ahead = 0
        self._end: _End | None = None
        self._closing = threading.RLock()
        self._search = BucketSearch(supply)
        tester = ChunkRunner(supply, self._search, compiled, allocate_new, None, sender)
        self._tolerance = Tolerance(supply, tester.count_bad)
        self._runners: list[ChunkRunner] = []
        self.is_closed = self._gave_up = False
        _unclosed.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        stats, sender, presented = self._stats, self._sender, self._compiled.batches.presented
        step, is_blend = self._supply.first_step, bool(self._supply.definition.blend)
        for bundle in self._threaded() if self._pool.size else self._inline():
            stats.stored_bytes += sum(bundle.nbytes)
            results, bundle.results = deque(bundle.results), []
            sizes = bundle.sizes[: len(results)]
            start = 0
            for size in sizes:
                self._check_open()
                self._tolerance.rows_reached += size
                if bundle.skipped:
                    self._report_skipped(bundle, range(start, start + size), step)
                if is_blend:
                    branches = bundle.samples.info["branch"][start : start + size]
                    stats.by_branch.update(branches.tolist())
                start, step = start + size, step + 1
                stats.batches += 1
                stats.samples += size
                yield presented(sender.receive(results.popleft()) if sender else results.popleft())
            if bundle.errors:
                raise with_original_type(bundle.errors[min(bundle.errors)])

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError("This pass began in the parent process. Start another after a fork.")
        if self._supply.cancel.is_set():
            raise UsageError("This pass was ended by close() or load_state_dict(). Start another.")

    def _windows(self) -> Iterator[list[Bundle]]:
        supply, compiled, windows = self._supply, self._compiled, self._supply.windows()
        may_split = bool(supply.definition.batching) and not compiled.batches.is_user_code
        while True:
            began = time.perf_counter()
            if (window := next(windows, None)) is None:
                return
            rows = supply.rows // max(self._pool.size, 1)
            limits = chunk_limits(rows, supply.share.lookahead, compiled.runs_user_code, may_split)
            written = compiled.pixels if len(window.samples) > 1 else 0  # finding it takes a draw
            bundles = [*cut_bundles(*window, limits, written)]
            self._stats.busy["plan"] += time.perf_counter() - began
            yield bundles

    def _runner(self) -> ChunkRunner:
        allocate = ((self._workers and self._workers.blocks) or self._pool.buffers).allocate
        return ChunkRunner(
            self._supply, self._search, self._compiled, allocate, self._workers, self._sender
        )

    def _inline(self) -> Iterator[Bundle]:
        runner = self._runner()
        for bundles in self._windows():
            for bundle in bundles:
                self._check_open()
                began = time.perf_counter()
                for chunk in range(len(bundle.chunks)):
                    runner.run(bundle, chunk)
                    if bundle.errors:
                        break
                self._blame(bundle, time.perf_counter() - began)
                yield bundle
            self._check_open()  # before the closed supply is asked for more

    def _threaded(self) -> Iterator[Bundle]:
        if self._compiled.runs_user_code:
            self._workers = self._pool.lend()
            self._workers.begin_pass(self._compiled, self._pool.size)
        self._spawn(self._plan, "wdsload-plan")
        for _ in range(len(self._workers.lines) if self._workers else self._pool.size):
            self._runners.append(self._runner())
            self._spawn(functools.partial(self._work, self._runners[-1]), "wdsload-work")
        while True:
            self._check_open()
            self._admit()
            if not self._active:
                break
            bundle, wait = self._active[0], self._wait()
            # The timeout also lets in windows that were planned meanwhile.
            while not bundle.done.wait(0.05):
                self._keep_waiting(wait)
                self._admit()
            self._blame(bundle, wait.seconds)
            self._chunks_ahead -= len(self._active.popleft().chunks)
            self._admit(may_wait=False)
            yield bundle
        if isinstance(self._end, BaseException):
            raise self._end

    def _wait(self) -> Wait:
        return Wait(self._pool.timeout, self._awaited)

    def _keep_waiting(self, wait: Wait) -> None:
        self._check_open()
        self._gave_up = wait.is_over
        wait.check()

    def _awaited(self) -> str:
        """Later bundles too: the first may only be queued behind one that holds up its worker."""
        activities = (each.activity(bundle) for bundle in self._active for each in self._runners)
        if found := sorted(filter(None, activities), key=lambda doing: doing.startswith(QUEUED)):
            return "; and for ".join(found[:4])
        names = dict.fromkeys(branch.dataset.name for branch in self._supply.definition.branches)
        return f"the next steps, which need the indexes or shards of {', '.join([*names][:4])}"

    def _spawn(self, target: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _admit(self, may_wait: bool = True) -> None:
        enough = _CHUNKS_AHEAD_PER_THREAD * (len(self._threads) - 1)
        while len(self._active) < _BUNDLES_AHEAD or self._chunks_ahead < enough:
            if not self._waiting and not self._take_window(may_wait and not self._active):
                return
            bundle = self._waiting.popleft()
            self._active.append(bundle)
            self._chunks_ahead += len(bundle.chunks)
            for chunk in range(len(bundle.chunks)):
                self._tasks.put((bundle, chunk))

    def _take_window(self, must_wait: bool) -> bool:
        wait = self._wait()
        while self._end is None:
            try:
                planned = self._planned.get(must_wait, 0.1)
            except queue.Empty:
                if not must_wait:
                    break
                self._keep_waiting(wait)
                continue
            self._stats.waited["plan"] += wait.seconds
            if isinstance(planned, list):
                self._waiting.extend(planned)
                return True
            self._end = planned
        return False

    def _plan(self) -> None:
        try:
            for bundles in self._windows():
                self._planned.put(bundles)
                if self._supply.cancel.is_set():
                    return
        except BaseException as error:
            self._end_plan(error)  # a name that outlived this clause would form a cycle
        else:
            self._end_plan(True)

    def _end_plan(self, end: _End) -> None:
        if not self._supply.cancel.is_set():
            self._planned.put(end)

    def _work(self, runner: ChunkRunner) -> None:
        while (task := self._tasks.get()) is not None and not self._supply.cancel.is_set():
            try:
                runner.run(*task)
            except BaseException as error:  # such as SystemExit; the consumer must still wake
                task[0].errors[task[1]] = error
                task[0].done.set()
            del task

    def _blame(self, bundle: Bundle, waited: float) -> None:
        """Share the consumer's wait among the stages, as they shared the bundle's time."""
        stats = self._stats
        spent = [item for seconds in bundle.seconds for item in seconds.copy().items()]
        total = sum(time for _, time in spent)
        for stage, seconds in spent:
            stats.busy[stage] += seconds
            stats.waited[stage] += waited * seconds / total

    def _report_skipped(self, bundle: Bundle, rows: range, step: int) -> None:
        for row in rows:
            if (fault := bundle.skipped.get(row)) is None:
                continue
            log.warning("Skipped a bad sample: %s", str(fault))
            self._stats.skipped.append((step, fault))
            self._stats.bad_samples += 1
            branch = self._supply.definition.branches[bundle.samples.info["branch"][row]]
            self._tolerance.count(branch.max_bad_share or 0, fault)

    def close(self) -> None:
        if self.is_closed or os.getpid() != self._owner:
            return
        with self._closing:
            self._supply.cancel.set()
            self._supply.reader.stop()
            for _ in self._threads:
                self._tasks.put(None)
            with contextlib.suppress(queue.Empty):
                while True:
                    self._planned.get_nowait()
            try:
                self._join_threads()
            finally:  # also after a second Ctrl-C, or the next call would wait again
                self.is_closed = True
            if not self._living_threads():
                self._free()

    def _living_threads(self) -> list[threading.Thread]:
        own = threading.current_thread()
        return [thread for thread in self._threads if thread.is_alive() and thread is not own]

    def _join_threads(self) -> None:
        """A thread cannot be killed. One that outlasts the timeout is left to itself."""
        if self._workers and not all(bundle.done.is_set() for bundle in self._active):
            try:
                self._join_for(_GRACE_SECONDS * self._workers.can_serve_again)
            finally:
                if self._living_threads():
                    self._workers.kill()
        wait = Wait(_GRACE_SECONDS, self._awaited) if self._gave_up else self._wait()
        while self._living_threads() and not wait.is_over:
            self._join_for(0.1)
            wait.tell()

    def _join_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._living_threads():
            thread.join(max(deadline - time.monotonic(), 0))

    def _free(self) -> None:
        if (workers := self._workers) is not None:
            self._workers = None
            if threading.current_thread() in self._threads:  # as by the collector, amid a chunk
                workers.kill()
            self._pool.take_back(workers)
        self._supply.reader.close()
        for bundle in self._active:
            bundle.errors.clear()  # their tracebacks hold shared memory, in a cycle
        self._active.clear()
        self._waiting.clear()
        self._threads, self._runners = [], []


_unclosed: weakref.WeakSet[Pass] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """An iterator that is still held would close its pass later, when the modules are gone."""
    for each in list(_unclosed):
        each.close()
