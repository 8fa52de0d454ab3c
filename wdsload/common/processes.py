"""Share tasks among processes that end with this one, even if it is killed."""

import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any


def in_processes(
    function: Callable[[Any], Any],
    tasks: Iterator[Any],
    workers: int,
    prepare: Callable[[], None] | None = None,
) -> Generator[Any, None, None]:
    """The results in order. Each process calls `prepare` first. One task is done right here."""
    first = list(itertools.islice(tasks, workers))
    workers, tasks = len(first), itertools.chain(iter(first), tasks)
    del first
    if workers <= 1:
        yield from map(function, tasks)
        return

    # Forked workers start in milliseconds, where spawned ones would cost more than a small pack.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _prepare_worker, (prepare,))
    in_order: deque[Future[Any]] = deque()
    running: set[Future[Any]] = set()
    try:
        for task in tasks:
            in_order.append(pool.submit(function, task))
            running.add(in_order[-1])
            if len(running) >= 2 * workers:
                running = wait(running, return_when=FIRST_COMPLETED).not_done
            while in_order and in_order[0].done():
                yield in_order.popleft().result()
        while in_order:
            yield in_order.popleft().result()
    except BaseException:
        for process in list(pool._processes.values()):  # public only from Python 3.14
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker(prepare: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    gc.freeze()  # a collection would touch, and so copy, all of the parent's objects
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if prepare:
        prepare()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
