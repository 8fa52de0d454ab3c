"""Run functions in a process of their own, and account for its CPU time and memory."""

import contextlib
import multiprocessing
import os
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

_CALL_SECONDS = 300
_MEMORY_SAMPLING_SHARE = 0.01  # of one core


class Failed(Exception):
    """A function raised, or its process died or hung."""

    @property
    def note(self) -> str:
        return "failed: " + str(self).strip().splitlines()[-1][:100]


def tree(pid: int | None = None) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds() -> float:
    """Of this process and its descendants, living or waited for."""
    total = time.process_time() + sum(os.times()[2:4])
    for process in tree()[1:]:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pid: int | None = None) -> int:
    """The tree's proportional set size, without mapped files: those are the system's cache."""
    total = 0
    for process in tree(pid):
        with contextlib.suppress(psutil.Error):
            try:
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            except OSError:
                rollup = ""
            if parts := re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup):
                total += 1024 * sum(map(int, parts))
            else:
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)
    return total


class Process:
    """Use with `with`. `peak` is the most memory seen during the last call."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._line, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._log.name))
        self._process.start()
        theirs.close()
        self.peak = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._line.close()
        self._process.join(5)  # lets a peer remove its shared memory
        if self._process.is_alive():
            for process in tree(self._process.pid):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._process.join()
        self._log.close()

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # `result` reports a death
            self._line.send((function, arguments))

    def result(self) -> Any:
        self.peak, pause, give_up = 0, 0.05, time.monotonic() + _CALL_SECONDS
        try:
            while not self._line.poll(pause):
                if time.monotonic() > give_up:
                    raise Failed(f"no answer in {_CALL_SECONDS} s")
                if not self._process.is_alive():  # its workers may hold the line open
                    raise EOFError
                began = time.thread_time()
                self.peak = max(self.peak, memory_bytes(self._process.pid))
                pause = min(max((time.thread_time() - began) / _MEMORY_SAMPLING_SHARE, 0.1), 2)
            is_done, value = self._line.recv()
        except (EOFError, OSError, psutil.Error):
            raise Failed(f"{self._log.read()[-2000:]}\nits process died") from None
        if not is_done:
            raise Failed(value)
        return value

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.begin(function, *arguments)
        return self.result()


def _serve(line: Connection, log: str) -> None:
    multiprocessing.set_start_method(None, force=True)  # as in a user's program
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with open(log, "a") as file:
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            function, arguments = line.recv()
            try:
                line.send((True, function(*arguments)))
            except Exception:
                line.send((False, traceback.format_exc()))
