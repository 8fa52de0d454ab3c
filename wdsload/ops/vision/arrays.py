"""Run a chain of conversions over a chunk's uint8 arrays at once."""

import numpy as np
from torchvision import tv_tensors

from wdsload import native
from wdsload.ops.chunk_values import Allocate, Series, Stacked, Values, as_list
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.user_code.calls import Call, Calls
from wdsload.ops.vision.chains.chain import Chain
from wdsload.read.feed import Explanation
from wdsload.spec.stages import Apply, Slot, describe

_LONGEST_ROW = 2**14


class ConvertArrays(Operation):
    """Makes tensors of a chunk's uint8 arrays at once, and of any other arrays one by one."""

    def __init__(self, slot: Slot, chain: Chain) -> None:
        self._name, self._chain, self._one_by_one = slot.name, chain, Calls(0)
        self.inputs = self.outputs = frozenset([slot.name])
        for fn in chain.taken:
            self._one_by_one.add(Call(Apply((slot.name,), fn, threads=True)))

    def run(self, chunk: Chunk, values: Values) -> Values:
        name, chain = self._name, self._chain
        converted = _convert(chain, name, values[name], chunk.allocate)
        if converted is None:
            return self._one_by_one.run(chunk, values)
        is_marked = chain.finish.is_image and not self.is_final
        return values | {
            name: [*map(tv_tensors.Image, as_list(converted))] if is_marked else converted
        }

    def explain(self) -> Explanation:
        taken = ", ".join(map(describe, self._chain.taken))
        return [("decode", f"{self._name!r} with {taken}: numpy, a batch at a time")]


def _convert(chain: Chain, name: str, series: Series, allocate: Allocate) -> Series | None:
    """Turn stacked uint8 [H,W] or [H,W,C] arrays into tensors. None for any other series."""
    if not isinstance(series, Stacked) or not chain.is_tensor:
        return None
    if series.array.dtype != np.uint8 or series.array.ndim not in (3, 4):
        return None
    levels = series.array[:, None] if series.array.ndim == 3 else np.moveaxis(series.array, 3, 1)
    if chain.scale is None or chain.bias is None:
        return Stacked(np.ascontiguousarray(levels), "tensor")
    if len(chain.scale) not in (1, levels.shape[1]):
        return None
    out = allocate(name, levels.shape, np.float32)
    if levels.shape[1] == 1 and native.available() and out[0].size <= _LONGEST_ROW:
        # As one grey picture with a row for each array: three times as fast as numpy.
        size = out[0].size, len(out)
        view = native.resized_view(size, size)
        rows = levels.reshape(len(out), -1)
        native.render_pixels(rows, view, out, channels=1, scale=chain.scale, bias=chain.bias)
        return Stacked(out, "tensor")
    np.multiply(levels, chain.scale.astype(np.float32)[:, None, None], out=out)
    if chain.bias.any():
        out += chain.bias.astype(np.float32)[:, None, None]
    return Stacked(out, "tensor")
