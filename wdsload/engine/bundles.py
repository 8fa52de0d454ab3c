"""Cut a window of steps into units of work that take up to a tenth of a second.

A bundle is one step split among threads, or several small steps done at once.
"""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from wdsload.ops.chunk_values import Allocate, Values
from wdsload.read.samples import SampleFault, Samples

# A sample's cost is its stored bytes and its pixels; a photo's is about 350,000. Steps are joined
# only up to a fifth of a chunk's, since each one ahead takes memory.
_CHUNK_COST = 48_000_000
_MOST_BYTES = 16 * 2**20
_FEWEST_ROWS = 8
_CHUNKS_A_WORKER = 6  # in an epoch, at least
_MOST_ROWS = 4096
_MOST_ROWS_FOR_USER_CODE = 32  # whose cost is unknown
_MOST_STEPS = 64


class Bundle:
    """Whole steps, done as one or more chunks. `done` is set once results or errors are here."""

    def __init__(self, samples: Samples, sizes: list[int], chunk_count: int) -> None:
        self.samples, self.sizes = samples, sizes
        bounds = [len(samples) * at // chunk_count for at in range(chunk_count + 1)]
        self.chunks = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.is_split = chunk_count > 1
        self.parts: dict[int, Values] = {}
        self.whole: dict[str, np.ndarray] = {}
        self.results: list[Any] = []
        self.errors: dict[int, BaseException] = {}  # by chunk; the first is raised
        self.skipped: dict[int, SampleFault] = {}  # by row
        self.strays: set[int] = set()  # rows whose substitute is of another bucket
        self.seconds: list[dict[str, float]] = [defaultdict(float) for _ in self.chunks]
        self.nbytes = [0] * chunk_count
        self.done = threading.Event()
        self._lock = threading.Lock()
        self._unfinished = chunk_count

    def allocator(self, chunk: int, allocate: Allocate) -> Allocate:
        """Hands a chunk its rows of the step's arrays, so that nothing is copied to join them."""
        rows = self.chunks[chunk]

        def own_rows(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            with self._lock:
                if name not in self.whole:
                    self.whole[name] = allocate(name, (len(self.samples), *shape[1:]), dtype)
            own = self.whole[name][rows]
            return own if own.shape == shape and own.dtype == dtype else np.empty(shape, dtype)

        return own_rows if self.is_split else allocate

    def finish_chunk(self) -> bool:
        """Whether that was the last."""
        with self._lock:
            self._unfinished -= 1
            return not self._unfinished


class ChunkLimits(NamedTuple):
    """The most that one chunk holds."""

    rows: int
    nbytes: int
    may_split: bool  # whether a step may be more than one chunk


def chunk_limits(
    rows_a_worker: int, lookahead: int, has_user_code: bool, may_split: bool
) -> ChunkLimits:
    """Each chunk costs some Python, under the GIL; but a short epoch must still be shared out."""
    rows = _MOST_ROWS_FOR_USER_CODE if has_user_code else _MOST_ROWS
    share = max(rows_a_worker // _CHUNKS_A_WORKER, _FEWEST_ROWS)
    return ChunkLimits(min(rows, share), max(min(_MOST_BYTES, lookahead // 32), 1), may_split)


def cut_bundles(
    samples: Samples, sizes: list[int], limits: ChunkLimits, written: int
) -> Iterator[Bundle]:
    """`written` is about how many pixels the operations write for each sample."""
    cells = samples.cells
    stored = cells["size"].clip(0)
    pixels = cells["width"].astype(np.int64) * cells["height"] * cells["frames"].clip(1)
    bounds = [0, *itertools.accumulate(sizes)]
    costs = np.add.reduceat((stored + pixels).sum(1) + written, bounds[:-1]).tolist()
    nbytes = np.add.reduceat(stored, bounds[:-1]).sum(1).tolist()
    first = 0
    while first < len(sizes):
        stop, cost, size = first + 1, costs[first], nbytes[first]
        while stop < min(len(sizes), first + _MOST_STEPS):
            is_full = bounds[stop + 1] - bounds[first] > limits.rows
            if (
                is_full
                or cost + costs[stop] > _CHUNK_COST // 5
                or size + nbytes[stop] > limits.nbytes
            ):
                break
            stop, cost, size = stop + 1, cost + costs[stop], size + nbytes[stop]
        rows = samples[bounds[first] : bounds[stop]]
        wanted = max(cost / _CHUNK_COST, size / limits.nbytes, len(rows) / limits.rows)
        chunk_count = min(math.ceil(wanted), len(rows)) if limits.may_split else 1
        yield Bundle(rows, sizes[first:stop], chunk_count)
        first = stop
