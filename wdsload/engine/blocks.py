"""Cut a window of steps into units of work that take some milliseconds each.

A block is one step split among threads, or several small steps done at once.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsload.stages.columns import Allocate, Columns
from wdsload.stages.samples import Samples

# A sample's cost is its stored bytes and its pixels; a photo's is about 300,000.
_CHUNK_COST = 8_000_000
_MOST_ROWS = 4096
_MOST_ROWS_FOR_USER_CODE = 32  # whose cost is unknown
_MOST_STEPS = 64


class Block:
    def __init__(self, samples: Samples, sizes: list[int], chunk_count: int) -> None:
        self.samples, self.sizes = samples, sizes
        bounds = [len(samples) * at // chunk_count for at in range(chunk_count + 1)]
        self.chunks = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.parts: dict[int, Columns] = {}
        self.whole: dict[str, np.ndarray] = {}
        self.results: list[Any] = []
        self.errors: dict[int, BaseException] = {}  # by chunk; the first is raised
        self.skipped: dict[int, str] = {}  # row -> message
        self.seconds: list[dict[str, float]] = [defaultdict(float) for _ in self.chunks]
        self.nbytes = [0] * chunk_count
        self.done = threading.Event()
        self._lock = threading.Lock()
        self._unfinished = chunk_count

    def allocator(self, chunk: int, allocate: Allocate) -> Allocate:
        """Hands a chunk its rows of the step's arrays, so that nothing is copied to join them."""
        rows = self.chunks[chunk]

        def own_rows(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            with self._lock:
                if name not in self.whole:
                    self.whole[name] = allocate(name, (len(self.samples), *shape[1:]), dtype)
            own = self.whole[name][rows]
            return own if own.shape == shape and own.dtype == dtype else np.empty(shape, dtype)

        return own_rows if len(self.chunks) > 1 else allocate

    def finish_chunk(self) -> bool:
        """Whether that was the last."""
        with self._lock:
            self._unfinished -= 1
            return not self._unfinished


def cut_blocks(
    samples: Samples, sizes: list[int], *, has_user_code: bool, may_split: bool
) -> Iterator[Block]:
    cells = samples.cells
    pixels = cells["width"].astype(np.int64) * cells["height"] * cells["frames"].clip(1)
    costs = (cells["size"].clip(0) + pixels).sum(1)
    if samples.views is not None:
        costs += (samples.views[..., 10].astype(np.int64) * samples.views[..., 11]).sum(1)
    most_rows = _MOST_ROWS_FOR_USER_CODE if has_user_code else _MOST_ROWS
    bounds = [0, *itertools.accumulate(sizes)]
    step_costs = np.add.reduceat(costs.clip(_CHUNK_COST // most_rows), bounds[:-1]).tolist()
    first = 0
    while first < len(sizes):
        stop, cost = first + 1, step_costs[first]
        while stop < min(len(sizes), first + _MOST_STEPS):
            if cost + step_costs[stop] > _CHUNK_COST:
                break
            stop, cost = stop + 1, cost + step_costs[stop]
        rows = samples[bounds[first] : bounds[stop]]
        chunk_count = min(-(-cost // _CHUNK_COST), len(rows)) if may_split else 1
        yield Block(rows, sizes[first:stop], chunk_count)
        first = stop
