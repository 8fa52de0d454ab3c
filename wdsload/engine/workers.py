"""Processes that run the user's Python. They get bytes, and never touch storage or a GPU."""

import contextlib
import copy
import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import numpy as np
import torch

from wdsload.engine.blocks import BlockFile, Blocks
from wdsload.engine.loans import Borrowed, Loan
from wdsload.engine.mailbox import Mailbox
from wdsload.errors import Error, UsageError, WorkerError
from wdsload.ops.branch_program import Seconds
from wdsload.ops.chunk_values import Allocate, Stacked, allocate_new
from wdsload.ops.compiled_pipeline import CompiledPipeline
from wdsload.ops.operation import Chunk
from wdsload.ops.user_code.underway import Progress, progress_of
from wdsload.read.local import ChunkBytes
from wdsload.read.samples import BadSamples, CodeFailed, Samples

# While one thread reads and unpacks, the other's chunk keeps the process busy.
LINES_PER_WORKER = 2
_PLACE = struct.Struct("<qq")
_NOTICE = struct.Struct("<Q200s")  # a sample's seed, and the stage
_REQUEST = struct.Struct("<qqqqq")  # the chunk's place, the pass's number, and its stages' place
_GUARD_ADVICE = 'A script that spawns workers needs `if __name__ == "__main__":`.'
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


