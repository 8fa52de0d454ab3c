"""Keyed permutations of any length, in constant memory."""

import numpy as np

from wdsload.common.lazy import lazy
from wdsload.plan.hashing import derive, scramble

# A Feistel network on a few bits is a poor shuffle, and a table this small costs little.
_TABLE_LIMIT = 2**16
_ROUNDS = 6


class Permutation:
    """A random order of `range(count)`."""

    def __init__(self, count: int, key: int) -> None:
        self._count, self._key = count, key

    @lazy
    def _table(self) -> np.ndarray:
        return scramble(np.arange(self._count), self._key).argsort()

    @lazy
    def _round_keys(self) -> list[int]:
        return [derive(self._key, number) for number in range(_ROUNDS)]

    def at(self, positions: np.ndarray) -> np.ndarray:
        if not len(positions):
            return positions
        if self._count <= _TABLE_LIMIT:
            return self._table.take(positions)
        values = self._encrypt(positions.astype(np.uint64))
        outside = np.flatnonzero(values >= self._count)
        while len(outside):
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= self._count]
        return values.view(np.int64)

    def _encrypt(self, values: np.ndarray) -> np.ndarray:
        bits = (self._count - 1).bit_length()
        low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        one = np.uint64(1)
        high, low = values >> low_bits, values & ((one << low_bits) - one)
        for key in self._round_keys:
            high, low = low, high ^ (scramble(low, key) >> (np.uint64(64) - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low
