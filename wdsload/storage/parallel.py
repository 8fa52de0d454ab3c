"""Run storage calls side by side in threads that end with the call.

The standard executor's threads would keep a process that waits on dead storage from exiting.
"""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from wdsload.storage import urls

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_REQUESTS = 32


def map_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int = MAX_REQUESTS,
    stop: threading.Event | None = None,
) -> list[Result]:
    """`function` of each item, in order. An error or Ctrl-C sets `stop` and is raised."""
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    stopped = stop or threading.Event()
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    waiting = iter(range(len(items)))
    lock = threading.Lock()

    def work() -> None:
        while not stopped.is_set():
            with lock:
                number = next(waiting, None)
            if number is None:
                return
            try:
                results[number] = function(items[number])
            except BaseException as error:
                errors.append(error)
                stopped.set()

    workers: list[threading.Thread] = []
    try:
        for _ in range(min(threads, len(items))):
            worker = threading.Thread(target=work, name="wdsload-index", daemon=True)
            worker.start()
            workers.append(worker)
        for worker in workers:
            worker.join()
    except BaseException:
        stopped.set()
        for worker in workers:
            worker.join(timeout=1 / len(workers))
        raise
    if errors:
        raise errors[0]
    return results


def scanning_threads(shards: Iterable[str]) -> int:
    """How many of these shards to read at once. Remote ones mostly wait."""
    is_local = all(urls.local_path(url) for url in shards)
    return min(os.cpu_count() or 1, 4) if is_local else 8
