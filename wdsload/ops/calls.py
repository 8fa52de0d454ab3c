"""Call Python functions on each sample of a chunk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.errors import DataError, UsageError
from wdsload.feeds.samples import BadSamples, CodeFailed
from wdsload.ops.columns import Absent, Columns, from_samples, to_samples, values
from wdsload.ops.fields import decode_field
from wdsload.ops.seeding import seed_generators
from wdsload.plan.hashing import derive, scramble
from wdsload.spec.stages import Apply, Decode, describe


def label(call: Apply) -> str:
    if isinstance(call.fn, LateDecode):
        return "decode"
    if call.name is None:
        return f"map({describe(call.fn)})"
    return f"transform({call.name!r}, {describe(call.fn)})"


@dataclass
class Calls:
    """Neighbouring stages. Each sample passes through all of them under one seed."""

    calls: list[Apply]
    number: int  # tells this step's random numbers from another's

    @property
    def is_seeded(self) -> bool:
        return not all(call.threads for call in self.calls)

    def run(self, columns: Columns, seeds: np.ndarray) -> Columns:
        if not self.is_seeded and len(self.calls) == 1:
            call = self.calls[0]
            if call.name in columns and isinstance(call.name, str):
                return columns | {call.name: _each_value(call, values(columns[call.name]))}
        names = {call.name for call in self.calls}
        touched = columns if None in names else {n: c for n, c in columns.items() if n in names}
        samples = to_samples({"__key__": columns["__key__"]} | touched)
        own_seeds = scramble(seeds, derive("calls", self.number)).tolist()
        causes = {}
        for row, seed in enumerate(own_seeds):
            if self.is_seeded:
                seed_generators(seed)
            for call in self.calls:
                try:
                    samples[row] = _on_sample(call, samples[row], columns)
                except DataError as error:
                    causes[row] = str(error)
                    break
                except Exception as error:
                    raise CodeFailed(row, label(call), error) from None
        if causes:
            raise BadSamples(causes)
        return from_samples(samples) if None in names else columns | from_samples(samples)


def _each_value(call: Apply, column: list[Any]) -> list[Any]:
    results: list[Any] = []
    causes = {}
    pending = iter(column)
    if type in set(map(type, column)):
        causes = {row: _lacks(call) for row, value in enumerate(column) if value is Absent}
    while not causes:
        try:
            results.extend(map(call.fn, pending))
        except DataError as error:
            causes[len(results)] = str(error)
        except Exception as error:
            raise CodeFailed(len(results), label(call), error) from None
        else:
            if len(results) < len(column):  # map took a StopIteration for the end
                raise CodeFailed(len(results), label(call), StopIteration())
            return results
    raise BadSamples(causes)


def _lacks(call: Apply) -> str:
    return f"it has no {call.name!r} to transform"


def _on_sample(call: Apply, sample: dict[str, Any], columns: Columns) -> dict[str, Any]:
    if call.name is None:
        key = sample["__key__"]
        result = call.fn(sample)
        if not isinstance(result, Mapping):
            raise UsageError(
                f"it returned {type(result).__name__}, not the sample's dict. To drop samples use "
                "filter(), which keeps lengths exact; for tuples use to_tuple()"
            )
        return {"__key__": key, **result}
    if call.name not in sample:
        if call.name in columns:
            raise DataError(_lacks(call))
        raise UsageError(f"the sample has no {call.name!r}; it has {sorted({*columns, *sample})}")
    sample[call.name] = call.fn(sample[call.name])
    return sample


@dataclass(frozen=True)
class LateDecode:
    """A decode stage that follows other stages, and so works on what they returned."""

    options: Decode

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        decoded = {name: value for name, value in sample.items() if name.startswith("__")}
        if not self.options.slots:
            own = (name for name in sample if name not in decoded)
            return decoded | {name: self._decode(name, sample[name]) for name in own}
        for slot in self.options.slots:
            field = next((field for field in slot.fields if field in sample), None)
            if field is None:
                raise DataError(f"it has no field {' or '.join(map(repr, slot.fields))}")
            value = sample[field]
            decoded[slot.name] = slot.decoder(value) if slot.decoder else self._decode(field, value)
        return decoded

    def _decode(self, field: str, value: Any) -> Any:
        return decode_field(field, value, self.options) if isinstance(value, bytes) else value
