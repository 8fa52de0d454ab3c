"""Run a recognised chain over a chunk: images through the kernel, arrays through numpy."""

from collections.abc import Container
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from wdsload import native
from wdsload.errors import DataError
from wdsload.feeds.feed import Explanation
from wdsload.feeds.samples import BadSamples, CodeFailed
from wdsload.ops import nvjpeg
from wdsload.ops.calls import Calls, lacks
from wdsload.ops.columns import Allocate, Column, Columns, Stacked, allocate_new, values
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.recognise import Chain
from wdsload.shards.index import CELL
from wdsload.spec.stages import Apply, Slot, describe

_LONGEST_ROW = 2**14


class RenderImages(Operation):
    """Draws each image's view from its size and seed, then decodes just that, in one call."""

    def __init__(
        self, slot: Slot, number: int, chain: Chain, decoder: str, on_device: Container[str]
    ) -> None:
        self._slot, self._number, self._chain = slot, number, chain
        self._decoder, self._on_device = decoder, on_device
        self.outputs, self.is_random = frozenset([slot.name]), bool(chain.operations)

    @property
    def pixels(self) -> int:  # type: ignore[override]
        views = self._chain.views(np.zeros(1, CELL), np.zeros(1, np.uint64), "")
        width, height = _out_sizes(views)[0]
        return width * height

    def run(self, chunk: Chunk, columns: Columns) -> Columns:
        name, number, chain = self._slot.name, self._number, self._chain
        starts, sizes = chunk.offsets[number], chunk.sizes(number)
        if sizes.min() < 0:
            raise BadSamples(dict.fromkeys(np.flatnonzero(sizes < 0).tolist(), lacks(name)))
        views = chain.views(chunk.samples.cells[:, number], chunk.seeds, name)

        def render(rows: np.ndarray | slice, allocate: Allocate = allocate_new) -> Column:
            return self._render(chunk.data, starts[rows], sizes[rows], views[rows], allocate)

        try:
            if name in self._on_device and self._decoder == "nvjpeg" and nvjpeg.can_draw(chain):
                drawn: Column = nvjpeg.defer(chunk.data, starts, sizes, views, render)
            else:
                drawn = render(slice(None), chunk.allocate)
        except BadSamples as bad:
            raise chunk.undecodable(number, bad.causes) from None
        return columns | {name: drawn if self.is_final else _as_seen(chain, drawn)}

    def explain(self) -> Explanation:
        path = "Pillow, since the C kernel is not available (see `wdsload doctor`)"
        if native.available():
            path = f"native C kernel ({native.describe()['isa']})"
        return [("decode", f"{self._slot} with {_listed(self._chain)}: {path}")]

    def _render(
        self,
        data: np.ndarray,
        offsets: np.ndarray,
        sizes: np.ndarray,
        views: np.ndarray,
        allocate: Allocate,
    ) -> Column:
        name, chain = self._slot.name, self._chain
        views = np.ascontiguousarray(views)
        out_sizes = _out_sizes(views)
        width, height = out_sizes[0]
        is_uniform = out_sizes.count(out_sizes[0]) == len(out_sizes)
        _check_sizes(name, data, offsets, sizes, views, out_sizes[:1] if is_uniform else out_sizes)
        is_float = chain.scale is not None and name not in self._on_device
        dtype = np.float32 if is_float else np.uint8
        draw = partial(
            native.render,
            filter=chain.filter,
            channels=chain.channels,
            planar=chain.is_tensor,
            scale=_per_channel(chain.scale, chain.channels) if is_float else None,
            bias=_per_channel(chain.bias, chain.channels) if is_float else None,
            fill=chain.fill,
            fast_scale=self._decoder == "scaled",
        )
        if is_uniform and chain.is_tensor:
            out = allocate(name, (len(views), chain.channels, height, width), dtype)
            starts = np.arange(0, out.size, out.size // len(views))
        else:
            ends = np.cumsum([chain.channels * w * h for w, h in out_sizes])
            out, starts = np.empty(ends[-1], dtype), np.append(0, ends[:-1])
        if failures := draw(data, offsets, sizes, views, out, starts):
            raise BadSamples(failures)
        if out.ndim > 1:
            return Stacked(out, "tensor")
        pieces = zip(np.split(out, starts[1:]), out_sizes, strict=True)
        if chain.is_tensor:
            return [values(Stacked(p.reshape(1, -1, h, w), "tensor"))[0] for p, (w, h) in pieces]
        mode = "RGB" if chain.channels == 3 else "L"
        return [Image.frombytes(mode, (w, h), piece.data) for piece, (w, h) in pieces]  # type: ignore[arg-type]


class ConvertArrays(Operation):
    """Makes tensors of a chunk's uint8 arrays at once, and of any other arrays one by one."""

    def __init__(self, slot: Slot, chain: Chain) -> None:
        self._name, self._chain, self._one_by_one = slot.name, chain, Calls(0)
        self.inputs = self.outputs = frozenset([slot.name])
        for fn in chain.taken:
            self._one_by_one.add(Apply((slot.name,), fn, threads=True))

    def run(self, chunk: Chunk, columns: Columns) -> Columns:
        name, chain = self._name, self._chain
        converted = _convert(chain, name, columns[name], chunk.allocate)
        if converted is None:
            return self._one_by_one.run(chunk, columns)
        return columns | {name: converted if self.is_final else _as_seen(chain, converted)}

    def explain(self) -> Explanation:
        return [("decode", f"{self._name!r} with {_listed(self._chain)}: numpy, a batch at a time")]


def _listed(chain: Chain) -> str:
    return ", ".join(map(describe, chain.taken))


def _as_seen(chain: Chain, column: Column) -> Column:
    """As later code would have got it from torchvision."""
    return [*map(tv_tensors.Image, values(column))] if chain.is_image else column


def _out_sizes(views: np.ndarray) -> list[tuple[int, int]]:
    named = native.View(*views.T)
    return list(zip(named.out_w.tolist(), named.out_h.tolist(), strict=True))


def _per_channel(numbers: Any, channels: int) -> list[float]:
    return numbers.tolist() * (channels // len(numbers))


def _check_sizes(
    name: str,
    data: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    views: np.ndarray,
    out_sizes: list[tuple[int, int]],
) -> None:
    """Refuse, before any memory is taken, what cannot be drawn."""
    if all(w > 0 and w * h <= native.MAX_PIXELS for w, h in out_sizes):
        return
    causes = {}
    for row, (width, height) in enumerate(_out_sizes(views)):
        if width > 0 and width * height <= native.MAX_PIXELS:
            continue
        try:
            native.check_image(data[offsets[row] : offsets[row] + sizes[row]].tobytes())
        except DataError as error:
            causes[row] = str(error)
            continue
        if width < 0:
            view = native.View(*views[row])
            small = ValueError(
                f"the image is {view.resized_w}x{view.resized_h}, smaller than the crop. Resize "
                "first, or pass pad_if_needed=True"
            )
            raise CodeFailed(row, f"transform({name!r}, RandomCrop)", small)
        causes[row] = f"resized to {width}x{height} it would pass {native.MAX_PIXELS:,} pixels"
    raise BadSamples(causes)


def _convert(chain: Chain, name: str, column: Column, allocate: Allocate) -> Column | None:
    """Turn stacked uint8 [H,W] or [H,W,C] arrays into tensors. None for any other column."""
    if not isinstance(column, Stacked) or not chain.is_tensor:
        return None
    if column.array.dtype != np.uint8 or column.array.ndim not in (3, 4):
        return None
    levels = column.array[:, None] if column.array.ndim == 3 else np.moveaxis(column.array, 3, 1)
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
