"""Do one chunk of a bundle: read it, compute it, and stand in for its bad samples."""

import contextlib
import functools
import itertools
import threading
import time
import traceback
from typing import Any

import numpy as np

from wdsload.engine.buffers import Scratch
from wdsload.engine.bundles import Bundle
from wdsload.engine.device import DeviceSender
from wdsload.engine.substitutes import MOST_SEARCHED, BucketSearch, Substitution
from wdsload.engine.workers import Line, Workers
from wdsload.errors import Advice, DataError, StageError
from wdsload.errors.no_decoder import INTACT
from wdsload.ops.chunk_values import Allocate
from wdsload.ops.collate import join
from wdsload.ops.compiled_pipeline import CompiledPipeline
from wdsload.ops.operation import Chunk
from wdsload.ops.user_code.seeding import like_a_worker
from wdsload.ops.user_code.underway import progress_of
from wdsload.read.feed import LACKS_FIELD, Supply
from wdsload.read.samples import BadSamples, CodeFailed, SampleFault, Samples

QUEUED = "its turn after"
_SKIP_ADVICE = Advice(
    "Mend or replace the shard, or use {} to go on without its bad samples. `wdsload verify "
    "--decode` lists them all.",
    *("on_error", "skip"),
)
_INTACT_ADVICE = Advice("To go on without such samples, use {}.", "on_error", "skip")


