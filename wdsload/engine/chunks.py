"""Do one chunk of a block: read it, compute it, and stand in for its bad samples."""

import contextlib
import threading
import time
import traceback
from typing import Any

import numpy as np

from wdsload.engine.blocks import Block
from wdsload.engine.buffers import Scratch
from wdsload.engine.device import DeviceSender
from wdsload.engine.workers import Line, Workers
from wdsload.errors import Advice, DataError, StageError
from wdsload.ops.collate import join
from wdsload.ops.columns import Allocate, stacked
from wdsload.ops.compiled import CompiledPipeline
from wdsload.ops.operation import Chunk
from wdsload.ops.user_code.seeding import like_a_worker
from wdsload.ops.user_code.underway import progress_of
from wdsload.read.feed import Supply
from wdsload.read.samples import BadSamples, CodeFailed, Samples, scatter

MAX_SUBSTITUTES = 32
QUEUED = "its turn after"
_SKIP_ADVICE = Advice(
    "Mend or replace the shard, or use {} to go on without its bad samples. `wdsload verify "
    "--decode` lists them all.",
    *("on_error", "skip"),
)


class ChunkRunner:
    """Takes one thread's chunks from the feed through the operations to the device.

    With `workers`, the operations run in one of those processes. A block always ends up done.
    """

    def __init__(
        self,
        supply: Supply,
        compiled: CompiledPipeline,
        allocate: Allocate,
        workers: Workers | None,
        sender: DeviceSender | None,
    ) -> None:
        self._supply, self._compiled = supply, compiled
        self._allocate, self._workers, self._sender = allocate, workers, sender
        self._scratch = Scratch()
        self._doing: tuple[Block, str, Samples, Line | None, int] | None = None

    def activity(self, block: Block) -> str | None:
        """What this runner is doing for the block, if anything. Any thread may ask."""
        if (doing := self._doing) is None or doing[0] is not block:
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

    def run(self, block: Block, chunk: int) -> None:
        """Whatever goes wrong is left in the block, for the consumer to raise in its turn."""
        planned = block.samples[block.chunks[chunk]]
        try:
            self._run_in_place(block, chunk, planned)
        except (DataError, StageError) as error:
            block.errors[chunk] = self._first_fault(block) or error
        except Exception as error:
            block.errors[chunk] = error
        self._supply.reader.release(planned)
        if block.finish_chunk():
            try:
                if not block.errors:
                    self._finish(block)
            except Exception as error:
                block.errors[chunk] = error
            block.parts, block.whole = {}, {}
            block.done.set()
        self._doing = None

    def count_bad(self, samples: Samples) -> int:
        """Try samples that are in no batch. Errors of the user's code wait for their turn."""
        bad = 0
        while len(samples):
            try:
                with like_a_worker():
                    self._attempt(Block(samples, [], 1), 0, samples, None)
                break
            except BadSamples as found:
                bad, done = bad + len(found.causes), list(found.causes)
            except CodeFailed as failed:
                done = [failed.row]
            samples = samples[np.delete(np.arange(len(samples)), done)]
        return bad

    def _run_in_place(self, block: Block, chunk: int, planned: Samples) -> None:
        if self._workers:
            with self._workers.line() as line:
                self._run(block, chunk, planned, line)
        else:
            with like_a_worker() if self._compiled.runs_user_code else contextlib.nullcontext():
                self._run(block, chunk, planned, None)

    def _first_fault(self, block: Block) -> Exception | None:
        """Do several steps again one by one, so that those before the fault are handed over."""
        start = 0
        for size in block.sizes if len(block.sizes) > 1 else ():
            step = Block(block.samples[start : start + size], [size], 1)
            try:
                self._run_in_place(step, 0, step.samples)
                self._finish(step)
            except Exception as error:
                return error
            block.results += step.results
            start += size
        return None

    def _run(self, block: Block, chunk: int, planned: Samples, line: Line | None) -> None:
        samples, attempts = planned, np.zeros(len(planned), np.int64)
        while True:
            try:
                return self._attempt(block, chunk, samples, line)
            except CodeFailed as failed:
                raise self._stage_error(samples, failed) from failed.error
            except BadSamples as bad:
                causes = bad.causes
            parts = [(np.arange(len(samples)), samples)]
            for row, cause in sorted(causes.items()):
                self._skip(block, block.chunks[chunk].start + row, samples, row, cause, attempts)
                substitute = self._supply.substitutes(planned[row : row + 1], int(attempts[row]))
                parts.append((np.array([row]), substitute))
            samples = scatter(parts, len(samples))

    def _skip(
        self, block: Block, place: int, samples: Samples, row: int, cause: str, attempts: np.ndarray
    ) -> None:
        message = f"{self._supply.where(samples, row)}: {cause.rstrip('.')}."
        if not attempts[row]:
            if self._supply.definition.branches[samples.info["branch"][row]].max_bad_share is None:
                raise DataError(message, _SKIP_ADVICE)
            if samples.info["valid"][row]:
                block.skipped[place] = message
            block.samples.info["valid"][place] = False
        attempts[row] += 1
        if attempts[row] > MAX_SUBSTITUTES:
            raise DataError(
                f"{message} So were {MAX_SUBSTITUTES} substitutes in a row: the share of bad "
                "samples is too large to skip. `wdsload verify --decode` lists them."
            )

    def _attempt(self, block: Block, chunk: int, samples: Samples, line: Line | None) -> None:
        compiled, seconds = self._compiled, block.seconds[chunk]
        began, thread = time.perf_counter(), threading.get_ident()
        self._doing = block, "reading", samples, None, thread
        stored = self._supply.read(samples, line.arena if line else self._scratch)
        seconds["read"] += time.perf_counter() - began
        block.nbytes[chunk] += stored.nbytes
        self._doing = block, "decoding and the stages", samples, line, thread
        allocate = block.allocator(chunk, self._allocate)
        sizes = block.sizes if compiled.batches.is_user_code else None
        if line:
            result = line.call(samples, stored, sizes, (allocate, self._allocate), seconds)
        else:

            def work() -> Any:
                whole = Chunk(samples, stored.data, stored.offsets, allocate)
                columns = compiled.columns(whole, seconds)
                if sizes:
                    return compiled.batches.make(columns, samples, sizes, self._allocate, seconds)
                if len(block.chunks) > 1:
                    return {name: stacked(name, each, allocate) for name, each in columns.items()}
                return columns

            result = compiled.generators.run(work) if compiled.runs_user_code else work()
        if sizes:
            block.results = result
        else:
            block.parts[chunk] = result

    def _finish(self, block: Block) -> None:
        self._doing = block, "making and sending the batch", block.samples, None, 0
        if parts := [part for _, part in sorted(block.parts.items())]:
            columns = parts[0] if len(parts) == 1 else join(parts, block.whole)
            try:
                block.results = self._compiled.batches.make(
                    columns, block.samples, block.sizes, self._allocate, block.seconds[0]
                )
            except CodeFailed as failed:
                raise self._stage_error(block.samples, failed) from failed.error
        if self._sender:
            block.results = self._sender.send(block.results)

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
