"""All the work between a chunk's bytes and its batches. It touches no storage and no device."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsload.errors import UsageError
from wdsload.feeds.samples import BadSamples, CodeFailed, Samples
from wdsload.ops.calls import label
from wdsload.ops.collate import collate
from wdsload.ops.columns import (
    Absent,
    Allocate,
    Columns,
    allocate_new,
    from_samples,
    to_samples,
    values,
)
from wdsload.ops.program import Program
from wdsload.ops.recognise import Chain
from wdsload.ops.seeding import seed_generators
from wdsload.ops.tokens import Tokenize
from wdsload.plan.hashing import derive
from wdsload.spec.definition import Definition
from wdsload.spec.stages import describe

Seconds = dict[str, float]


class Compute:
    def __init__(self, definition: Definition, decoder: str = "exact") -> None:
        self._stages = [branch.stages for branch in definition.branches]
        self.decoder = decoder
        self._tuple_names = definition.tuple_names
        self._marks_samples = any(b.max_bad_share is not None for b in definition.branches)
        batching = definition.batching
        self._is_batched = batching is not None
        self._collate = batching.collate if batching else None
        self._batch_stages = batching.stages if batching else ()
        self._buckets = [g.name for g in batching.buckets] if batching and batching.buckets else []
        self._pad_ids = {
            name: pad_id
            for stage in itertools.chain(*self._stages)
            if isinstance(stage, Tokenize)
            for name, pad_id in stage.pad_ids.items()
        }
        self.on_device: dict[str, Chain] = {}  # images that the device finishes
        self._programs: dict[tuple[int, tuple[str, ...]], Program] = {}
        self.programs = [
            self.program(number, branch.dataset.fields)
            for number, branch in enumerate(definition.branches)
        ]
        self.finishes_with_user_code = self._collate is not None or not all(
            stage.threads for stage in self._batch_stages
        )
        self.runs_user_code = self.finishes_with_user_code or any(
            program.runs_user_code for program in self.programs
        )

    def program(self, branch: int, fields: tuple[str, ...]) -> Program:
        """The fields of an unindexed stream are known only as it is read."""
        if (program := self._programs.get((branch, fields))) is None:
            program = Program(self._stages[branch], fields, self.decoder, self.on_device)
            self._programs[branch, fields] = program
        return program

    def field_of(self, samples: Samples, row: int, slot: int) -> str:
        branch = int(samples.info["branch"][row])
        slots = self.program(branch, samples.fields[branch]).slots
        return slots[slot].fields[samples.chosen[row, slot]]

    def leave_images_to_device(self) -> None:
        """Keep images uint8 wherever no later code could tell: a quarter of the bytes to copy."""
        merges_names = any(";" in name for name in self._tuple_names or ())
        if self._collate or self._batch_stages or merges_names:
            return
        for name, chain in self.programs[0].chains.items():
            is_alike = all(
                program.is_final(name) and chain.finishes_like(program.chains.get(name))
                for program in self.programs
            )
            if is_alike and chain.is_tensor and not chain.is_array:
                self.on_device[name] = chain

    def columns(
        self,
        samples: Samples,
        data: np.ndarray,
        offsets: np.ndarray,
        allocate: Allocate,
        seconds: Seconds,
    ) -> Columns:
        if len(self._stages) == 1:
            return self._run(0, samples, data, offsets, allocate, seconds)
        branches = samples.info["branch"]
        present = np.unique(branches).tolist()
        if len(present) == 1:
            return self._run(present[0], samples, data, offsets, allocate, seconds)
        merged: list[Any] = [None] * len(samples)
        for branch in present:
            rows = np.flatnonzero(branches == branch)
            own = rows.tolist()
            try:
                part = self._run(
                    branch, samples[rows], data, offsets[:, rows], allocate_new, seconds
                )
            except BadSamples as bad:
                raise BadSamples({own[row]: cause for row, cause in bad.causes.items()}) from None
            except CodeFailed as failed:
                raise CodeFailed(own[failed.row], failed.stage, failed.error) from None
            for row, sample in zip(own, to_samples(part), strict=True):
                merged[row] = sample
        return from_samples(merged)

    def _run(
        self,
        branch: int,
        samples: Samples,
        data: np.ndarray,
        offsets: np.ndarray,
        allocate: Allocate,
        seconds: Seconds,
    ) -> Columns:
        extras: Columns = {}
        if samples.variants is not None and samples.variants[0] is not None:
            extras["__variant__"] = [variant for (variant,) in samples.variants.tolist()]
        if self._buckets:
            extras["__bucket__"] = [self._buckets[at] for at in samples.info["group"].tolist()]
        program = self.program(branch, samples.fields[branch])
        columns = program.run(samples, data, offsets, extras, allocate, seconds)
        if self._tuple_names and not (self._collate or self._batch_stages):
            return _only(self._tuple_names, columns)
        return columns

    def results(
        self,
        columns: Columns,
        samples: Samples,
        sizes: Sequence[int],
        allocate: Allocate,
        seconds: Seconds,
    ) -> list[Any]:
        """The batches of whole steps of these sizes, or the samples of an unbatched pipeline."""
        began = time.perf_counter()
        valid = np.ascontiguousarray(samples.info["valid"])
        if not self._is_batched:
            is_marked = self._marks_samples or self._tuple_names
            return to_samples(columns | {"__valid__": valid.tolist()} if is_marked else columns)
        batches, start = [], 0
        for size in sizes:
            rows = slice(start, start + size)
            own = columns if len(sizes) == 1 else {n: c[rows] for n, c in columns.items()}
            if self.finishes_with_user_code:
                seed_generators(derive("batch", int(samples.info["seed"][start])))
            batches.append(self._batch(own, torch.from_numpy(valid[rows]), start, allocate))
            start += size
        stage = "user" if self.finishes_with_user_code else "decode"
        seconds[stage] += time.perf_counter() - began
        return batches

    def _batch(self, columns: Columns, valid: torch.Tensor, row: int, allocate: Allocate) -> Any:
        bucket = columns.get("__bucket__")
        if self._collate is None:
            batch: Any = collate(columns, self._pad_ids, allocate)
            # A map may mark further rows as not valid.
            marked = batch.get("__valid__")
            batch["__valid__"] = valid if marked is None else valid & _as_marks(marked)
            if bucket is not None:
                batch["__bucket__"] = values(bucket)[0]
            if not self._batch_stages:
                return batch
        marks = {"__key__": columns["__key__"], "__valid__": valid}
        stage = f"collate={describe(self._collate)}"
        try:
            if self._collate is not None:
                batch = _marked(
                    self._collate(to_samples(columns | {"__valid__": valid.tolist()})), marks
                )
            for call in self._batch_stages:
                stage = f"{label(call)} on the batch"
                if call.name is None:
                    batch = _marked(call.fn(batch), marks)
                else:
                    batch[call.name] = call.fn(batch[call.name])
        except Exception as error:
            raise CodeFailed(row, stage, error) from None
        return batch

    def presented(self, result: Any) -> Any:
        """A sample or batch as the user asked for it."""
        if self._tuple_names is None:
            return result
        if not isinstance(result, Mapping):
            raise UsageError(f"to_tuple needs a dict, but was given {type(result).__name__}.")
        found = []
        for name in self._tuple_names:
            present = [each for each in (name, *name.split(";")) if each in result]
            if not present:
                raise UsageError(f"to_tuple wants {name!r}, but there is only {sorted(result)}.")
            columns = [result[each] for each in dict.fromkeys(present)]
            is_merged = self._is_batched and name not in result and len(columns) > 1
            found.append(_first_present(name, columns, result) if is_merged else columns[0])
        return tuple(found)


def _first_present(name: str, columns: list[Any], batch: Mapping[str, Any]) -> Any:
    """For "a;b" of a finished batch, whose lists have None where a sample lacks that value."""
    if not isinstance(columns[0], list) or all(value is not None for value in columns[0]):
        return columns[0]
    rows = zip(*columns, strict=True)
    merged = [next((value for value in row if value is not None), None) for row in rows]
    keys = batch.get("__key__", ["?"] * len(merged))
    return collate({name: merged, "__key__": keys}, {}, allocate_new)[name]


def _as_marks(column: Any) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column.bool()
    return torch.tensor([mark is None or bool(mark) for mark in column])


def _marked(batch: Any, marks: dict[str, Any]) -> Any:
    return marks | batch if type(batch) is dict else batch


def _only(names: Sequence[str], columns: Columns) -> Columns:
    """The columns that a tuple needs. "a;b" is, in each sample, the first that is present."""
    kept = {"__key__": columns["__key__"]}
    for name in names:
        if name == "__valid__":
            continue
        present = [columns[each] for each in name.split(";") if each in columns]
        if not present:
            cause = f"it has no {name!r} for to_tuple, only {sorted(columns)}"
            raise BadSamples(dict.fromkeys(range(len(values(kept["__key__"]))), cause))
        column = present[0]
        if isinstance(column, list):
            rows = zip(*map(values, present), strict=True)
            column = [next((each for each in row if each is not Absent), Absent) for row in rows]
            if lacking := [row for row, value in enumerate(column) if value is Absent]:
                raise BadSamples(dict.fromkeys(lacking, f"it has no {name!r} for to_tuple"))
        kept[name] = column
    return kept
