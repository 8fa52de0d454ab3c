"""Compile one branch's stages into the steps that turn a chunk's bytes into columns."""

import time
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torchvision import tv_tensors

from wdsload.errors import DataError, Error, UsageError
from wdsload.feeds.samples import VIEW_LENGTH, BadSamples, CodeFailed, Samples
from wdsload.ops import fields as by_type
from wdsload.ops import images, nvjpeg
from wdsload.ops.calls import Calls, LateDecode
from wdsload.ops.columns import Absent, Allocate, Column, Columns, Stacked, allocate_new, values
from wdsload.ops.recognise import Chain, flatten
from wdsload.ops.seeding import seed_generators
from wdsload.ops.tokens import Tokenize
from wdsload.plan.hashing import derive, scramble
from wdsload.shards.index import CELL
from wdsload.shards.probe import IMAGE_TYPES, field_type
from wdsload.spec.stages import Apply, Decode, Slot, describe

if TYPE_CHECKING:
    from wdsload.spec.stages import Stage


class Program:
    def __init__(
        self,
        stages: Sequence["Stage"],
        fields: tuple[str, ...],
        decoder: str = "exact",
        on_device: Container[str] = (),
    ) -> None:
        self.fields, self._decoder, self._on_device = fields, decoder, on_device
        self.decode = Decode()
        is_raw = not stages or not isinstance(stages[0], Decode)
        if stages and isinstance(stages[0], Decode):
            self.decode, stages = stages[0], stages[1:]
        self.slots = self.decode.slots or tuple(
            Slot(field, (field,), bytes if is_raw else None, required=False) for field in fields
        )
        self.chains: dict[str, Chain] = {}
        self.refusals: dict[str, str] = {}  # why a chain ended
        self.steps: list[Calls | Tokenize] = []
        self._compile(stages)

    @property
    def runs_user_code(self) -> bool:
        """Whether any step may draw from the global generators or hold the GIL for long."""
        seeded = any(isinstance(step, Calls) and step.is_seeded for step in self.steps)
        # A stream's fields may be unknown as yet, but its handlers will still be called.
        handles_all = not self.decode.slots and (self.decode.handlers or self.decode.allow_pickle)
        return seeded or bool(handles_all) or any(map(self.is_user_decoded, self.slots))

    def is_user_decoded(self, slot: Slot) -> bool:
        if slot.decoder is None:
            return bool(self.decode.handlers) or self.decode.allow_pickle
        module = getattr(slot.decoder, "__module__", None) or ""
        return slot.decoder is not bytes and not module.startswith("wdsload.")

    def is_final(self, name: str) -> bool:
        """Whether no later step can see the value `name`."""
        calls = (call for step in self.steps if isinstance(step, Calls) for call in step.calls)
        return all(call.name not in (None, name) for call in calls)

    def types(self, slot: Slot) -> set[str]:
        """The types of the fields that fill a slot; none if it is not decoded by type."""
        if slot.decoder is not None or self.decode.handlers:
            return set()
        return {field_type(field) for field in slot.fields if field in self.fields}

    def _compile(self, stages: Sequence["Stage"]) -> None:
        open_chains = {
            slot.name: Chain(is_array=types == {"npy"})
            for slot in self.slots
            if (types := self.types(slot)) and (types <= IMAGE_TYPES or types == {"npy"})
        }
        for stage in stages:
            if isinstance(stage, Tokenize):
                self.steps.append(stage)
                continue
            if isinstance(stage, Decode):
                stage = Apply(None, LateDecode(stage))
            if stage.name is None:
                open_chains.clear()
            chain = open_chains.get(stage.name or "")
            for fn in [stage.fn] if stage.name is None else flatten(stage.fn):
                if chain is not None and stage.name is not None and chain.take(fn):
                    self.chains[stage.name] = chain
                    continue
                if chain is not None and stage.name is not None and chain.refusal:
                    self.refusals[stage.name] = chain.refusal
                self._add_call(Apply(stage.name, fn, stage.threads))

    def _add_call(self, call: Apply) -> None:
        last = self.steps[-1] if self.steps else None
        if isinstance(last, Calls) and (last.is_seeded or not call.threads):
            last.calls.append(call)
        else:
            self.steps.append(Calls([call], len(self.steps)))

    def choose(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From one cell per field, each slot's cell and which of its fields that is."""
        # numpy moves plain bytes several times faster than records.
        raw = np.ascontiguousarray(cells).view(f"V{CELL.itemsize}")
        picked = np.zeros((len(cells), len(self.slots)), CELL)
        picked["size"] = -1
        chosen = np.zeros(picked.shape, np.int16)
        for column, slot in enumerate(self.slots):
            present = [at for at, field in enumerate(slot.fields) if field in self.fields]
            for at in reversed(present):
                source = self.fields.index(slot.fields[at])
                rows = slice(None) if at == present[-1] else cells["size"][:, source] >= 0
                picked.view(raw.dtype)[rows, column] = raw[rows, source]
                chosen[rows, column] = at
        return picked, chosen

    def views(self, cells: np.ndarray, seeds: np.ndarray) -> np.ndarray | None:
        views = None
        for column, slot in enumerate(self.slots):
            if (chain := self.chains.get(slot.name)) and not chain.is_array:
                if views is None:
                    views = np.zeros((*cells.shape, VIEW_LENGTH), np.int32)
                views[:, column] = chain.views(cells[:, column], seeds, slot.name)
        return views

    def run(
        self,
        samples: Samples,
        data: np.ndarray,
        offsets: np.ndarray,
        extras: Columns,
        allocate: Allocate,
        seconds: dict[str, float],
    ) -> Columns:
        """`offsets[slot, row]` is where in `data` that value's bytes lie."""
        began = time.perf_counter()
        columns: Columns = {"__key__": samples.key_list()}
        for column, slot in enumerate(self.slots):
            own = allocate if self.is_final(slot.name) else allocate_new
            try:
                columns[slot.name] = self._decode(samples, column, data, offsets[column], own)
            except BadSamples as bad:
                raise BadSamples(self._named(bad.causes, samples, column)) from None
            if (
                (chain := self.chains.get(slot.name))
                and chain.is_image
                and not self.is_final(slot.name)
            ):
                columns[slot.name] = [*map(tv_tensors.Image, values(columns[slot.name]))]
        columns |= extras
        for step in self.steps:
            if isinstance(step, Calls):
                called = time.perf_counter()
                columns = step.run(columns, samples.info["seed"])
                seconds["user"] += (elapsed := time.perf_counter() - called)
                began += elapsed
            elif step.name in columns:
                step.run(columns)
            else:
                absent = UsageError(f"the sample has no {step.name!r}; it has {sorted(columns)}")
                raise CodeFailed(0, f"tokenize({step.name!r})", absent)
        seconds["decode"] += time.perf_counter() - began
        return columns

    def _named(self, causes: dict[int, str], samples: Samples, column: int) -> dict[int, str]:
        fields = self.slots[column].fields
        return {
            row: f"field {fields[samples.chosen[row, column]]!r} cannot be decoded: {cause}"
            if samples.cells["size"][row, column] >= 0
            else f"it has no field {' or '.join(map(repr, fields))}"
            for row, cause in causes.items()
        }

    def _decode(
        self, samples: Samples, column: int, data: np.ndarray, at: np.ndarray, allocate: Allocate
    ) -> Column:
        slot = self.slots[column]
        chain, types = self.chains.get(slot.name), self.types(slot)
        sizes = np.ascontiguousarray(samples.cells["size"][:, column])
        is_complete = sizes.min() >= 0
        if not is_complete and (slot.required or chain):
            raise BadSamples(dict.fromkeys(np.flatnonzero(sizes < 0).tolist(), ""))
        if chain and not chain.is_array and samples.views is not None:
            return self._draw(slot.name, data, at, sizes, samples.views[:, column], allocate)
        decoded: Column | None = None
        if is_complete and types and types <= by_type.INTEGER_TYPES:
            numbers = by_type.integer_rows(data, at, sizes)
            decoded = None if numbers is None else Stacked(numbers, "number")
        elif is_complete and types == {"npy"} and (sizes == sizes[0]).all():
            arrays = by_type.npy_rows(_equal_rows(data, at, int(sizes[0])))
            decoded = None if arrays is None else Stacked(arrays, "array")
        if decoded is None:
            decoded = self._decode_each(samples, column, data, at, sizes)
        if chain is None:
            return decoded
        converted = images.convert(chain, slot.name, decoded, allocate)
        if converted is not None:
            return converted
        calls = Calls([Apply(slot.name, fn, threads=True) for fn in chain.taken], 0)
        single: Columns = {"__key__": samples.key_list(), slot.name: decoded}
        return calls.run(single, samples.info["seed"])[slot.name]

    def _draw(
        self,
        name: str,
        data: np.ndarray,
        at: np.ndarray,
        sizes: np.ndarray,
        views: np.ndarray,
        allocate: Allocate,
    ) -> Column:
        chain, is_on_device = self.chains[name], name in self._on_device

        def render(rows: Any, allocate: Allocate = allocate_new) -> Column:
            return images.render(
                *(chain, name, data, at[rows], sizes[rows], views[rows], allocate),
                as_levels=is_on_device,
                fast_scale=self._decoder == "scaled",
            )

        if is_on_device and self._decoder == "nvjpeg" and nvjpeg.can_draw(chain):
            return nvjpeg.defer(data, at, sizes, views, render)
        return render(slice(None), allocate)

    def _decode_each(
        self, samples: Samples, column: int, data: np.ndarray, at: np.ndarray, sizes: np.ndarray
    ) -> list[Any]:
        slot, memory = self.slots[column], data.data
        is_user = self.is_user_decoded(slot)
        seeds = scramble(samples.info["seed"], derive("decode", column)).tolist() if is_user else []
        decoded: list[Any] = []
        causes = {}
        spans = zip(at.tolist(), sizes.tolist(), samples.chosen[:, column].tolist(), strict=True)
        for row, (start, size, choice) in enumerate(spans):
            if size < 0:
                decoded.append(Absent)
                continue
            if is_user:
                seed_generators(seeds[row])
            stored = memory[start : start + size].tobytes()
            try:
                if slot.decoder is not None:
                    decoded.append(slot.decoder(stored))
                else:
                    decoded.append(by_type.decode_field(slot.fields[choice], stored, self.decode))
            except Exception as error:
                if _is_bad_data(error, slot.decoder):
                    causes[row] = str(error)
                else:
                    name = describe(slot.decoder) if slot.decoder else slot.fields[choice]
                    raise CodeFailed(row, f"decode({slot.name}={name})", error) from None
        if causes:
            raise BadSamples(causes)
        return decoded


def _is_bad_data(error: Exception, decoder: Callable[[bytes], Any] | None) -> bool:
    # webdataset's handlers let Pillow's OSError out for a damaged image.
    is_pillows = decoder is None and isinstance(error, OSError) and not isinstance(error, Error)
    return isinstance(error, DataError) or (is_pillows and error.errno is None)  # type: ignore[attr-defined]


def _equal_rows(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    first, count = int(offsets[0]), len(offsets)
    if offsets[-1] - first == size * (count - 1):
        return data[first : first + size * count].reshape(count, size)
    return np.stack([data[start : start + size] for start in offsets.tolist()])
