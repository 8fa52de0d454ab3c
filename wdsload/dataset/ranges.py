"""Join the spans that are wanted of shards into few, long requests."""

from typing import NamedTuple

import numpy as np

from wdsload.storage.backend import REQUEST_BYTES

MAX_PIECE_BYTES = 4 * 2**20
_WORTH_A_REQUEST = 256 * 2**10


class Cut(NamedTuple):
    """Pieces in storage order. Piece p holds the rows `order[bounds[p] : bounds[p + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def pieces(self) -> np.ndarray:
        """Of each row."""
        pieces = np.empty_like(self.order)
        pieces[self.order] = np.arange(len(self.starts)).repeat(np.diff(self.bounds))
        return pieces

    def first_uses(self) -> np.ndarray:
        return np.minimum.reduceat(self.order, self.bounds[:-1])

    def most_held(self) -> int:
        """In bytes, if each piece is held from its first row to its last."""
        sizes, rows = self.stops - self.starts, len(self.order) + 1
        ends = np.maximum.reduceat(self.order, self.bounds[:-1]) + 1
        changes = np.bincount(self.first_uses(), sizes, rows) - np.bincount(ends, sizes, rows)
        return int(changes.cumsum().max())


def cut_pieces(
    shards: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    limit: int,
    reach: int | None = None,
    places: np.ndarray | None = None,
    spread: int = 0,
    unsettled: int | None = None,
    gap: int = REQUEST_BYTES,
) -> Cut:
    """Join rows, given in order of use, into ranges of about `limit` bytes at most.

    Up to `gap` bytes between two rows are fetched along.

    Neighbours in storage that are used more than `reach` rows apart are not joined, since a piece
    stays in memory from its first use to its last. Where `spread` neighbours are permuted, they
    may lie that many quarters of `reach` further apart, as long as they would fit in a piece.

    `places` is [rows, k], k ways to count the rows. Where all of them jump, a gap holds samples
    that were consumed or are another rank's. It is fetched only to avoid many small requests.
    From row `unsettled` on, a gap may hold samples that are yet to come, and is never fetched.
    """
    order = np.lexsort((starts, shards))
    shards, starts, stops = shards[order], starts[order], stops[order]
    gaps = starts[1:] - stops[:-1]
    # A hard link can point far back, so a span may lie inside its neighbour's.
    breaks = (shards[1:] != shards[:-1]) | (gaps > gap) | (stops[1:] < stops[:-1])
    if reach is not None:
        # A sample too large for a piece is not held until it is repeated, but fetched again.
        sizes = np.maximum(stops[1:] - starts[1:], 1)
        reaches = reach + reach * np.minimum(spread, limit // sizes) // 4
        breaks |= abs(np.diff(order)) > np.where(sizes > limit, 1, reaches)
    if places is not None:
        skips = ~breaks & (gaps > 0) & (abs(np.diff(places[order], axis=0)) > 1).all(axis=1)
        added, present = np.count_nonzero(skips), np.count_nonzero(breaks) + 1
        if 2 * added <= present or (stops - starts).sum() >= _WORTH_A_REQUEST * (added + present):
            breaks |= skips
        elif unsettled is not None:
            breaks |= skips & (np.minimum(order[1:], order[:-1]) >= unsettled)
    firsts = np.flatnonzero(np.append(True, breaks))
    stretch = np.append(0, breaks.cumsum())
    lengths = np.maximum.reduceat(stops, firsts) - starts[firsts]
    # Equal parts, or a stretch just over the limit would leave a crumb.
    part_bytes = lengths // np.maximum(-(-lengths // limit), 1) + 1
    parts = (starts - starts[firsts][stretch]) // part_bytes[stretch]
    firsts = np.flatnonzero(np.append(True, breaks | (parts[1:] != parts[:-1])))
    return Cut(
        order, np.append(firsts, len(order)), starts[firsts], np.maximum.reduceat(stops, firsts)
    )
