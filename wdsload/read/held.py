"""Choose the fetched pieces that wait in memory, where many rows use the same sample."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wdsload.dataset.ranges import Cut


class Keeping(NamedTuple):
    piece_bytes: int  # at most, unless a piece is one sample
    budget_for: Callable[[int], int]  # the reader's, given the bytes that it would hold at once


def distinct_spans(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For columns of shard, start and stop: the first of each kind, and each one's kind."""
    order = np.lexsort(spans[::-1])
    is_first = np.append(True, np.diff(spans[:, order]).any(axis=0))
    kinds = np.empty_like(order)
    kinds[order] = is_first.cumsum() - 1
    return order[is_first], kinds


def cut_to_fit(
    pieces: np.ndarray,
    rows: np.ndarray,
    spans: np.ndarray,
    held: list[tuple[int, int]],
    room_for: Callable[[int], float],
) -> Cut:
    """These rows in these pieces. A piece for which there is no room is fetched row by row.

    A piece takes room from its first row to its last. `held` has the last row and the size of
    those that are there already. `room_for` is told what all of them would take at once.
    """
    cut = _cut(pieces, spans)
    firsts, lasts = rows[cut.order[cut.bounds[:-1]]], rows[cut.order[cut.bounds[1:] - 1]]
    sizes, fits = cut.stops - cut.starts, np.ones(len(firsts), bool)
    held_lasts, held_sizes = np.array(held, np.int64).reshape(-1, 2).T
    moments = np.concatenate([firsts, lasts, held_lasts]).argsort(kind="stable")
    growth = int(np.concatenate([sizes, -sizes, -held_sizes])[moments].cumsum().max(initial=0))
    taken = int(held_sizes.sum())
    if growth <= (room := room_for(taken + growth) - taken):
        return cut
    heapq.heapify(held)
    by_use = firsts.argsort()
    for piece, first, last, size in np.stack(
        [by_use, firsts[by_use], lasts[by_use], sizes[by_use]], 1
    ).tolist():
        while held and held[0][0] < first:
            room += heapq.heappop(held)[1]
        if size <= room:
            heapq.heappush(held, (last, size))
            room -= size
        else:
            fits[piece] = False
    return _cut(np.where(fits[cut.pieces()], pieces, -1 - rows), spans)


def _cut(pieces: np.ndarray, spans: np.ndarray) -> Cut:
    order = pieces.argsort(kind="stable")
    firsts = np.flatnonzero(np.append(True, np.diff(pieces[order]) != 0))
    starts, stops = spans[:, order]
    bounds = np.append(firsts, len(order))
    return Cut(
        order, bounds, np.minimum.reduceat(starts, firsts), np.maximum.reduceat(stops, firsts)
    )
