"""Call Python functions on each sample of a chunk."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import Absent, Values, as_list, from_samples, to_samples
from wdsload.ops.decode.fields import decode_field
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.user_code.seeding import seed_generators
from wdsload.ops.user_code.underway import underway
from wdsload.ops.vision.deferred.functionals import noting_functionals
from wdsload.ops.vision.deferred.image import (
    Family,
    StoredImage,
    deferred,
    make_images,
    pending_pixels,
)
from wdsload.ops.vision.deferred.shortcuts import Shortened, shortcut_of
from wdsload.ops.vision.fused import Fused
from wdsload.ops.vision.processors import CompiledProcessor
from wdsload.ops.vision.sizes import check_equal, check_upright, size_of, sizes_on_canvas
from wdsload.ops.vision.targets import called_jointly, is_image, moves_pixels
from wdsload.plan.hashing import derive, scramble
from wdsload.read.feed import Explanation
from wdsload.read.samples import BadSamples, CodeFailed
from wdsload.spec.stages import Apply, Decode, describe, slots_of
from wdsload.spec.whole_lists import check_lists_of

KEPT_BY_MAP = "__key__", "__bucket__", "__valid__", "__source__", "__keys__"


def label(call: Apply) -> str:
    """The call that made a stage, for messages."""
    if isinstance(call.fn, LateDecode):
        return "decode"
    if call.names is None:
        return f"map({describe(call.fn)})"
    names = call.names[0] if len(call.names) == 1 else call.names
    return f"transform({names!r}, {describe(call.fn)})"


class Call(NamedTuple):
    stage: Apply
    refusal: str | None = None  # why no chain took it
    pictures: frozenset[str] = frozenset()  # the values that are arrays of pixels, [H, W, ...]
    defers: bool = False  # whether it is a library's, and so may get a deferred copy of an image
    shortened: Shortened | None = None  # does the same to one value, sooner


@dataclass
class _Turn:
    """Where a thread is within its chunk."""

    stage: Apply
    copies: Family
    row: int = 0
    files: Sequence[StoredImage] = ()


class Calls(Operation):
    """Neighbouring stages. Each sample passes through all of them under one seed.

    No deferred image outlives its sample's last call.
    """

    timed_as = "user"

    def __init__(self, number: int) -> None:
        self._number = number  # tells this operation's random numbers from another's
        self._calls: list[Call] = []

    def add(self, added: Call) -> None:
        call = added.stage
        if added.defers and len(call.names or ()) == 1 and shortcut_of(call.fn):
            added = added._replace(shortened=Shortened([call.fn]))
        self._calls.append(added)
        self.is_user_code |= not call.threads
        if call.names is None or self.inputs is None:
            self.inputs = self.outputs = None
        else:
            self.inputs = self.outputs = self.inputs.union(call.names)

    def run(self, chunk: Chunk, values: Values) -> Values:
        names = self.inputs
        touched = values if names is None else {n: c for n, c in values.items() if n in names}
        lists = (series for series in touched.values() if isinstance(series, list))
        images = [c for c in lists if Image.Image in map(type, c) and any(map(pending_pixels, c))]
        if not (images or self.is_user_code) and names and len(self._calls) == len(names) == 1:
            (name,) = names
            if name in values:
                return values | {name: _each_value(self._calls[0].stage, name, chunk, values)}
        samples = to_samples({"__key__": values["__key__"]} | touched)
        seeds = scramble(chunk.seeds, derive("calls", self._number))
        turn, causes = _Turn(self._calls[0].stage, []), {}
        with noting_functionals, underway(lambda: (label(turn.stage), int(chunk.seeds[turn.row]))):
            for row, seed in enumerate(seeds.tolist()):
                if self.is_user_code:
                    seed_generators(seed, int(chunk.seeds[row]))
                turn.row, turn.files = row, _handed_over(images, row)
                try:
                    samples[row] = self._on_row(chunk, turn, samples[row], values)
                    make_images(turn.copies)
                    for file in turn.files:
                        file.settle()
                except DataError as error:
                    causes[row] = str(error)
        if causes:
            raise BadSamples(causes)
        return from_samples(samples) if names is None else values | from_samples(samples)

    def _on_row(
        self, chunk: Chunk, turn: _Turn, sample: dict[str, Any], values: Values
    ) -> dict[str, Any]:
        for call in self._calls:
            turn.stage = stage = call.stage
            if type(stage.fn) is LateDecode and stage.fn.options.has_pattern:
                sample = _in_stored_order(sample, chunk, turn.row)
            for name in sample.keys() & (stage.names or ()) if call.defers else ():
                sample[name] = deferred(sample[name], turn.copies)
            try:
                sample = _on_sample(call, sample, values)
            except DataError:
                raise
            except Exception as error:
                if faults := [file.fault for file in turn.files if file.fault]:
                    raise DataError(faults[0]) from None
                raise CodeFailed(turn.row, label(stage), error) from None
        return sample

    def explain(self) -> Explanation:
        lines = []
        for stage, refusal, *_ in self._calls:
            why = "threads=True" if stage.threads else "seeded per sample"
            why += f"; not recognised, as {refusal}" if refusal else ""
            way = "one call of the kernel for an RGB image" if type(stage.fn) is Fused else why
            lines.append(("stage", f"{label(stage)}: Python ({way})"))
        return lines


def _handed_over(images: list[list[Any]], row: int) -> list[StoredImage]:
    """Leave a row's deferred images to its sample, so that those which it drops are never made."""
    files = []
    for series in images:
        pending = pending_pixels(series[row])
        if pending and isinstance(file := pending.sight.origin, StoredImage):
            files.append(file)
            series[row] = None
    return files


