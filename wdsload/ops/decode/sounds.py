"""The operation that decodes each sample's sound, or a piece placed by its seed or variant."""

from functools import partial
from typing import Any

import numpy as np
import torch

from wdsload.errors import DataError
from wdsload.ops.chunk_values import Absent, Series, Stacked, Values
from wdsload.ops.decode.audio import MAX_VALUES, AudioDecoder, new_memory
from wdsload.ops.decode.starts import start_of_row
from wdsload.ops.decode.values import DecodeValues
from wdsload.ops.operation import Chunk
from wdsload.plan.hashing import uniform
from wdsload.read.feed import Explanation
from wdsload.spec.stages import Decode, Slot


class _SoundRows:
    """Sounds that have the first one's shape are written straight into the batch."""

    def __init__(self, chunk: Chunk, name: str, may_be_alike: bool) -> None:
        self._chunk, self._name, self._are_alike = chunk, name, may_be_alike
        self._batch: np.ndarray | None = None

    def memory(self, row: int, shape: tuple[int, int]) -> np.ndarray:
        if self._batch is None and self._are_alike:
            count = len(self._chunk.samples)
            if count * shape[0] * shape[1] <= MAX_VALUES:  # a damaged header may claim any length
                self._batch = self._chunk.allocate(self._name, (count, *shape), np.float32)
        if self._batch is not None and self._batch.shape[1:] == shape:
            return self._batch[row]
        self._are_alike = False
        return new_memory(shape)

    def series(self, sounds: list[Any]) -> Series:
        if self._batch is not None and self._are_alike:
            return Stacked(self._batch, "tensor")
        return [self._tensor(each) if isinstance(each, np.ndarray) else each for each in sounds]

    def _tensor(self, sound: np.ndarray) -> torch.Tensor:
        """A row is copied, or it would keep all the batch's memory in use."""
        return torch.from_numpy(sound if sound.base is None else sound.copy())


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
        rows = _SoundRows(chunk, slot.name, may_be_alike and slot.if_absent != "unlisted")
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
                sounds.append(decoder.decoded(data, start, draw, partial(rows.memory, row)))
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise chunk.undecodable(self._number, causes)
        return values | {slot.name: rows.series(sounds)}
