"""The operation that takes a clip of each video, and runs its chain over the frames."""

from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torchvision import tv_tensors

from wdsload import native
from wdsload.errors import DataError
from wdsload.ops.chunk_values import Absent, Kind, Series, Stacked, Values, allocate_new, as_list
from wdsload.ops.decode.clips import ClipDecoder
from wdsload.ops.decode.starts import start_of_row
from wdsload.ops.operation import Chunk
from wdsload.ops.row_memory import RowMemory
from wdsload.ops.user_code.calls import lacks
from wdsload.ops.vision.chains.chain import Chain
from wdsload.ops.vision.chains.drawing import Finish
from wdsload.ops.vision.outputs import numpy_type, style_of
from wdsload.ops.vision.render import ChainedSlot, ChainOperation
from wdsload.plan.hashing import uniform
from wdsload.read.samples import BadSamples


def clip_chain(name: str) -> Chain:
    return Chain(name, "clip", finish=Finish(is_tensor=True, is_image=True))


class RenderClips(ChainOperation):
    """One draw serves all frames. It takes their size from the file: an index's may be older."""

    def __init__(self, member: ChainedSlot, on_device: Container[str] = ()) -> None:
        super().__init__([member])
        assert isinstance(member.slot.decoder, ClipDecoder)
        self._member, self._clip = member, member.slot.decoder
        self._on_device = on_device
        self.outputs = frozenset([member.name, *self._clip.further_names])
        self.is_random |= self._clip.is_random

    @property
    def _finish(self) -> Finish:
        finish = self._member.chain.finish
        return replace(finish, dtype="uint8") if self._member.name in self._on_device else finish

    @property
    def pixels(self) -> int:  # type: ignore[override]
        return self._clip.frames * self._member.pixels

    def run(self, chunk: Chunk, values: Values) -> Values:
        member, count = self._member, len(chunk.samples)
        sizes = chunk.sizes(member.number)
        if member.chain.taken and (absent := np.flatnonzero(sizes < 0).tolist()):
            raise BadSamples(dict.fromkeys(absent, lacks(member.name)))
        shares = uniform(chunk.seeds, "start", member.slot.view).tolist()
        allocate = chunk.allocate if member.is_final else allocate_new
        memory, causes = RowMemory(allocate, member.name, count, numpy_type(self._finish)), {}
        clips: list[Any] = [None if member.slot.if_absent == "none" else Absent] * count
        times, present = clips.copy(), np.flatnonzero(sizes >= 0).tolist()
        for row in present:
            try:
                data = member.stored(chunk, row).data
                start = start_of_row(self._clip.start, chunk.samples.variants, row)
                video, numbers = self._clip.choose(data, start, shares[row])
                clips[row] = video.render(numbers, partial(self._rendition, chunk, row, memory))
            except DataError as error:
                causes[row] = str(error)
                continue
            if self._clip.times and video.times is not None:
                (times[row],) = as_list(Stacked(video.times[numbers][None], "tensor"))
        if causes:
            raise chunk.undecodable(member.number, causes)
        if (whole := memory.whole()) is not None:
            series = self._series(whole, member.is_final)
        else:
            for row in present:
                (clips[row],) = self._series(clips[row][None], as_one=False)  # type: ignore[misc]
            series = clips
        return values | {member.name: series} | dict.fromkeys(self._clip.further_names, times)

    def _rendition(
        self, chunk: Chunk, row: int, memory: RowMemory, size: tuple[int, int]
    ) -> native.Rendition:
        drawing = self._member.chain.draw(np.array(size)[:, None], chunk.seeds[row : row + 1])
        if drawing.too_small:
            raise self._member.too_small(row, drawing.too_small[0])
        if drawing.too_large:
            raise DataError(drawing.too_large[0])
        width, height = drawing.size[:, 0].tolist()
        out = memory.take(row, (self._clip.frames, self._finish.channels, height, width))
        style = style_of(self._finish)
        style |= {"filter": drawing.filters, "edits": drawing.edits.table, "fill": drawing.fill}
        return native.rendition(drawing.views.table(), out, [0], **style)

    def _series(self, clips: np.ndarray, as_one: bool) -> Series:
        finish = self._finish
        kind: Kind = "video" if finish.is_image else "tensor"
        series = Stacked(clips, "bfloat16" if finish.dtype == "bfloat16" else kind)
        if as_one:
            return series
        return [*map(tv_tensors.Video, as_list(series))] if finish.is_image else as_list(series)
