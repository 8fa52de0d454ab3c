"""Memory for values that are made one at a time, and whose shapes show only then."""

import math

import numpy as np
from numpy.typing import DTypeLike

from wdsload.ops.chunk_values import Allocate


class RowMemory:
    """The values that have the first one's shape are written straight into the batch.

    No batch is allocated that would hold more than `most_values`.
    """

    def __init__(
        self,
        allocate: Allocate,
        name: str,
        rows: int,
        dtype: DTypeLike,
        most_values: float = math.inf,
    ) -> None:
        self._allocate, self._name, self._rows, self._dtype = allocate, name, rows, dtype
        self._most_values = most_values
        self._batch: np.ndarray | None = None
        self._is_in_batch: dict[int, bool] = {}  # by row

    def take(self, row: int, shape: tuple[int, ...]) -> np.ndarray:
        if not self._is_in_batch and self._rows * math.prod(shape) <= self._most_values:
            self._batch = self._allocate(self._name, (self._rows, *shape), self._dtype)
        if self._batch is not None and self._batch.shape[1:] == shape:
            self._is_in_batch[row] = True
            return self._batch[row]
        self._is_in_batch[row] = False
        return np.empty(shape, self._dtype)

    def whole(self) -> np.ndarray | None:
        """The batch, if every row lies in it."""
        return self._batch if sum(self._is_in_batch.values()) == self._rows else None
