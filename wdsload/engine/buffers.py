"""Reuse the memory of batches that the user has let go.

Fresh pages cost about a fifth as much as decoding a photo into them.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from wdsload.common.memory import new_bytes

_SMALLEST_BYTES = 256 * 2**10
_MOST_IDLE = 8


def _pageable(nbytes: int) -> np.ndarray:
    return np.empty(nbytes, np.uint8)


class BufferPool:
    def __init__(self, new_buffer: Callable[[int], np.ndarray] = _pageable) -> None:
        self._new_buffer = new_buffer
        # No lock: the garbage collector may return a buffer from inside any other call.
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < _SMALLEST_BYTES:
            return np.empty(shape, dtype)
        buffer = self._take(nbytes + 64)
        start = -buffer.ctypes.data % 64
        # Every view and tensor made from `lease` keeps it alive, so none is ever overwritten.
        lease = np.frombuffer(buffer.data[start : start + nbytes], dtype)
        weakref.finalize(lease, self._idle.append, buffer).atexit = False
        return lease.reshape(shape)

    def _take(self, nbytes: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                buffer = self._idle.pop()
            except IndexError:
                break
            if nbytes <= len(buffer) <= 2 * nbytes:
                return buffer
            self._idle.appendleft(buffer)
        return self._new_buffer(nbytes)

    def clear(self) -> None:
        self._idle.clear()  # a batch that is still in use refers to it
        self._idle = deque(maxlen=_MOST_IDLE)


class Scratch:
    """One thread's memory for a chunk's stored bytes."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def __call__(self, nbytes: int) -> np.ndarray:
        if nbytes > len(self._buffer):
            self._buffer = new_bytes(nbytes + nbytes // 2)
        return self._buffer[:nbytes]
