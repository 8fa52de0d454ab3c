"""The operation that decodes each sample's sound, or a piece placed by its seed or variant."""

from functools import partial
from typing import Any

import numpy as np
import torch

from wdsload.errors import DataError
from wdsload.ops.chunk_values import Absent, Stacked, Values
from wdsload.ops.decode.audio import MAX_VALUES, AudioDecoder
from wdsload.ops.decode.starts import start_of_row
from wdsload.ops.decode.values import DecodeValues
from wdsload.ops.operation import Chunk
from wdsload.ops.row_memory import RowMemory
from wdsload.plan.hashing import uniform
from wdsload.read.feed import Explanation
from wdsload.spec.stages import Decode, Slot


class DecodeSounds(DecodeValues):
    def __init__(self, slot: Slot, number: int, decoder: AudioDecoder) -> None:
        super().__init__(slot, number, set(), Decode())
        self._decoder = decoder
        self.is_random = decoder.seconds is not None and decoder.start == "random"

    def explain(self) -> Explanation:
        seconds = self._decoder.seconds
        return [
            (
                "decode",
                f"{self._slot}: built-in, {f'{seconds:g} s' if seconds else 'all'} of a sound",
            )
        ]

    def run(self, chunk: Chunk, values: Values) -> Values:
        slot, decoder, sizes = self._slot, self._decoder, chunk.sizes(self._number)
        may_be_alike = sizes.min() >= (0 if decoder.seconds else max(sizes.max(), 0))
        # There is a limit, since a damaged header may claim any length.
        most = MAX_VALUES if may_be_alike and slot.if_absent != "unlisted" else 0
        memory = RowMemory(chunk.allocate, slot.name, len(sizes), np.float32, most)
        draws = uniform(chunk.seeds, "start", slot.view).tolist()
        places = chunk.offsets[self._number].tolist(), sizes.tolist(), draws
        sounds: list[Any] = []
        stored, causes = chunk.data.data, {}
        for row, (offset, size, draw) in enumerate(zip(*places, strict=True)):
            if size < 0:
                sounds.append(None if slot.if_absent == "none" else Absent)
                continue
            data = stored[offset : offset + size]
            start = start_of_row(decoder.start, chunk.samples.variants, row)
            try:
                sounds.append(decoder.decoded(data, start, draw, partial(memory.take, row)))
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise chunk.undecodable(self._number, causes)
        if (whole := memory.whole()) is not None:
            return values | {slot.name: Stacked(whole, "tensor")}
        tensors = [_tensor(each) if isinstance(each, np.ndarray) else each for each in sounds]
        return values | {slot.name: tensors}


def _tensor(sound: np.ndarray) -> torch.Tensor:
    """A row is copied, or it would keep all the batch's memory in use."""
    return torch.from_numpy(sound if sound.base is None else sound.copy())
