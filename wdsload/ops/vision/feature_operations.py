"""The operations that turn stored images into each row's features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload.ops.chunk_values import Values, allocate_new, as_list
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.features import HeldImage, KernelFeatures, Unmade, on_demand, patchified
from wdsload.ops.vision.render import ChainedSlot, ChainOperation, RenderImages
from wdsload.read.feed import Explanation
from wdsload.read.samples import BadSamples


class RenderLists(ChainOperation):
    """Runs one chain on all the fields that a pattern matches. A row lists them as stored."""

    def __init__(self, members: Sequence[ChainedSlot], decoder: str) -> None:
        super().__init__(members)
        self._renders = [RenderImages([member], decoder, ()) for member in members]

    @property
    def pixels(self) -> int:  # type: ignore[override]
        return self._members[0].pixels

    def run(self, chunk: Chunk, values: Values) -> Values:
        name, cells = self._members[0].name, chunk.samples.cells
        found: list[dict[int, Any]] = [{} for _ in cells]
        for member, render in zip(self._members, self._renders, strict=True):
            if not (rows := np.flatnonzero(chunk.sizes(member.number) >= 0).tolist()):
                continue
            own = np.array(rows)
            part = Chunk(chunk.samples[own], chunk.data, chunk.offsets[:, own], allocate_new)
            try:
                images = as_list(render.run(part, {})[name])
            except BadSamples as bad:
                raise BadSamples({rows[at]: cause for at, cause in bad.causes.items()}) from None
            offsets = cells["offset"][own, member.number].tolist()
            for row, offset, image in zip(rows, offsets, images, strict=True):
                found[row][offset] = image
        return values | {name: [[own[at] for at in sorted(own)] for own in found]}

    def explain(self) -> Explanation:
        first = self._members[0]
        how = f"with {type(first.chain.taken[-1]).__name__}: {self._way(first)}"
        return [("decode", f"{first.name!r}, a list of the matching fields, {how}")]


class MakeFeatures(Operation):
    """Takes the uint8 tensors of a chain's first half, one or a list for each row."""

    def __init__(self, rest: Chain, operations: Sequence[Operation]) -> None:
        """`operations` will have this one, and all that follow it."""
        self._rest, self._operations = rest, operations
        self._maker = KernelFeatures.of(rest)
        self.inputs = self.outputs = frozenset([rest.name])
        self.is_random = bool(rest.links)

    def run(self, chunk: Chunk, values: Values) -> Values:
        name, layout = self._rest.name, self._maker.layout
        rows = [row if type(row) is list else [row] for row in as_list(values[name])]
        if self._rest.links:
            sizes = np.array([row[0].shape[:0:-1] for row in rows]).T
            looks = Look.of_rows(self._rest.draw(sizes, chunk.seeds))
            images = [
                [HeldImage(row[0].numpy(), look)] for row, look in zip(rows, looks, strict=True)
            ]
        else:
            images = [[HeldImage.whole(each.numpy()) for each in row] for row in rows]
        unmade = [Unmade(self._maker, own) for own in images]
        if layout.container is not dict:
            return values | {name: [on_demand(layout.container, layout.keys, u) for u in unmade]}
        later = self._operations[self._operations.index(self) + 1 :]
        is_seen = any(each.inputs is None or name in each.inputs for each in later)
        return values | {name: [*map(patchified, unmade)] if is_seen else unmade}