class ChunkRunner:
    """Takes one thread's chunks from the feed through the operations to the device.

    With `workers`, the operations run in one of those processes. A bundle always ends up done.
    """

    def __init__(
        self,
        supply: Supply,
        search: BucketSearch,
        compiled: CompiledPipeline,
        allocate: Allocate,
        workers: Workers | None,
        sender: DeviceSender | None,
    ) -> None:
        self._supply, self._search, self._compiled = supply, search, compiled
        self._allocate, self._workers, self._sender = allocate, workers, sender
        self._scratch = Scratch()
        self._doing: tuple[Bundle, str, Samples, Line | None, int] | None = None

    def activity(self, bundle: Bundle) -> str | None:
        """What this runner is doing for the bundle, if anything. Any thread may ask."""
        if (doing := self._doing) is None or doing[0] is not bundle:
            return None
        _, stage, samples, line, thread = doing
        rows = list(range(len(samples)))
        if progress := line.progress() if line else progress_of(thread):
            if found := np.flatnonzero(samples.info["seed"] == progress[1]).tolist():
                stage, rows = progress[0], found[:1]
            elif line:
                stage = f"{QUEUED} {progress[0]}"
        place = self._supply.where(samples, rows[0])
        if len(rows) > 1:
            place += (
                f", or another of the {len(rows)} up to {self._supply.where(samples, rows[-1])}"
            )
        return f"{stage} on {place}" + (f", in worker process {line.process.pid}" if line else "")

    def run(self, bundle: Bundle, chunk: int) -> None:
        """Whatever goes wrong is left in the bundle, for the consumer to raise in its turn."""
        planned = bundle.samples[bundle.chunks[chunk]]
        try:
            self._run_in_place(bundle, chunk, planned)
        except (DataError, StageError) as error:
            bundle.errors[chunk] = self._first_fault(bundle) or error
        except Exception as error:
            bundle.errors[chunk] = error
        self._supply.reader.release(planned)
        if bundle.finish_chunk():
            try:
                if not bundle.errors:
                    self._finish(bundle)
            except Exception as error:
                bundle.errors[chunk] = error
            bundle.parts, bundle.whole = {}, {}
            bundle.done.set()
        self._doing = None

    def count_bad(self, samples: Samples) -> int:
        with like_a_worker():
            return len(self._find_bad(None, samples))

    def _find_bad(self, line: Line | None, samples: Samples) -> list[int]:
        """Try samples that are in no batch. Errors of the user's code wait for their turn."""
        rows, bad = np.arange(len(samples)), []
        while len(rows):
            try:
                self._attempt(Bundle(tried := samples[rows], [], 1), 0, tried, line)
                break
            except BadSamples as found:
                done = list(found.causes)
                bad += rows[done].tolist()
            except CodeFailed as failed:
                done = [failed.row]
            rows = np.delete(rows, done)
        return bad

    def _run_in_place(self, bundle: Bundle, chunk: int, planned: Samples) -> None:
        if self._workers:
            with self._workers.line() as line:
                self._run(bundle, chunk, planned, line)
        else:
            with like_a_worker() if self._compiled.runs_user_code else contextlib.nullcontext():
                self._run(bundle, chunk, planned, None)

    def _first_fault(self, bundle: Bundle) -> Exception | None:
        """Do several steps again one by one, so that those before the fault are handed over."""
        start = 0
        for size in bundle.sizes if len(bundle.sizes) > 1 else ():
            step = Bundle(bundle.samples[start : start + size], [size], 1)
            try:
                self._run_in_place(step, 0, step.samples)
                self._finish(step)
            except Exception as error:
                return error
            bundle.results += step.results
            start += size
        return None

    def _run(self, bundle: Bundle, chunk: int, planned: Samples, line: Line | None) -> None:
        first, find_bad = bundle.chunks[chunk].start, functools.partial(self._find_bad, line)
        rows = Substitution(planned, self._supply, self._search, find_bad)
        if self._supply.definition.excluded:
            rows.replace_excluded()
        while True:
            try:
                self._attempt(bundle, chunk, rows.samples, line)
                break
            except CodeFailed as failed:
                raise self._stage_error(rows.samples, failed) from failed.error
            except BadSamples as bad:
                causes = bad.causes
            for row in filter(rows.is_original, sorted(causes)):
                self._skip(bundle, first + row, self._supply.fault(planned, row, causes[row]))
            rows.replace_bad(causes)
        if rows.samples is not planned:
            bundle.strays.update((first + rows.strays()).tolist())

    def _skip(self, bundle: Bundle, row: int, fault: SampleFault) -> None:
        info = bundle.samples.info
        if self._supply.definition.branches[info["branch"][row]].max_bad_share is None:
            is_intact = INTACT in str(fault) or fault.reason.startswith(LACKS_FIELD)
            advice = _INTACT_ADVICE if is_intact else _SKIP_ADVICE
            raise DataError(fault, advice, shard=fault.shard, key=fault.key)
        if info["valid"][row]:
            bundle.skipped[row] = fault
        info["valid"][row] = False

    def _attempt(self, bundle: Bundle, chunk: int, samples: Samples, line: Line | None) -> None:
        compiled, seconds = self._compiled, bundle.seconds[chunk]
        began, thread = time.perf_counter(), threading.get_ident()
        self._doing = bundle, "reading", samples, None, thread
        stored = self._supply.read(samples, line.arena if line else self._scratch)
        seconds["read"] += time.perf_counter() - began
        bundle.nbytes[chunk] += stored.nbytes
        self._doing = bundle, "decoding and the stages", samples, line, thread
        allocate = bundle.allocator(chunk, self._allocate)
        sizes = bundle.sizes if compiled.batches.is_user_code else None
        if line:
            allocators = allocate, self._allocate
            result = line.call(samples, stored, sizes, allocators, seconds, bundle.is_split)
        else:
            whole, stacks = Chunk(samples, stored.data, stored.offsets, allocate), bundle.is_split
            result = compiled.run(whole, sizes, self._allocate, seconds, stacks)
        if sizes:
            bundle.results = result
        else:
            if self._sender:
                self._sender.decode(result)
            bundle.parts[chunk] = result

    def _finish(self, bundle: Bundle) -> None:
        self._doing = bundle, "making and sending the batch", bundle.samples, None, 0
        if bundle.strays:
            self._check_buckets(bundle)
        if parts := [part for _, part in sorted(bundle.parts.items())]:
            values = parts[0] if len(parts) == 1 else join(parts, bundle.whole)
            try:
                bundle.results = self._compiled.batches.make(
                    values, bundle.samples, bundle.sizes, self._allocate, bundle.seconds[0]
                )
            except CodeFailed as failed:
                raise self._stage_error(bundle.samples, failed) from failed.error
        if self._sender:
            bundle.results = self._sender.send(bundle.results)

    def _check_buckets(self, bundle: Bundle) -> None:
        """A search of a large bucket may have missed its few sound samples."""
        sizes, definition = bundle.sizes, self._supply.definition
        if definition.groups and definition.batching:  # each group has a bucket of its own
            sizes = [definition.groups.size] * (len(bundle.samples) // definition.groups.size)
        for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)]):
            step = set(range(*bounds))
            if (stayed := step - bundle.strays) and stayed != step:
                raise DataError(
                    f"{self._supply.where(bundle.samples, min(stayed))} is in a bucket of which "
                    f"{MOST_SEARCHED:,} samples in a row are bad, so its batch cannot be filled. "
                    "Pass the bad ones, which `wdsload verify --decode` lists, to load(exclude=)."
                )

    def _stage_error(self, samples: Samples, failed: CodeFailed) -> StageError:
        error = failed.error
        notes = getattr(error, "__notes__", [])
        trace = traceback.format_tb(error.__traceback__) if error.__traceback__ else notes
        return StageError(
            f"{self._supply.where(samples, failed.row)}: {failed.stage} raised "
            f"{type(error).__name__}: {error}\n{''.join(trace).rstrip()}"
        )


def with_original_type(error: BaseException) -> BaseException:
    """Let `except ValueError` still catch a ValueError from user code, as with a DataLoader."""
    original, message = type(error.__cause__), str(error)
    is_wrapped = isinstance(error, StageError) and error.__cause__ is not None
    if not is_wrapped or issubclass(original, StopIteration | StageError):
        return error
    members = {"__str__": lambda _: message, "__reduce__": lambda _: (StageError, (message,))}
    try:
        both: Any = type("StageError", (StageError, original), members | {"__module__": "wdsload"})
        typed = both.__new__(both)
    except TypeError:
        return error
    typed.args, typed.__cause__ = (message,), error.__cause__
    return typed
