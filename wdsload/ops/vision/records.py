"""Report which part of its image each result of a chain shows."""

import numpy as np

from wdsload.ops.chunk_values import Stacked, Values
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.vision.render import ChainedSlot
from wdsload.read.feed import Explanation
from wdsload.spec.stages import recorded_names


class RecordCrops(Operation):
    """Draws the chain again, which gives the same numbers and needs no pixels."""

    def __init__(self, name: str, member: ChainedSlot) -> None:
        self._member, self._names = member, recorded_names(name)
        self.outputs = frozenset(self._names)

    def run(self, chunk: Chunk, values: Values) -> Values:
        drawing = self._member.draw(chunk)
        first, last = drawing.shown()
        box = np.concatenate([np.minimum(first, last)[::-1], abs(last - first)[::-1]])
        crop, size, flipped, upside_down = self._names
        made: Values = {
            crop: Stacked(np.ascontiguousarray(box.T, np.float32), "tensor"),
            size: Stacked(np.ascontiguousarray(drawing.views.image[::-1].T), "tensor"),
            flipped: Stacked(last[0] < first[0], "number"),
        }
        if self._member.chain.may_turn_over:
            made[upside_down] = Stacked(last[1] < first[1], "number")
        return values | made

    def explain(self) -> Explanation:
        return [("decode", f"{self._names[0]!r} records what {self._member.name!r} shows")]
