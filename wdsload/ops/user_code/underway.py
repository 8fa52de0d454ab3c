"""What each thread's Python code is working on, for when a pass stands still.

Nothing is recorded for each sample: a loop leaves a function that reads its variables.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

Progress = tuple[str, int]  # the stage, and the seed of the sample

_underway: dict[int, Callable[[], Progress]] = {}


@contextlib.contextmanager
def underway(ask: Callable[[], Progress]) -> Iterator[None]:
    _underway[threading.get_ident()] = ask
    try:
        yield
    finally:
        _underway.pop(threading.get_ident(), None)


def progress_of(thread: int | None) -> Progress | None:
    with contextlib.suppress(LookupError, NameError):  # the loop has not begun, or has just ended
        return _underway[thread or 0]()
    return None
