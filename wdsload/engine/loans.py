"""The blocks that go to a worker with one chunk, as each side sees them.

Nobody waits for memory: the loader lends what earlier chunks needed. An array that finds no room
comes through the mailbox, and the next loan is larger.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from wdsload.engine.blocks import SMALLEST_BYTES, BlockFile, Blocks, block_size
from wdsload.ops.chunk_values import Allocate, Stacked, Values


class Terms(NamedTuple):
    blocks: dict[int, list[int]]  # offsets, by size
    # If the chunk is a part of a step: where its rows of the step's arrays lie, by name.
    rows: dict[str, tuple[int, tuple[int, ...], np.dtype]] | None


class Loan:
    """The loader's side. `end` it once the worker can no longer write."""

    def __init__(self, blocks: Blocks, worker: int) -> None:
        self._blocks, self._worker = blocks, worker
        self.terms = Terms(blocks.lend(worker), None)
        self._unused = {at: size for size, own in self.terms.blocks.items() for at in own}
        self._memory: dict[int, np.ndarray] = {}

    def add_rows(self, bucket: int, count: int, allocate: Allocate) -> None:
        places = {}
        for name, (shape, dtype) in self._blocks.layouts.get(bucket, {}).items():
            rows = allocate(name, (count, *shape), dtype)
            if (offset := self._blocks.file.offset_of(rows)) is not None:
                places[name] = offset, rows.shape, dtype
                self._memory[offset] = rows.reshape(-1).view(np.uint8)
        self.terms = self.terms._replace(rows=places)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """For an array that found no room. Its block then serves this worker."""
        return self._blocks.allocate(name, shape, dtype, self._worker)

    def array(self, offset: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """One that the worker has written."""
        if offset not in self._memory:
            shelf = self._worker, self._unused.pop(offset)
            self._memory[offset] = self._blocks.lease(shelf, offset)
        return np.ndarray(shape, dtype, self._memory[offset])

    def learn(self, wanted: Counter[int]) -> None:
        self._blocks.most_wanted = self._blocks.most_wanted | wanted  # others may be reading it

    def learn_rows(self, bucket: int, values: Values) -> None:
        stacks = {name: each.array for name, each in values.items() if isinstance(each, Stacked)}
        self._blocks.layouts[bucket] = {name: (a.shape[1:], a.dtype) for name, a in stacks.items()}

    def end(self) -> None:
        self._memory.clear()
        while self._unused:
            offset, size = self._unused.popitem()
            self._blocks.put_back((self._worker, size), offset)


class Borrowed:
    """The worker's side."""

    def __init__(self, file: BlockFile, terms: Terms) -> None:
        self._file, self._terms = file, terms
        self.wanted: Counter[int] = Counter()  # by size

    def room(
        self, name: str | None, shape: tuple[int, ...], dtype: np.dtype, nbytes: int
    ) -> tuple[int, np.ndarray] | None:
        """An offset, and the bytes there. `name` is given for the rows of a value."""
        blocks, rows = self._terms
        if name is not None and rows is not None:
            if name not in rows or rows[name][1:] != (shape, dtype):
                return None
            return rows[name][0], self._file.to_write(rows[name][0], nbytes)
        if nbytes < SMALLEST_BYTES:
            return None
        self.wanted[size := block_size(nbytes)] += 1
        if not blocks.get(size):
            return None
        return (offset := blocks[size].pop(0)), self._file.to_write(offset, nbytes)
