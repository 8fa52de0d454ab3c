"""Large buffers that go back to the system when they are let go.

malloc would keep them in the heap of the thread that asked, and each pass has new threads.
"""

import mmap
from contextlib import suppress

import numpy as np

_SMALLEST_MAPPED = 256 * 2**10


def mapped(size: int, *, is_sparse: bool = False) -> np.ndarray:
    """Zero bytes that cost nothing until they are written: 2 MiB at a time, unless `is_sparse`."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel that has none
            memory.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def new_bytes(size: int) -> np.ndarray:
    """Any bytes. Small buffers come from the heap, since a process may have only so many maps."""
    return np.empty(size, np.uint8) if size < _SMALLEST_MAPPED else mapped(size)
