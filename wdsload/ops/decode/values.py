"""The operation that decodes one value of each sample, by its field's type or by a function."""

from typing import Any

import numpy as np

from wdsload.errors import DataError, Error
from wdsload.ops.chunk_values import Absent, Series, Stacked, Values, as_list
from wdsload.ops.decode import fields
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.user_code.seeding import seed_generators
from wdsload.ops.user_code.underway import underway
from wdsload.plan.hashing import derive, scramble
from wdsload.read.feed import Explanation
from wdsload.read.samples import CodeFailed
from wdsload.spec.stages import Decode, Slot, describe


class DecodeValues(Operation):
    def __init__(self, slot: Slot, number: int, types: set[str], options: Decode) -> None:
        """`types` are those of the slot's fields, if it is decoded by type."""
        self._slot, self._number, self._types, self._options = slot, number, types, options
        self.outputs = frozenset([slot.name])
        if slot.decoder is None:
            self.is_user_code = bool(options.handlers) or options.allow_pickle
        else:
            module = getattr(slot.decoder, "__module__", None) or ""
            self.is_user_code = slot.decoder is not bytes and not module.startswith("wdsload.")

    def run(self, chunk: Chunk, values: Values) -> Values:
        return values | {self._slot.name: self._all_at_once(chunk) or self._one_by_one(chunk)}

    def explain(self) -> Explanation:
        how = "Python, by your decoder" if self.is_user_code else "built-in, by its type"
        how = "left as bytes" if self._slot.decoder is bytes else how
        return [("decode", f"{self._slot}: {how}")]

    def _all_at_once(self, chunk: Chunk) -> Stacked | None:
        starts, sizes = chunk.offsets[self._number], chunk.sizes(self._number)
        if self._types and self._types <= fields.INTEGER_TYPES:
            numbers = fields.integer_rows(chunk.data, starts, sizes)
            return None if numbers is None else Stacked(numbers, "number")
        if self._types == {"npy"} and sizes[0] >= 0 and (sizes == sizes[0]).all():
            arrays = fields.npy_rows(_equal_rows(chunk.data, starts, int(sizes[0])))
            return None if arrays is None else Stacked(arrays, "array")
        return None

    def _one_by_one(self, chunk: Chunk) -> Series:
        slot, number, memory = self._slot, self._number, chunk.data.data
        names = chunk.samples.fields[chunk.samples.info["branch"][0]]
        is_seeded = self.is_user_code
        seeds = scramble(chunk.seeds, derive("decode", number)).tolist() if is_seeded else []
        places = chunk.offsets[number], chunk.sizes(number), chunk.samples.chosen[:, number]
        decoded: list[Any] = []
        causes = {}
        with underway(lambda: (f"decode({slot.name}=...)", int(chunk.seeds[row]))):
            for row, (start, size, field) in enumerate(
                zip(*(p.tolist() for p in places), strict=True)
            ):
                if size < 0:
                    decoded.append(None if slot.if_absent == "none" else Absent)
                    continue
                if is_seeded:
                    seed_generators(seeds[row], int(chunk.seeds[row]))
                stored = memory[start : start + size].tobytes()
                try:
                    if slot.decoder is not None:
                        decoded.append(slot.decoder(stored))
                    else:
                        decoded.append(fields.decode_field(names[field], stored, self._options))
                except Exception as error:
                    if not self._is_bad_data(error):
                        name = describe(slot.decoder) if slot.decoder else names[field]
                        raise CodeFailed(row, f"decode({slot.name}={name})", error) from None
                    causes[row] = str(error)
        if causes:
            raise chunk.undecodable(number, causes)
        return decoded

    def _is_bad_data(self, error: Exception) -> bool:
        if isinstance(error, Error):
            return isinstance(error, DataError)
        # webdataset's handlers let Pillow's OSError out for a damaged image.
        return self._slot.decoder is None and isinstance(error, OSError) and error.errno is None


class DecodeLists(Operation):
    """All the fields that a pattern matches, as one list in each sample's stored order."""

    def __init__(self, name: str, members: dict[int, Operation]) -> None:
        """`members` has the operation of each slot, by its number."""
        self._name, self._members = name, members
        self.outputs = frozenset([name])
        self.is_user_code = any(member.is_user_code for member in members.values())
        self.is_random = any(member.is_random for member in members.values())

    def run(self, chunk: Chunk, values: Values) -> Values:
        cells = chunk.samples.cells[:, list(self._members)]
        found: list[dict[int, Any]] = [{} for _ in cells]
        for at, member in enumerate(self._members.values()):
            if rows := np.flatnonzero(cells["size"][:, at] >= 0).tolist():
                series = as_list(member.run(chunk, {})[self._name])
                for row in rows:
                    found[row][int(cells["offset"][row, at])] = series[row]
        return values | {self._name: [[own[at] for at in sorted(own)] for own in found]}

    def explain(self) -> Explanation:
        how = "Python, by your decoder" if self.is_user_code else "built-in"
        return [("decode", f"{self._name!r}, a list of the matching fields: {how}")]


def _equal_rows(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    first, count = int(offsets[0]), len(offsets)
    if offsets[-1] - first == size * (count - 1):
        return data[first : first + size * count].reshape(count, size)
    return np.stack([data[start : start + size] for start in offsets.tolist()])