def _each_value(call: Apply, name: str, chunk: Chunk, values: Values) -> list[Any]:
    series = as_list(values[name])
    results: list[Any] = []
    causes = {}
    pending = iter(series)
    if type in set(map(type, series)):
        causes = {row: lacks(name) for row, value in enumerate(series) if value is Absent}
    while not causes:
        try:
            with underway(lambda: (label(call), int(chunk.seeds[len(results)]))):
                results.extend(map(call.fn, pending))
        except DataError as error:
            causes[len(results)] = str(error)
        except Exception as error:
            raise CodeFailed(len(results), label(call), error) from None
        else:
            if len(results) < len(series):  # map took a StopIteration for the end
                raise CodeFailed(len(results), label(call), StopIteration())
            return results
    raise BadSamples(causes)


def _in_stored_order(sample: dict[str, Any], chunk: Chunk, row: int) -> dict[str, Any]:
    offsets = chunk.samples.cells["offset"][row]
    fields = [chunk.samples.field(row, slot) for slot in offsets.argsort().tolist()]
    return {field: sample[field] for field in fields if field in sample} | sample


def lacks(name: str) -> str:
    return f"it has no {name!r} to transform"


def _on_sample(given: Call, sample: dict[str, Any], values: Values) -> dict[str, Any]:
    call = given.stage
    if call.names is None:
        marks = {name: sample[name] for name in KEPT_BY_MAP if name in sample}
        result = called_jointly(call.fn, sample)
        if not isinstance(result, Mapping):
            raise UsageError(
                f"it returned {type(result).__name__}, not the sample's dict. To drop samples use "
                "filter(), which keeps lengths exact; for tuples use to_tuple()"
            )
        return {**marks, **result}
    for name in call.names:
        if name not in sample:
            if name in values:
                raise DataError(lacks(name))
            raise UsageError(f"the sample has no {name!r}; it has {sorted({*values, *sample})}")
    if len(call.names) > 1 and moves_pixels(call.fn):
        check_equal(sizes_on_canvas({name: sample[name] for name in call.names}, given.pictures))
    elif len(call.names) > 1:
        sizes = {name: size_of(sample[name], name in given.pictures) for name in call.names}
        check_upright(sizes, {name for name in sizes if not is_image(sample[name])})
    call_on(given.shortened or call.fn, call.names, sample)
    return sample


def call_on(fn: Callable[..., Any], names: tuple[str, ...], held: MutableMapping[str, Any]) -> None:
    """Replace the named values of a sample or batch by what `fn` makes of them."""
    if len(names) == 1:
        fn = fn.to_tensors if type(fn) is CompiledProcessor else fn
        held[names[0]] = fn(held[names[0]])
        return
    results = called_jointly(fn, *(held[name] for name in names))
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
        check_lists_of(self.options, [stored])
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
