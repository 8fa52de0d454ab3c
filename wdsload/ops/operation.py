"""What every operation is given, and what it offers to the compiler."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from wdsload.ops.chunk_values import Allocate, Values
from wdsload.read.feed import Explanation
from wdsload.read.samples import BadSamples, Samples


class Chunk(NamedTuple):
    """Some samples with their stored bytes."""

    samples: Samples
    data: np.ndarray
    offsets: np.ndarray  # [slot, row]: where in `data` that value's bytes lie
    allocate: Allocate

    @property
    def seeds(self) -> np.ndarray:
        return self.samples.info["seed"]

    def sizes(self, slot: int) -> np.ndarray:
        """Of each row's bytes; -1 where the sample has none."""
        return np.ascontiguousarray(self.samples.cells["size"][:, slot])

    def undecodable(self, slot: int, causes: dict[int, str]) -> BadSamples:
        field = self.samples.field
        return BadSamples(
            {row: f"field {field(row, slot)!r} cannot be decoded: {c}" for row, c in causes.items()}
        )


class Operation(ABC):
    """One step from a chunk to its values.

    A row's result depends on that sample's bytes and seed alone, never on its neighbours.
    """

    inputs: frozenset[str] | None = frozenset()  # the values that it sees; None: all
    outputs: frozenset[str] | None = frozenset()  # those that it sets; None: any
    is_user_code = False  # whether it may draw from the global generators, or hold the GIL long
    is_random = False
    pixels = 0  # about how many it writes for each sample
    timed_as = "decode"
    is_final = True  # no later operation sees its outputs, so they may lie in the batch itself

    @abstractmethod
    def run(self, chunk: Chunk, values: Values) -> Values:
        """The values after this step. Raises BadSamples or CodeFailed."""

    def explain(self) -> Explanation:
        return []
