"""What belongs to the process, however many datasets it opens: clients, and file descriptors."""

import contextlib
import os
import resource
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from wdsload.storage.backend import Cancel
from wdsload.storage.retry import POLL, check_cancel

T = TypeVar("T")

_objects: weakref.WeakValueDictionary[Hashable, Any]
_making: threading.RLock


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """This process's one object for `key`, for as long as anyone holds it."""
    with _making:
        if (found := _objects.get(key)) is None:
            found = _objects[key] = make()
        return found


def last_change(path: str) -> int | None:
    """For the key of an object that is made from a file."""
    with contextlib.suppress(OSError):
        return os.stat(os.path.expanduser(path)).st_mtime_ns
    return None


def descriptor_share() -> int:
    """A quarter of `ulimit -n`: one for requests, one for local shards, and two to spare."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if allowed < 0 else min(max(allowed // 4, 1), 4096)


def request_slots() -> threading.Semaphore:
    """One is held for each request that ends by itself. A stream takes none, as it may wait."""
    count = descriptor_share()
    return shared(("requests", count), lambda: threading.Semaphore(count))


@contextlib.contextmanager
def holding(lock: "threading.Semaphore | threading.Lock", cancel: Cancel = None) -> Iterator[None]:
    while not lock.acquire(timeout=POLL):
        check_cancel(cancel)
    try:
        yield
    finally:
        lock.release()


def _start_afresh() -> None:
    global _objects, _making
    _objects, _making = weakref.WeakValueDictionary(), threading.RLock()


_start_afresh()
os.register_at_fork(after_in_child=_start_afresh)
