"""Run independent tasks on this machine's cores or on Ray, and give the results in order."""

import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from wdsload.errors import WorkerError
from wdsload.job.cores import usable_cores


def run_tasks(
    function: Callable[[Any], Any],
    tasks: Iterable[Any],
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> Generator[Any, None, None]:
    """Yield `function(task)` for each task, in order.

    Tasks are drawn only as workers become free, so they need not all be in memory. A task may be
    run twice. No worker outlives the iteration, or this process.
    """
    if ray is not None:
        from wdsload.pack.ray_tasks import run_on_ray

        return run_on_ray(function, tasks, ray, workers)
    return _run_locally(function, iter(tasks), usable_cores() if workers is None else workers)


def _run_locally(
    function: Callable[[Any], Any], tasks: Iterator[Any], workers: int
) -> Generator[Any, None, None]:
    first = list(itertools.islice(tasks, workers))
    workers, tasks = len(first), itertools.chain(iter(first), tasks)
    del first
    if workers <= 1:
        yield from map(function, tasks)
        return

    # Forked workers start in milliseconds, where spawned ones would cost more than a small pack.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_prepare_worker)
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
    except BrokenProcessPool as error:
        raise WorkerError(
            "a worker process was killed, perhaps for lack of memory. "
            "Run the command again to continue, with fewer --workers if it happens again."
        ) from error
    except BaseException:
        for process in list(pool._processes.values()):  # public only from Python 3.14
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    gc.freeze()  # a collection would touch, and so copy, all of the parent's objects
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)
