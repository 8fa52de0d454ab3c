"""Call Python functions on each sample of a chunk."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from wdsload.errors import DataError, UsageError
from wdsload.feeds.feed import Explanation
from wdsload.feeds.samples import BadSamples, CodeFailed
from wdsload.ops.columns import Absent, Columns, from_samples, to_samples, values
from wdsload.ops.fields import decode_field
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.progress import underway
from wdsload.ops.seeding import seed_generators
from wdsload.ops.sizes import check_equal, size_of
from wdsload.plan.hashing import derive, scramble
from wdsload.spec.stages import Apply, Decode, describe, slots_of

_KEPT_BY_MAP = "__key__", "__bucket__", "__valid__"


def label(call: Apply) -> str:
    """The call that made a stage, for messages."""
    if isinstance(call.fn, LateDecode):
        return "decode"
    if call.names is None:
        return f"map({describe(call.fn)})"
    names = call.names[0] if len(call.names) == 1 else call.names
    return f"transform({names!r}, {describe(call.fn)})"


class Calls(Operation):
    """Neighbouring stages. Each sample passes through all of them under one seed."""

    timed_as = "user"

    def __init__(self, number: int) -> None:
        self._number = number  # tells this operation's random numbers from another's
        self._calls: list[Apply] = []
        self._refusals: list[str | None] = []

    def add(self, call: Apply, refusal: str | None = None) -> None:
        """`refusal` is why the kernel does not do it."""
        self._calls.append(call)
        self._refusals.append(refusal)
        self.is_user_code |= not call.threads
        if call.names is None or self.inputs is None:
            self.inputs = self.outputs = None
        else:
            self.inputs = self.outputs = self.inputs.union(call.names)

    def run(self, chunk: Chunk, columns: Columns) -> Columns:
        names = self.inputs
        if not self.is_user_code and len(self._calls) == 1 and names and len(names) == 1:
            (name,) = names
            if name in columns:
                return columns | {name: _each_value(self._calls[0], name, chunk, columns)}
        touched = columns if names is None else {n: c for n, c in columns.items() if n in names}
        samples = to_samples({"__key__": columns["__key__"]} | touched)
        causes = {}
        with underway(lambda: (label(call), int(chunk.seeds[row]))):
            for row, seed in enumerate(
                scramble(chunk.seeds, derive("calls", self._number)).tolist()
            ):
                if self.is_user_code:
                    seed_generators(seed)
                for call in self._calls:
                    if isinstance(call.fn, LateDecode) and call.fn.options.has_pattern:
                        samples[row] = _in_stored_order(samples[row], chunk, row)
                    try:
                        samples[row] = _on_sample(call, samples[row], columns)
                    except DataError as error:
                        causes[row] = str(error)
                        break
                    except Exception as error:
                        raise CodeFailed(row, label(call), error) from None
        if causes:
            raise BadSamples(causes)
        return from_samples(samples) if names is None else columns | from_samples(samples)

    def explain(self) -> Explanation:
        lines = []
        for call, refusal in zip(self._calls, self._refusals, strict=True):
            why = "threads=True" if call.threads else "seeded per sample"
            why += f"; not recognised, as {refusal}" if refusal else ""
            lines.append(("stage", f"{label(call)}: Python ({why})"))
        return lines


def _each_value(call: Apply, name: str, chunk: Chunk, columns: Columns) -> list[Any]:
    column = values(columns[name])
    results: list[Any] = []
    causes = {}
    pending = iter(column)
    if type in set(map(type, column)):
        causes = {row: lacks(name) for row, value in enumerate(column) if value is Absent}
    while not causes:
        try:
            with underway(lambda: (label(call), int(chunk.seeds[len(results)]))):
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


def _in_stored_order(sample: dict[str, Any], chunk: Chunk, row: int) -> dict[str, Any]:
    offsets = chunk.samples.cells["offset"][row]
    fields = [chunk.samples.field(row, slot) for slot in offsets.argsort().tolist()]
    return {field: sample[field] for field in fields if field in sample} | sample


def lacks(name: str) -> str:
    return f"it has no {name!r} to transform"


def _on_sample(call: Apply, sample: dict[str, Any], columns: Columns) -> dict[str, Any]:
    if call.names is None:
        marks = {name: sample[name] for name in _KEPT_BY_MAP if name in sample}
        result = call.fn(sample)
        if not isinstance(result, Mapping):
            raise UsageError(
                f"it returned {type(result).__name__}, not the sample's dict. To drop samples use "
                "filter(), which keeps lengths exact; for tuples use to_tuple()"
            )
        return {**marks, **result}
    for name in call.names:
        if name not in sample:
            if name in columns:
                raise DataError(lacks(name))
            raise UsageError(f"the sample has no {name!r}; it has {sorted({*columns, *sample})}")
    if len(call.names) > 1:
        check_equal({name: size_of(sample[name]) for name in call.names})
    call_on(call.fn, call.names, sample)
    return sample


def call_on(fn: Callable[..., Any], names: tuple[str, ...], held: MutableMapping[str, Any]) -> None:
    """Replace the named values of a sample or batch by what `fn` makes of them."""
    if len(names) == 1:
        held[names[0]] = fn(held[names[0]])
        return
    results = fn(*(held[name] for name in names))
    if not isinstance(results, tuple | list) or len(results) != len(names):
        raise UsageError(f"it must return a tuple of {len(names)} values, one for each of {names}")
    held.update(zip(names, results, strict=True))


@dataclass(frozen=True)
class LateDecode:
    """A decode stage that follows other stages, and so works on what they returned."""

    options: Decode

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        decoded = {name: value for name, value in sample.items() if name.startswith("__")}
        if not self.options.slots:
            own = (name for name in sample if name not in decoded)
            return decoded | {name: self._decode(name, sample[name]) for name in own}
        stored = tuple(name for name in sample if name not in decoded)
        for slot in slots_of([self.options], stored):
            found = [
                slot.decoder(sample[field]) if slot.decoder else self._decode(field, sample[field])
                for field in [field for field in slot.fields if field in sample][:1]
            ]
            if slot.if_absent == "unlisted":
                decoded.setdefault(slot.name, []).extend(found)
            elif found or not slot.required:
                decoded[slot.name] = found[0] if found else None
            else:
                raise DataError(f"it has no field {' or '.join(map(repr, slot.fields))}")
        return decoded

    def _decode(self, field: str, value: Any) -> Any:
        return decode_field(field, value, self.options) if isinstance(value, bytes) else value
