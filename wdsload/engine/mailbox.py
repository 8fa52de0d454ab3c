"""Memory shared with one worker process, and objects passed through it.

It is an anonymous file: it has no name to leave behind, and the size of /dev/shm does not limit it.
Arrays are copied out of it, so large ones go into borrowed blocks where there are some.
"""

import contextlib
import io
import math
import mmap
import operator
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.typing import DTypeLike
from torchvision.tv_tensors import TVTensor

from wdsload.engine.loans import Borrowed, Loan
from wdsload.ops.chunk_values import Allocate, allocate_new, as_array

_OUT_OF_BAND_BYTES = 4096
_SPARE_BYTES = 4 * 2**20

_Place = tuple[int, bool]  # an offset, and whether it is that of a borrowed block


class Mailbox:
    """Both sides take turns: space is handed out in order, from `used` on."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = _anonymous_file() if descriptor is None else descriptor
        self._memory = np.empty(0, np.uint8)
        self._places: dict[int, _Place] = {}  # by address, of arrays allocated here
        self._arrays: list[np.ndarray] = []  # keeps those addresses from being used again
        self.used = self._most_needed = 0
        self.borrowed: Borrowed | None = None  # until the next restart
        self.names_classes = False  # whether the other side has the script's classes by name

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor),)

    def restart(self, used: int = 0) -> None:
        self.used, self.borrowed = used, None
        self._places.clear()
        self._arrays.clear()

    def view(self, offset: int, nbytes: int) -> np.ndarray:
        if offset + nbytes > len(self._memory):
            size = os.fstat(self._descriptor).st_size
            if offset + nbytes > size:
                size = 2 * (offset + nbytes)
                os.ftruncate(self._descriptor, size)
            self._memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        return self._memory[offset : offset + nbytes]

    def reserve(self, nbytes: int) -> tuple[int, np.ndarray]:
        offset = self.used + -self.used % 64
        self.used = offset + nbytes
        return offset, self.view(offset, nbytes)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        place, array = self._room(name, shape, np.dtype(dtype))
        self._places[array.ctypes.data] = place
        self._arrays.append(array)
        return array

    def place(self, name: str | None, array: np.ndarray) -> _Place:
        """Of this array's bytes, which are copied in unless they are here already."""
        may_be_here = self._places and array.flags.c_contiguous
        if may_be_here and (place := self._places.get(array.ctypes.data)):
            return place
        place, room = self._room(name, array.shape, array.dtype)
        room[...] = array
        return place

    def _room(
        self, name: str | None, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[_Place, np.ndarray]:
        nbytes = math.prod(shape) * dtype.itemsize
        lent = self.borrowed and self.borrowed.room(name, shape, dtype, nbytes)
        offset, memory = lent or self.reserve(nbytes)
        return (offset, bool(lent)), np.ndarray(shape, dtype, memory)

    def put(self, value: Any, names: dict[int, str] | None = None) -> tuple[int, int]:
        """Store an object; returns its place. `names` gives, by id, the arrays that are values."""
        stream = io.BytesIO()
        _Packer(stream, self, names or {}).dump(value)
        offset, memory = self.reserve(stream.tell())
        memory.data[:] = stream.getbuffer()
        return offset, len(memory)

    def get(
        self,
        offset: int,
        nbytes: int,
        named: Allocate = allocate_new,
        other: Allocate = allocate_new,
        loan: Loan | None = None,
    ) -> Any:
        """Load an object. Arrays that lie here are copied into memory from `named` or `other`."""

        def array(
            name: str | None, start: int, is_lent: bool, shape: tuple[int, ...], dtype: str
        ) -> np.ndarray:
            if loan and is_lent:
                return loan.array(start, shape, dtype)
            out = other("", shape, dtype) if name is None else named(name, shape, dtype)
            out[...] = self.view(start, out.nbytes).view(dtype).reshape(shape)
            return out

        unpacker = _Unpacker(io.BytesIO(self.view(offset, nbytes).data))
        unpacker.array = array
        return unpacker.load()

    def trim(self, needed: int) -> None:
        """Give back the pages far past these bytes, as after results that found no blocks."""
        kept, self._most_needed = 2 * needed + _SPARE_BYTES, max(self._most_needed, needed)
        if self._most_needed > kept:
            start, self._most_needed = kept - kept % mmap.PAGESIZE, needed
            with contextlib.suppress(OSError), mmap.mmap(self._descriptor, 0) as whole:
                whole.madvise(mmap.MADV_REMOVE, start)

    def close(self) -> None:
        self.restart()
        self._memory = np.empty(0, np.uint8)
        descriptor, self._descriptor = self._descriptor, -1  # its number may go to another file
        os.close(descriptor)


def _shared_array(*reference: Any) -> None:
    """Marks, in a pickle, an array that lies in shared memory. The unpickler replaces it."""


class _Packer(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, mailbox: Mailbox, names: dict[int, str]) -> None:
        super().__init__(stream)
        self._mailbox, self._names = mailbox, names

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            name = self._names.get(id(value))
            if name is not None or value.nbytes >= _OUT_OF_BAND_BYTES:
                place = self._mailbox.place(name, value)
                return _shared_array, (name, *place, value.shape, value.dtype.str)
        elif type(value) is torch.Tensor and (array := as_array(value)) is not None:
            return _tensor, (array,)
        elif type(value) is torch.Tensor and _is_small_float(value):  # float8 does not unpickle
            bits = value.view(torch.uint8 if value.itemsize == 1 else torch.int16)
            return torch.Tensor.view, (bits, value.dtype)
        elif isinstance(value, TVTensor) and _is_torchvisions(value):
            return _retyped, (value.as_subclass(torch.Tensor), type(value), vars(value))
        elif isinstance(value, type) and self._mailbox.names_classes and _is_scripts(value):
            return _scripts_class, (value.__qualname__,)
        return super().reducer_override(value)


def _is_small_float(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.is_floating_point() and tensor.itemsize <= 2


def _is_torchvisions(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__.startswith("torchvision.") and not tensor.requires_grad


def _retyped(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> Any:
    vars(typed := tensor.as_subclass(kind)).update(attributes)
    return typed


def _is_scripts(kind: type) -> bool:
    """Sent by value, such a class would arrive as another, or overwrite the script's own."""
    return kind.__module__ in ("__main__", "__mp_main__") and "<" not in kind.__qualname__


def _scripts_class(name: str) -> type:
    return operator.attrgetter(name)(sys.modules["__main__"])


class _Unpacker(pickle.Unpickler):
    array: Callable[..., np.ndarray]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.array if found is _shared_array else found


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("wdsload")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _received(duplicate: Any) -> Mailbox:
    return Mailbox(duplicate.detach())
