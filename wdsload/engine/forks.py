"""Tell whether a forked process that saw some shared memory in use is still running.

Each child holds the writing end of a pipe, which closes when it ends or starts another program.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable


class Forks:
    """The forks of this process that happen while `is_in_use` says so."""

    def __init__(self, is_in_use: Callable[[], object]) -> None:
        self.count, self.ended, self._is_in_use = 0, 0, is_in_use
        self._pipes: dict[int, int] = {}  # by the fork's number; -1 if there was none to be had
        weakref.finalize(self, _close_all, self._pipes).atexit = False
        _watched.add(self)

    def any_running(self, after: int, until: int) -> bool:
        """Of those between two values of `count`, as of the last `refresh`."""
        return after < until and any(after < number <= until for number in [*self._pipes])

    def refresh(self) -> None:
        if not self._pipes or not _lock.acquire(blocking=False):  # the collector may be the caller
            return
        try:
            for number, pipe in [*self._pipes.items()]:
                with contextlib.suppress(OSError, KeyError):  # it is still open, or there is none
                    os.read(pipe, 1)
                    os.close(self._pipes.pop(number))
                    self.ended += 1
        finally:
            _lock.release()

    def _note(self) -> None:
        if not self._is_in_use():
            return
        self.refresh()
        try:
            reading, writing = os.pipe()
            os.set_blocking(reading, False)
            _for_child.append(writing)
        except OSError:
            reading = -1
        self._pipes[self.count + 1] = reading
        self.count += 1


_watched: weakref.WeakSet[Forks] = weakref.WeakSet()
_for_child: list[int] = []
_lock = threading.RLock()


def _close_all(pipes: dict[int, int]) -> None:
    for pipe in {*pipes.values()} - {-1}:
        os.close(pipe)


def _before() -> None:
    _lock.acquire()
    for each in [*_watched]:
        each._note()


def _in_parent() -> None:
    while _for_child:
        os.close(_for_child.pop())
    _lock.release()


def _in_child() -> None:
    _for_child.clear()
    _watched.clear()
    _lock.release()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
