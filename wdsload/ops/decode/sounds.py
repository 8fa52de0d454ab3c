"""The operation that decodes each sample's sound, or a piece placed by its seed or variant."""

from typing import Any

import numpy as np
import torch

from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import Absent, Stacked, Values
from wdsload.ops.decode.audio import AudioDecoder, Start, is_time
from wdsload.ops.decode.values import DecodeValues
from wdsload.ops.operation import Chunk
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
        batch = None
        has_one_shape = decoder.seconds and decoder.mono and sizes.min() >= 0
        if has_one_shape and decoder.rate and slot.if_absent != "unlisted":
            shape = len(sizes), 1, decoder.size_at(decoder.rate)
            batch = chunk.allocate(slot.name, shape, np.float32)
        draws = uniform(chunk.seeds, "sound", self._number).tolist()
        places = chunk.offsets[self._number].tolist(), sizes.tolist(), self._starts(chunk), draws
        sounds: list[Any] = []
        causes = {}
        for row, (offset, size, start, draw) in enumerate(zip(*places, strict=True)):
            if size < 0:
                sounds.append(None if slot.if_absent == "none" else Absent)
                continue
            data = chunk.data.data[offset : offset + size]
            try:
                if batch is None:
                    sounds.append(torch.from_numpy(decoder.decoded(data, start, draw)))
                else:
                    decoder.decoded(data, start, draw, batch[row])
            except DataError as error:
                causes[row] = str(error)
        if causes:
            raise chunk.undecodable(self._number, causes)
        return values | {slot.name: sounds if batch is None else Stacked(batch, "tensor")}

    def _starts(self, chunk: Chunk) -> list[Start]:
        if self._decoder.start != "variant":
            return [self._decoder.start] * len(chunk.seeds)
        variants = chunk.samples.variants
        starts = [None] if variants is None else [each and each[0] for each in variants.tolist()]
        for start in starts:
            if not is_time(start):
                raise UsageError(
                    f'start="variant" needs seconds from expand, as in expand(lambda m: [0, 2.5]), '
                    f"but a variant is {start!r}."
                )
        return starts  # type: ignore[return-value]
