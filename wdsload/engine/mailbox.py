"""Memory shared with one worker process, and objects passed through it.

It is an anonymous file: it has no name to leave behind, and the size of /dev/shm does not limit it.
"""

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

from wdsload.ops.chunk_values import Allocate, as_array

_OUT_OF_BAND_BYTES = 4096


class Mailbox:
    """Both sides take turns: space is handed out in order, from `used` on."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = _anonymous_file() if descriptor is None else descriptor
        self._memory = np.empty(0, np.uint8)
        self._places: dict[int, int] = {}  # address -> offset, of arrays allocated here
        self._arrays: list[np.ndarray] = []  # keeps those addresses from being used again
        self.used = 0
        self.names_classes = False  # whether the other side has the script's classes by name

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (DupFd(self._descriptor),)

    def restart(self, used: int = 0) -> None:
        self.used = used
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
        offset, memory = self.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        self._places[memory.ctypes.data] = offset
        self._arrays.append(memory)
        return memory.view(dtype).reshape(shape)

    def place(self, array: np.ndarray) -> int:
        """The offset of this array's bytes, which are copied in unless they are here already."""
        if array.flags.c_contiguous and (offset := self._places.get(array.ctypes.data)) is not None:
            return offset
        offset, memory = self.reserve(array.nbytes)
        memory.view(array.dtype).reshape(array.shape)[...] = array
        return offset

    def put(self, value: Any, names: dict[int, str] | None = None) -> tuple[int, int]:
        """Store an object; returns its place. `names` gives, by id, the arrays that are values."""
        stream = io.BytesIO()
        _Packer(stream, self, names or {}).dump(value)
        offset, memory = self.reserve(stream.tell())
        memory.data[:] = stream.getbuffer()
        return offset, len(memory)

    def get(self, offset: int, nbytes: int, named: Allocate, other: Allocate) -> Any:
        """Load an object. Its arrays are copied out, into memory from `named` or `other`."""

        def copied(name: str | None, start: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
            out = other("", shape, dtype) if name is None else named(name, shape, dtype)
            out[...] = self.view(start, out.nbytes).view(dtype).reshape(shape)
            return out

        unpacker = _Unpacker(io.BytesIO(self.view(offset, nbytes).data))
        unpacker.copied = copied
        return unpacker.load()

    def close(self) -> None:
        self.restart()
        self._memory = np.empty(0, np.uint8)
        descriptor, self._descriptor = self._descriptor, -1  # its number may go to another file
        os.close(descriptor)


def _shared_array(*reference: Any) -> None:
    """Marks, in a pickle, an array that lies in the mailbox. The unpickler replaces it."""


class _Packer(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, mailbox: Mailbox, names: dict[int, str]) -> None:
        super().__init__(stream)
        self._mailbox, self._names = mailbox, names

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            name = self._names.get(id(value))
            if name is not None or value.nbytes >= _OUT_OF_BAND_BYTES:
                offset = self._mailbox.place(value)
                return _shared_array, (name, offset, value.shape, value.dtype.str)
        elif type(value) is torch.Tensor and (array := as_array(value)) is not None:
            return _tensor, (array,)
        elif type(value) is torch.Tensor and _is_small_float(value):  # float8 does not unpickle
            bits = value.view(torch.uint8 if value.itemsize == 1 else torch.int16)
            return torch.Tensor.view, (bits, value.dtype)
        elif isinstance(value, type) and self._mailbox.names_classes and _is_scripts(value):
            return _scripts_class, (value.__qualname__,)
        return super().reducer_override(value)


def _is_small_float(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.is_floating_point() and tensor.itemsize <= 2


def _is_scripts(kind: type) -> bool:
    """Sent by value, such a class would arrive as another, or overwrite the script's own."""
    return kind.__module__ in ("__main__", "__mp_main__") and "<" not in kind.__qualname__


def _scripts_class(name: str) -> type:
    return operator.attrgetter(name)(sys.modules["__main__"])


class _Unpacker(pickle.Unpickler):
    copied: Callable[..., np.ndarray]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.copied if found is _shared_array else found


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("wdsload")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _received(duplicate: Any) -> Mailbox:
    return Mailbox(duplicate.detach())
