"""Merge the samples of each pack into one entry, and run the stages that follow on it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import Values, allocate_new, from_samples, to_samples
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.stage_routes import StageRoutes
from wdsload.ops.user_code.seeding import seed_generators
from wdsload.plan.hashing import derive
from wdsload.read.samples import BadSamples, CodeFailed, Samples
from wdsload.spec.definition import Branch
from wdsload.spec.stages import describe

Sample = dict[str, Any]
_NO_BYTES = np.empty(0, np.uint8)


class PackMerger:
    """Turns rows of samples into rows of entries. Those of an unpacked source are packs of one.

    A bad sample is left out of its pack, since its substitute might not fit.
    """

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._mergings = [branch.merging for branch in branches]
        self._programs = {
            number: StageRoutes(merging.stages, {}).later
            for number, merging in enumerate(self._mergings)
            if merging and merging.stages
        }
        self.is_user_code = any(each and each.merge for each in self._mergings) or any(
            each.is_user_code for program in self._programs.values() for each in program
        )

    def merged(
        self, values: Values, samples: Samples, valid: np.ndarray, sizes: Sequence[int]
    ) -> tuple[Values, np.ndarray, np.ndarray, list[int]]:
        """The entries' values, their first rows, which are valid, and how many each step has."""
        firsts = np.flatnonzero(~samples.info["continues"])
        rows, is_valid = to_samples(values), valid.tolist()
        entries = []
        for first, stop in zip(firsts.tolist(), [*firsts[1:].tolist(), len(rows)], strict=True):
            if (each := self._mergings[samples.info["branch"][first]]) and each.is_group:
                group = [rows[row] | {"__valid__": is_valid[row]} for row in range(first, stop)]
                group.sort(key=lambda member: not member["__valid__"])
                keys = [member["__key__"] for member in group if member["__valid__"]]
                entries.append(self._entry(group, samples, first) | {"__keys__": keys})
                continue
            kept = [rows[row] for row in range(first, stop) if is_valid[row]]
            entries.append(self._entry(kept or rows[first : first + 1], samples, first))
        for branch, program in self._programs.items():
            if len(own := np.flatnonzero(samples.info["branch"][firsts] == branch)):
                results = _run(program, [entries[at] for at in own], samples, firsts[own])
                for at, result in zip(own.tolist(), results, strict=True):
                    entries[at] = result
        marks = [entry.get("__valid__") is None or bool(entry["__valid__"]) for entry in entries]
        counts = np.diff(firsts.searchsorted(np.cumsum([0, *sizes]))).tolist()
        return from_samples(entries), firsts, np.logical_or.reduceat(valid, firsts) & marks, counts

    def _entry(self, members: list[Sample], samples: Samples, row: int) -> Sample:
        if (merging := self._mergings[samples.info["branch"][row]]) is None:
            return members[0] | {"__keys__": [members[0]["__key__"]]}
        marks: Sample = {n: members[0][n] for n in ("__key__", "__source__") if n in members[0]}
        marks["__keys__"] = [member["__key__"] for member in members]
        if merging.merge is None:
            names = dict.fromkeys(name for member in members for name in member)
            listed = (name for name in names if name not in marks and name != "__valid__")
            return marks | {name: [member.get(name) for member in members] for name in listed}
        seed_generators(derive("merge", int(samples.info["seed"][row])))
        try:
            if not isinstance(result := merging.merge(members), Mapping):
                raise UsageError(f"it returned {type(result).__name__}, not the pack's dict")
        except Exception as error:
            raise CodeFailed(row, f"merge={describe(merging.merge)}", error) from None
        return {**marks, **result}


def _run(
    program: Sequence[Operation], entries: list[Sample], samples: Samples, rows: np.ndarray
) -> list[Sample]:
    """The stages after pack_sequences. Each pack has the seed of its first sample, hashed again."""
    heads = samples[rows]
    heads.info["seed"] ^= np.uint64(derive("pack"))
    chunk = Chunk(heads, _NO_BYTES, np.empty((0, len(rows)), np.int64), allocate_new)
    values = from_samples(entries)
    try:
        for operation in program:
            values = operation.run(chunk, values)
    except CodeFailed as failed:
        raise CodeFailed(int(rows[failed.row]), failed.stage, failed.error) from None
    except BadSamples as bad:
        at, cause = min(bad.causes.items())
        raise CodeFailed(int(rows[at]), "a stage on its pack", DataError(cause)) from None
    return to_samples(values)