class Line:
    """One thread's way to a worker. Only places travel by pipe, so neither side can block."""

    _reaping = threading.Lock()  # of two threads that wait for one process, one gets no status

    def __init__(
        self,
        process: BaseProcess,
        connection: Connection,
        mailbox: Mailbox,
        notice: Mailbox,
        blocks: Blocks | None,
        worker: int,
    ) -> None:
        self.process, self.connection, self.mailbox = process, connection, mailbox
        self.notice = notice  # where the worker says what it is doing
        self._blocks, self._worker = blocks, worker
        self.stages = 0, 0, 0

    def progress(self) -> Progress | None:
        """As the worker last told it, a moment ago unless it is stopped."""
        seed, stage = _NOTICE.unpack(self.notice.view(0, _NOTICE.size).data)
        return (stage.rstrip(b"\0").decode(errors="replace"), seed) if any(stage) else None

    def arena(self, nbytes: int) -> np.ndarray:
        self.mailbox.restart()
        return self.mailbox.reserve(nbytes)[1]

    def call(
        self,
        samples: Samples,
        stored: ChunkBytes,
        sizes: Sequence[int] | None,
        allocators: tuple[Allocate, Allocate],
        seconds: Seconds,
        is_split: bool,
    ) -> Any:
        """The chunk's values, or its finished batches if `sizes` is given.

        `allocators` are for stacked values and for other arrays. `is_split`: whether the first
        gives rows of a step that other chunks fill too.
        """
        (named, other), bucket = allocators, int(samples.info["bucket"][0])
        if loan := Loan(self._blocks, self._worker) if self._blocks else None:
            named, other = named if is_split else loan.allocate, loan.allocate
            if is_split:
                loan.add_rows(bucket, len(samples), named)
        request = samples, stored.offsets, stored.nbytes, sizes, loan and loan.terms
        try:
            answer = self._exchange(samples, self.mailbox.put(request))
            (offset, nbytes), wanted = self.mailbox.get(*answer)
            result, spent = self.mailbox.get(offset, nbytes, named, other, loan)
        finally:
            if loan:
                loan.end()
        for stage, elapsed in spent.items():
            seconds[stage] += elapsed
        if isinstance(result, BaseException):
            raise result
        if loan:
            self.mailbox.trim(sum(answer))
            loan.learn(wanted)
            if is_split:
                loan.learn_rows(bucket, result)
        return result

    def _exchange(self, samples: Samples, place: tuple[int, int]) -> tuple[int, int]:
        try:
            self.connection.send_bytes(_REQUEST.pack(*place, *self.stages))
            if self.connection not in wait([self.connection, self.process.sentinel]):
                raise EOFError
            return _PLACE.unpack(self.connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death(samples) from None

    def _death(self, samples: Samples) -> WorkerError:
        with self._reaping:
            self.process.join(1)
            code = self.process.exitcode
        how, advice = f"exited with status {code}", "See its output above."
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
            advice = "It may have run out of memory." if -code == signal.SIGKILL else advice
        elif type(self.process).__name__ != "ForkProcess":
            advice += f" {_GUARD_ADVICE}"
        return WorkerError(
            f"Worker process {self.process.pid} {how} before it finished the samples from "
            f"{samples.key(0)!r} to {samples.key(len(samples) - 1)!r}. {advice} Run with "
            "workers=0 to debug; the loader's state still resumes."
        )


class Workers:
    """Worker processes, which serve one pass at a time.

    Forked ones serve only that pass, since programs rely on them to see their globals afresh.
    """

    def __init__(self, start_method: str | None, blocks: Blocks | None) -> None:
        self._method, self.blocks = start_method or _default_method(), blocks
        self.lines: list[Line] = []
        self._processes: list[BaseProcess] = []
        # As a large argument, the stages would make each start() wait for that worker's imports.
        self._parcel = None if self._method == "fork" else Mailbox()
        self._passes, self._is_killed = 0, False
        self._free: list[list[Line]] = []  # of each worker
        self._lock = threading.Lock()

    @property
    def can_serve_again(self) -> bool:
        is_alive = not self._is_killed and all(each.is_alive() for each in self._processes)
        return self._parcel is not None and is_alive

    def begin_pass(self, compiled: CompiledPipeline, count: int) -> None:
        stages = 0, 0, 0
        if self._parcel is not None:
            self._passes += 1
            self._parcel.restart()
            stages = self._passes, *self._parcel.put(_pickled(compiled))
        self._start(self._parcel or compiled, count - len(self._processes))
        for line in self.lines:
            line.stages = stages

    def _start(self, payload: CompiledPipeline | Mailbox, count: int) -> None:
        if multiprocessing.current_process().daemon:
            raise UsageError(
                "This pipeline runs Python code in worker processes, which a daemon process such "
                "as a DataLoader worker cannot start. Pass load(workers=0)."
            )
        context: Any = multiprocessing.get_context(self._method)
        for _ in range(count):
            ours, theirs = zip(*(context.Pipe() for _ in range(LINES_PER_WORKER)), strict=True)
            boxes, notice = [Mailbox() for _ in ours], Mailbox()
            for box in boxes:
                box.names_classes = self._parcel is None  # forked
            process = context.Process(
                target=_serve,
                args=(payload, theirs, boxes, notice, self.blocks and self.blocks.file),
                name="wdsload-worker",
                daemon=True,
            )
            for pair in zip(ours, boxes, strict=True):
                self.lines.append(Line(process, *pair, notice, self.blocks, len(self._free)))
            self._free.append(self.lines[-LINES_PER_WORKER:])
            try:
                process.start()
            except (ConnectionError, EOFError) as error:
                raise WorkerError(
                    "The fork server ended before it started a worker. See its output above. "
                    f"{_GUARD_ADVICE}"
                ) from error
            self._processes.append(process)
            for connection in theirs:
                connection.close()

    @contextlib.contextmanager
    def line(self) -> Iterator[Line]:
        """A line to the least busy worker. There are as many lines as threads."""
        with self._lock:
            free = max(self._free, key=len)
            line = free.pop()
        try:
            yield line
        finally:
            free.append(line)

    def kill(self) -> None:
        """Wakes the threads that wait for an answer."""
        self._is_killed = True
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        """Idle workers may end by themselves, and so close their files."""
        for line in self.lines[::LINES_PER_WORKER]:
            with contextlib.suppress(OSError):
                line.connection.send_bytes(b"")
        deadline = time.monotonic() + 0.5
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
        self.kill()
        for process in self._processes:
            process.join()
            process.close()
        for line in self.lines:
            line.connection.close()
            line.mailbox.close()
        for line in self.lines[::LINES_PER_WORKER]:
            line.notice.close()
        if self._parcel:
            self._parcel.close()
        self.lines, self._processes, self._parcel = [], [], None


def _pickled(compiled: CompiledPipeline) -> bytes:
    try:
        return cloudpickle.dumps(compiled)
    except Exception as error:
        raise UsageError(
            f"A stage cannot be sent to a spawned worker ({error}). Create such objects inside "
            'the function, or pass load(start_method="fork") or load(workers=0).'
        ) from error


def _serve(
    given: CompiledPipeline | Mailbox,
    connections: Sequence[Connection],
    boxes: Sequence[Mailbox],
    notice: Mailbox,
    file: BlockFile | None,
) -> None:
    """A forked worker is given the stages themselves, and any other the mailbox that has them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers itself
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # the parent's garbage may hold CUDA tensors
    torch.set_num_threads(1)
    _keep_freed_memory()
    threading.Thread(target=_watch, args=(os.getppid(), notice), daemon=True).start()
    loaded = 0
    for box in boxes:
        box.names_classes = True
    turns = list(zip(connections, boxes, strict=True))
    while True:
        ready = wait(connections)
        # The line that was served last goes to the back: the other's chunk is the older.
        connection, mailbox = next(line for line in turns if line[0] in ready)
        turns.sort(key=lambda line: line[0] is connection)
        try:
            if not (message := connection.recv_bytes()):
                return
        except (EOFError, ConnectionError):
            return
        offset, nbytes, number, stages_offset, stages_nbytes = _REQUEST.unpack(message)
        if not isinstance(given, Mailbox):
            compiled = given
        elif number != loaded:
            stages = given.get(stages_offset, stages_nbytes)
            compiled, loaded = pickle.loads(stages), number
        place = _answer(compiled, mailbox, offset, nbytes, file)
        place = mailbox.put((place, mailbox.borrowed.wanted if mailbox.borrowed else Counter()))
        with contextlib.suppress(OSError, AttributeError, ValueError):
            sys.stdout.flush()  # a worker may be killed at any time
        with contextlib.suppress(ConnectionError):
            connection.send_bytes(_PLACE.pack(*place))


def _keep_freed_memory() -> None:
    """glibc would give each chunk's results back to the system, and take fresh pages again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**29)
        for nbytes in 2**25, 2**28:  # older versions refuse the second
            mallopt(_M_MMAP_THRESHOLD, nbytes)


def _watch(parent: int, notice: Mailbox) -> None:
    """Tell of progress, and end with the parent: one that is killed cannot end its workers."""
    loader = multiprocessing.parent_process()  # a fork server's child has another parent
    while os.getppid() == parent and loader and loader.is_alive():
        stage, seed = progress_of(threading.main_thread().ident) or ("", 0)
        _NOTICE.pack_into(notice.view(0, _NOTICE.size).data, 0, seed, stage.encode())
        time.sleep(0.25)
    os._exit(1)


def _answer(
    compiled: CompiledPipeline, mailbox: Mailbox, offset: int, nbytes: int, file: BlockFile | None
) -> tuple[int, int]:
    seconds: Seconds = defaultdict(float)
    mailbox.restart(offset + nbytes)
    try:
        samples, offsets, size, sizes, terms = mailbox.get(offset, nbytes)
        mailbox.borrowed = Borrowed(file, terms) if file else None
        # Shared memory is used again, so it is never given to code that could keep it.
        for_values = allocate_new if sizes else mailbox.allocate
        for_batches = allocate_new if compiled.batches.has_stages else mailbox.allocate
        chunk = Chunk(samples, mailbox.view(0, size), offsets, for_values)
        made = compiled.run(chunk, sizes, for_batches, seconds)
        values = made if sizes is None else {}
        names = {id(c.array): name for name, c in values.items() if isinstance(c, Stacked)}
        return _reply(mailbox, samples, (made, seconds), names)
    except CodeFailed as failed:
        return mailbox.put((CodeFailed(failed.row, failed.stage, _portable(failed.error)), seconds))
    except (BadSamples, Error) as error:
        return mailbox.put((error, seconds))
    except Exception as error:
        return mailbox.put((_portable(error), seconds))


def _reply(
    mailbox: Mailbox, samples: Samples, reply: Any, names: dict[int, str]
) -> tuple[int, int]:
    try:
        return mailbox.put(reply, names)
    except Exception as error:
        raise UsageError(
            f"Among the samples from {samples.key(0)!r} to {samples.key(len(samples) - 1)!r}, a "
            f"stage returned a value that cannot leave its worker process ({error}). Return "
            "tensors, arrays or other loaded values that pickle, or pass load(workers=0)."
        ) from error


def _portable(error: BaseException) -> BaseException:
    """A copy of the error that survives pickling, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        cloudpickle.dumps(error)
        portable = copy.copy(error)  # rebuilds it as unpickling will, but keeps its class
    except Exception:
        portable = RuntimeError(f"{type(error).__name__}: {error}")
    portable.__notes__ = [f"In the worker process:\n{trace}"]
    return portable


def _default_method() -> str:
    """Any but fork runs a script without a guard once more. macOS's libraries crash in a fork."""
    is_asked = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "spawn" if is_asked or sys.platform == "darwin" else "fork"
