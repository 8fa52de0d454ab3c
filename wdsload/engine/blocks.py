"""Shared memory that workers write their large results into, and that the user then gets as it is.

The loader owns every block. It lends some with each chunk, and a block is lent again only once no
array refers to it. They lie in an anonymous file, so the size of /dev/shm is no limit.
"""

import atexit
import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections import Counter, defaultdict, deque
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from wdsload.engine.forks import Forks

CAN_SHARE = hasattr(os, "memfd_create")
SMALLEST_BYTES = 32 * 2**10  # a smaller array is quicker to copy
_FIRST_OFFSET = 2**24
_MOST_IDLE = 8  # of each size, for each one that a chunk needs
_MADV_POPULATE_READ = 22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

Shelf = tuple[int | None, int]  # the worker that has these blocks' pages mapped, and their size
Layout = tuple[tuple[int, ...], np.dtype]  # of one row


def block_size(nbytes: int) -> int:
    """Pages that are never written cost nothing."""
    return 1 << (nbytes - 1).bit_length()


class BlockFile:
    """Is mapped in parts, each from one power of two to the next. No block crosses those."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._parts = descriptor, dict[int, Any]()
        self._written: dict[int, int] = {}  # the most bytes, by offset
        self.close = weakref.finalize(self, os.close, descriptor)  # the parts stay mapped
        self.close.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self.descriptor),)

    def view(self, offset: int, nbytes: int) -> np.ndarray:
        """Every view and tensor that is made from the result keeps that very array alive."""
        start = 1 << offset.bit_length() - 1
        if (part := self._parts.get(start)) is None:
            part = self._parts.setdefault(start, self._mapped(start))
        return np.ndarray(nbytes, np.uint8, part, offset - start)

    def to_write(self, offset: int, nbytes: int) -> np.ndarray:
        """Mapping pages all at once costs a third of what a fault for each does."""
        memory = self.view(offset, nbytes)
        if self._written.get(offset, 0) < nbytes:
            self._written[offset], before = nbytes, offset % mmap.PAGESIZE
            _libc.madvise(memory.ctypes.data - before, before + nbytes, _MADV_POPULATE_READ)
        return memory

    def offset_of(self, array: np.ndarray) -> int | None:
        for start, part in [*self._parts.items()]:
            if 0 <= (within := array.ctypes.data - ctypes.addressof(part)) < start:
                return start + within
        return None

    def _mapped(self, start: int) -> Any:
        """Python's mmap would hold a descriptor for as long as the user keeps a batch."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, start, access, mmap.MAP_SHARED, self.descriptor, start)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = (ctypes.c_ubyte * start).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, start).atexit = False
        return memory


def _received(duplicate: Any) -> BlockFile:
    return BlockFile(duplicate.detach())


class _Lease(weakref.ref[np.ndarray]):
    """One object, where `weakref.finalize` makes five: those would bring on full collections."""

    __slots__ = "blocks", "forks_before", "offset", "shelf"
    blocks: "Blocks"
    forks_before: int
    offset: int
    shelf: Shelf


_leases: dict[int, _Lease] = {}  # by id
atexit.register(_leases.clear)


def _end_lease(lease: _Lease) -> None:
    del _leases[id(lease)]
    lease.blocks.release(lease.shelf, lease.offset, lease.forks_before)


class Blocks:
    """The loader's side. Returning a block takes no lock: the collector may do it in any call."""

    def __init__(self) -> None:
        self.file, self._owner = BlockFile(os.memfd_create("wdsload")), os.getpid()
        self._end, self._growing = _FIRST_OFFSET, threading.Lock()
        self._idle: defaultdict[Shelf, deque[int]] = defaultdict(deque)
        # What chunks have needed, and so will again:
        self.most_wanted: Counter[int] = Counter()  # blocks, by size
        self.layouts: dict[int, dict[str, Layout]] = {}  # stacked values, by bucket and name
        self._emptied: defaultdict[int, deque[int]] = defaultdict(deque)  # by size
        self._leased: set[int] = set()
        self._forks = Forks(self._leased.__len__)
        self._seen_by_forks: deque[tuple[Shelf, int, int, int]] = deque()
        self._forks_ended = 0  # when those were last gone through
        self._is_closed = False

    @property
    def is_used(self) -> bool:
        return self._end > _FIRST_OFFSET

    def allocate(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, worker: int | None = None
    ) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes < SMALLEST_BYTES:
            return np.empty(shape, dtype)
        shelf = worker, block_size(nbytes)
        return self.lease(shelf, self._take(shelf))[:nbytes].view(dtype).reshape(shape)

    def lend(self, worker: int) -> dict[int, list[int]]:
        """Offsets, by size. Each must be leased or put back."""
        self._recover()
        wanted = self.most_wanted.items()
        return {size: [self._take((worker, size)) for _ in range(n)] for size, n in wanted}

    def lease(self, shelf: Shelf, offset: int) -> np.ndarray:
        """The block's bytes. It is put back when nothing refers to them."""
        memory = self.file.view(offset, shelf[1])
        self._leased.add(offset)
        lease = _Lease(memory, _end_lease)
        lease.blocks, lease.shelf, lease.offset = self, shelf, offset
        lease.forks_before, _leases[id(lease)] = self._forks.count, lease
        return memory

    def put_back(self, shelf: Shelf, offset: int) -> None:
        idle, size = self._idle[shelf], shelf[1]
        if not self._is_closed and len(idle) < _MOST_IDLE * (self.most_wanted[size] or 1):
            idle.append(offset)
        else:
            _libc.madvise(self.file.view(offset, size).ctypes.data, size, mmap.MADV_REMOVE)
            self._emptied[size].append(offset)

    def _take(self, shelf: Shelf) -> int:
        for offsets in self._idle[shelf], self._emptied[size := shelf[1]]:
            try:
                return offsets.pop()
            except IndexError:
                continue
        with self._growing:
            offset = self._end + -self._end % size
            self._end = offset + size
            os.ftruncate(self.file.descriptor, 1 << offset.bit_length())
            self.file.view(offset, size)  # maps it while the file is open
        return offset

    def release(self, shelf: Shelf, offset: int, forks_before: int) -> None:
        if os.getpid() == self._owner:
            self._leased.discard(offset)
            self._settle(shelf, offset, forks_before, self._forks.count)

    def _settle(self, shelf: Shelf, offset: int, after: int, until: int) -> None:
        """A process that was forked during the lease has the array too, and may still read it."""
        if self._is_closed:
            self._forks.refresh()
        if self._forks.any_running(after, until):
            self._seen_by_forks.append((shelf, offset, after, until))
        else:
            self.put_back(shelf, offset)

    def _recover(self) -> None:
        self._forks.refresh()
        if (ended := self._forks.ended) == self._forks_ended:
            return
        self._forks_ended = ended
        with contextlib.suppress(IndexError):  # another thread took the last
            for _ in range(len(self._seen_by_forks)):
                self._settle(*self._seen_by_forks.popleft())

    def close(self) -> None:
        """Only the blocks that the user keeps go on taking memory."""
        self._is_closed = True
        if os.getpid() == self._owner:
            self._recover()
            for shelf, idle in [*self._idle.items()]:
                while idle:
                    self.put_back(shelf, idle.pop())
        self.file.close()
