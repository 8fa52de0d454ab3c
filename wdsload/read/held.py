"""Choose the fetched pieces that wait in memory, where many rows use the same sample."""

import heapq

import numpy as np

from wdsload.dataset.ranges import Cut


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
    room: float,
) -> Cut:
    """These rows in these pieces. A piece for which there is no room is fetched row by row.

    A piece takes room from its first row to its last. `held` has the last row and the size of
    those that are there already.
    """
    cut = _cut(pieces, spans)
    firsts, lasts = rows[cut.order[cut.bounds[:-1]]], rows[cut.order[cut.bounds[1:] - 1]]
    sizes, fits = cut.stops - cut.starts, np.ones(len(firsts), bool)
    room -= sum(size for _, size in held)
    if sizes.sum() <= room:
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
