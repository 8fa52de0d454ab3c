"""A named value for each sample of a dataset, worked out a shard at a time."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays
from wdsload.common.recent import Recent
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

Part = TypeVar("Part")
_recent: Recent[pa.Array] = Recent(256 * 2**20)


class TableColumn(ABC):
    """Gives the values of any samples, in any thread.

    Only the shards of those samples are looked at, so memory does not grow with the dataset.
    """

    origin: str  # where the values come from, for people
    is_json = False  # whether each value is the text of a JSON document

    def __init__(self, name: str, dataset: Dataset, identity: Hashable) -> None:
        """Columns of equal `identity` have equal values."""
        self.name, self.dataset, self._identity = name, dataset, identity
        self.is_local = dataset.is_local

    @abstractmethod
    def of_shard(self, shard: int) -> pa.Array:
        """A value for each of the shard's samples."""

    def check(self) -> None:
        """Read what is cheap to read now, so that its faults show at the call that named it."""
        return

    def place(self, number: int) -> str:
        """Where a sample's value comes from."""
        return sample_place(self.dataset, number)

    def take(self, numbers: np.ndarray) -> pa.Array:
        parts, order = self._parts(numbers)
        ascending = numbers if order is None else numbers[order]
        values = arrays.concat(self.name, parts, lambda row: self.place(int(ascending[row])))
        return values if order is None else values.take(_inverse(order))

    def values(self, numbers: np.ndarray) -> list[Any]:
        """As Python objects. A sample's value does not depend on which others are asked for."""
        parts, order = self._parts(numbers)
        found = [value for part in parts for value in arrays.python_values(part)]
        if self.is_json:
            found = [text and json.loads(text) for text in found]
        return found if order is None else [found[at] for at in _inverse(order).tolist()]

    def _take_from(self, shard: int, rows: np.ndarray) -> pa.Array:
        count = self.dataset.starts[shard + 1] - self.dataset.starts[shard]
        # A shard that is wanted whole is part of a scan, which does not come back to it.
        keep = len(rows) < count
        values = _recent.get((self._identity, shard), lambda: self.of_shard(shard), keep)
        return values.take(rows)

    def _parts(self, numbers: np.ndarray) -> tuple[list[pa.Array], np.ndarray | None]:
        if not len(numbers):
            return [self.of_shard(0)[:0] if self.dataset.count else pa.nulls(0)], None
        return by_shard(self.dataset, numbers, self._take_from, self.is_local)


def by_shard(
    dataset: Dataset, numbers: np.ndarray, fn: Callable[[int, np.ndarray], Part], is_local: bool
) -> tuple[list[Part], np.ndarray | None]:
    """`fn(shard, rows)` for each shard of these samples, and the order that this put them in."""
    order = None if (numbers[1:] >= numbers[:-1]).all() else numbers.argsort(kind="stable")
    numbers = numbers if order is None else numbers[order]
    starts = dataset.starts
    low, high = starts.searchsorted(numbers[[0, -1]], "right") - 1
    if high - low < len(numbers):
        shards = np.arange(low, high + 1)
    else:
        shards = np.unique(starts.searchsorted(numbers, "right") - 1)
    bounds = itertools.pairwise([*numbers.searchsorted(starts[shards]).tolist(), len(numbers)])
    pieces = [(shard, *own) for shard, own in zip(shards.tolist(), bounds, strict=True)]

    def work(piece: tuple[int, int, int]) -> Part:
        return fn(piece[0], numbers[piece[1] : piece[2]] - starts[piece[0]])

    wanted = [piece for piece in pieces if piece[1] < piece[2]]
    return map_threads(work, wanted, 1 if is_local else MAX_REQUESTS), order


def in_given_order(parts: list[np.ndarray], order: np.ndarray | None) -> np.ndarray:
    """Undo the ordering of `by_shard`."""
    joined = np.concatenate(parts)
    return joined if order is None else joined[_inverse(order)]


def sample_place(dataset: Dataset, number: int) -> str:
    rows = DatasetReader(dataset).rows(np.array([number]))
    return f"{dataset.shard_name(int(rows.shard[0]))}, sample {rows.key_list()[0]!r}"


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse
