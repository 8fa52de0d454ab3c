"""Find rows by their values, in 10 bytes a row.

DuckDB's own join of 10 million keys took 770 MiB, and would be run again for each shard.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays
from wdsload.plan.hashing import scramble

NONE, SEVERAL = -1, -2
_MOST_STEPS = 8  # along a bucket, before a binary search takes over
_ROWS_AT_ONCE = 2**18


class Lookup:
    """The rows sorted by hash. Each word has the hash in its upper bits, and the row below.

    Equal hashes only propose a row; the values decide. A row with a null equals nothing.
    """

    def __init__(self, keys: Sequence[pa.Array]) -> None:
        self._keys, count = keys, len(keys[0])
        self._equal_rows = [*map(arrays.equal_rows, keys)]
        row_bits = max(count.bit_length(), 3)
        self._row_mask, self._shift = np.uint64((1 << row_bits) - 1), np.uint64(66 - row_bits)
        words = np.full(count + 1, 2**64 - 1, np.uint64)  # the last one ends every search
        for first in range(0, count, _ROWS_AT_ONCE):
            hashes = self._hashes([key.slice(first, _ROWS_AT_ONCE) for key in keys])
            rows = np.arange(first, first + len(hashes), dtype=np.uint64)
            words[first : first + len(hashes)] = hashes | rows
        if any(key.null_count for key in keys):
            words = words[np.append(_has_values(keys), True)]
        words.sort()
        self._words = words
        sizes = np.bincount((words >> self._shift).view(np.int64), minlength=2 ** (row_bits - 2))
        self._buckets = (sizes.cumsum() - sizes).astype(_row_type(count))

    def find(self, keys: Sequence[pa.Array]) -> np.ndarray:
        """For each of these values its one row, or NONE, or SEVERAL."""
        found = np.full(len(keys[0]), NONE, _row_type(len(self._keys[0])))
        if len(self._words) == 1 or not len(asking := np.flatnonzero(_has_values(keys))):
            return found
        hashes = self._hashes(keys)[asking]
        at = self._first_at_least(hashes)
        while True:
            words = self._words.take(at)
            is_alike = ((words ^ hashes) <= self._row_mask) & (at < len(self._words) - 1)
            is_alike &= found[asking] != SEVERAL
            if not is_alike.any():
                return found
            if not is_alike.all():
                asking, hashes, at, words = (a[is_alike] for a in (asking, hashes, at, words))
            rows = (words & self._row_mask).view(np.int64)
            is_equal = self._are_equal(keys, asking, rows)
            own, rows = (asking, rows) if is_equal.all() else (asking[is_equal], rows[is_equal])
            found[own] = np.where(found[own] == NONE, rows, SEVERAL)
            at += 1

    def _are_equal(self, keys: Sequence[pa.Array], own: np.ndarray, rows: np.ndarray) -> np.ndarray:
        is_equal = np.ones(len(rows), bool)
        for ours, theirs, their_rows in zip(keys, self._keys, self._equal_rows, strict=True):
            ours = ours if len(own) == len(ours) else ours.take(own)
            our_rows = arrays.equal_rows(ours)
            if our_rows is None or their_rows is None or our_rows.dtype != their_rows.dtype:
                is_equal &= arrays.is_true(pc.equal(ours, theirs.take(rows)))
            else:  # three times as fast
                pairs = zip(*map(arrays.words_of, (our_rows, their_rows.take(rows))), strict=True)
                is_equal &= functools.reduce(np.logical_and, (a == b for a, b in pairs))
        return is_equal

    def rows_with(self, values: Sequence[pa.Scalar]) -> np.ndarray:
        pairs = zip(self._keys, values, strict=True)
        return np.flatnonzero(np.all([arrays.is_true(pc.equal(*pair)) for pair in pairs], axis=0))

    def _hashes(self, keys: Sequence[pa.Array]) -> np.ndarray:
        combined = functools.reduce(lambda a, b: scramble(a, 0) ^ b, map(_hashed, keys))
        return combined & ~self._row_mask

    def _first_at_least(self, hashes: np.ndarray) -> np.ndarray:
        at = self._buckets.take((hashes >> self._shift).view(np.int64)).astype(np.int64)
        behind = np.flatnonzero(self._words.take(at) < hashes)
        for _ in range(_MOST_STEPS):
            at[behind] = stepped = at.take(behind) + 1
            behind = behind.compress(self._words.take(stepped) < hashes.take(behind))
        at[behind] = self._words.searchsorted(hashes[behind])
        return at


def _hashed(key: pa.Array) -> np.ndarray:
    """Equal whole numbers hash alike in every type."""
    is_decimal = pa.types.is_decimal(key.type)
    return arrays.hashes(key.cast(pa.int64(), safe=False) if is_decimal else key)


def _has_values(keys: Sequence[pa.Array]) -> np.ndarray:
    flags = [arrays.is_true(key.is_valid()) for key in keys if key.null_count]
    return functools.reduce(np.logical_and, flags, np.ones(len(keys[0]), bool))


def _row_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 - 1 else np.int64
