"""Merge the samples of each pack or group into one entry, and run the stages that follow on it."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from wdsload.common.concatenation import BOUNDARIES, Concatenation, Sample, listed
from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import Absent, Values, allocate_new, as_list, from_samples, to_samples
from wdsload.ops.operation import Chunk, Operation
from wdsload.ops.pack_lengths import check_none_lost, part_of, within_limit
from wdsload.ops.stage_routes import StageRoutes
from wdsload.ops.user_code.seeding import seed_generators
from wdsload.plan.hashing import derive, scramble
from wdsload.read.samples import BadSamples, CodeFailed, Samples
from wdsload.spec.definition import Branch, Merging
from wdsload.spec.stages import describe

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
        merges = [each.merge for each in self._mergings if each and each.merge]
        self._concatenates = any(isinstance(each, Concatenation) for each in merges)
        self.is_user_code = not all(isinstance(each, Concatenation) for each in merges) or any(
            each.is_user_code for program in self._programs.values() for each in program
        )

    def has_boundaries(self, values: Values) -> bool:
        """Whether each of these entries has the boundaries that `concatenate` gave it."""
        rows = as_list(values.get(BOUNDARIES, [Absent]))
        return self._concatenates and all(isinstance(row, torch.Tensor) for row in rows)

    def merged(
        self, values: Values, samples: Samples, valid: np.ndarray, sizes: Sequence[int]
    ) -> tuple[Values, np.ndarray, np.ndarray, list[int]]:
        """The entries' values, their first rows, which are valid, and how many each step has."""
        firsts = np.flatnonzero(~samples.info["continues"])
        rows, is_valid = to_samples(values), valid.tolist()
        entries, staged, parts = [], [], samples.info["part"]
        branches = samples.info["branch"].tolist()
        for first, stop in itertools.pairwise([*firsts.tolist(), len(rows)]):
            merging, own = self._mergings[branches[first]], range(first, stop)
            if merging is None:
                entries.append(rows[first] | {"__keys__": [rows[first]["__key__"]]})
            elif merging.is_group:
                group = [rows[row] | {"__valid__": is_valid[row]} for row in own]
                entries.append(_merged_group(group, merging, samples, first))
            elif kept := [row for row in own if is_valid[row]]:
                pack, members = _merged_pack(rows, kept, merging, samples, first)
                if merging.stages and not isinstance(merging.merge, Concatenation):
                    staged.append((len(entries), members, merging, kept))
                entries.append(pack)
            else:
                stand_in = within_limit(rows[first], merging)
                entries.append(_merged([stand_in], merging, samples, first))
        self._run_stages(entries, samples, firsts)
        for at, members, merging, kept in staged:
            check_none_lost(members, entries[at], merging, kept, parts)
        marks = [entry.get("__valid__") is None or bool(entry["__valid__"]) for entry in entries]
        counts = np.diff(firsts.searchsorted(np.cumsum([0, *sizes]))).tolist()
        return from_samples(entries), firsts, np.logical_or.reduceat(valid, firsts) & marks, counts

    def _run_stages(self, entries: list[Sample], samples: Samples, firsts: np.ndarray) -> None:
        for branch, program in self._programs.items():
            if len(own := np.flatnonzero(samples.info["branch"][firsts] == branch)):
                results = _run(program, [entries[at] for at in own], samples, firsts[own])
                for at, result in zip(own.tolist(), results, strict=True):
                    entries[at] = result


def _merged_group(group: list[Sample], merging: Merging, samples: Samples, row: int) -> Sample:
    """`merge` gets all its samples, and those that are not valid come last."""
    keys = [member["__key__"] for member in group if member["__valid__"]]
    group.sort(key=lambda member: not member["__valid__"])
    is_whole, entry = len(keys) == len(group), _merged(group, merging, samples, row)
    # What merge passed on of its samples' marks must not drop those that are valid.
    if not is_whole or np.ndim(entry.get("__valid__", True)):
        entry.pop("__valid__", None)
    return entry | {"__keys__": keys}


def _merged_pack(
    rows: list[Sample], kept: list[int], merging: Merging, samples: Samples, row: int
) -> tuple[Sample, list[Sample]]:
    """The pack of the `kept` rows, and what it has of each."""
    members, parts = [rows[at] for at in kept], samples.info["part"]
    is_ready_made = isinstance(merging.merge, Concatenation)
    if merging.cuts or is_ready_made:
        members = [part_of(rows[at], parts[at].tolist(), merging, at) for at in kept]
    pack = _merged(members, merging, samples, row)
    if merging.merge and not is_ready_made:
        check_none_lost(members, pack, merging, kept, parts)
    return pack, members


def _merged(members: list[Sample], merging: Merging, samples: Samples, row: int) -> Sample:
    marks: Sample = {n: members[0][n] for n in ("__key__", "__source__") if n in members[0]}
    marks["__keys__"] = [member["__key__"] for member in members]
    if (merge := merging.merge) is None:
        return marks | listed(members)
    try:
        if isinstance(merge, Concatenation):
            return marks | merge(members, int(merging.limit))
        seed = _seeds(samples[row : row + 1])[0] if merging.cuts else samples.info["seed"][row]
        seed_generators(derive("merge", int(seed)))
        if not isinstance(result := merge(members), Mapping):
            raise UsageError(f"it returned {type(result).__name__}, not a dict")
    except Exception as error:
        raise CodeFailed(row, f"merge={describe(merge)}", error) from None
    return {**marks, **result}


def _seeds(heads: Samples) -> np.ndarray:
    """The packs that one long sample begins have a seed each."""
    seeds, starts = heads.info["seed"], heads.info["part"][:, 0].astype(np.int64)
    return np.where(starts > 0, seeds ^ scramble(starts, 0), seeds)


def _run(
    program: Sequence[Operation], entries: list[Sample], samples: Samples, rows: np.ndarray
) -> list[Sample]:
    """The stages after the merge. Each entry has the seed of its first sample, hashed again."""
    heads = samples[rows]
    heads.info["seed"] = _seeds(heads) ^ np.uint64(derive("pack"))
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
