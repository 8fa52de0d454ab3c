"""Turn the values of whole steps into what the user gets: batches, samples or tuples."""

import copy
import time
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsload.common.concatenation import BOUNDARIES, joined_boundaries
from wdsload.errors import StageError, UsageError
from wdsload.ops.branch_program import Seconds
from wdsload.ops.chunk_values import Absent, Allocate, Values, allocate_new, as_list, to_samples
from wdsload.ops.collate import collate, collate_by, only_rows
from wdsload.ops.packs import PackMerger
from wdsload.ops.user_code.calls import KEPT_BY_MAP, call_on, label
from wdsload.ops.user_code.seeding import like_a_worker, seed_generators
from wdsload.ops.vision.feature_batches import FeatureJoiner
from wdsload.plan.hashing import derive
from wdsload.read.samples import BadSamples, CodeFailed, Samples
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, Tokenize, describe

_ORIGINS = "__source__", "__keys__"
_TUPLES = "collate gets dicts, unless to_tuple is followed by batch(..., tuples=True)"


class BatchMaker:
    """Collates, runs the stages that follow `batch`, and picks the values of `to_tuple`."""

    def __init__(self, definition: Definition, has_device: bool) -> None:
        batching = definition.batching
        self._is_batched, self._names = batching is not None, definition.tuple_names
        self._marks_samples = any(b.max_bad_share is not None for b in definition.branches)
        self._marks_samples |= definition.groups is not None
        self._collate = batching.collate if batching else None
        self._stages = batching.stages if batching else ()
        self._fewest_rows = batching.fewest_rows if batching else None
        self._paddings = {
            name: padding
            for branch in definition.branches
            for stage in (*branch.stages, *(branch.merging.stages if branch.merging else ()))
            if isinstance(stage, Tokenize)
            for name, padding in stage.paddings.items()
        }
        self._features = FeatureJoiner(definition)
        is_packed = any(branch.merging for branch in definition.branches)
        self._merger = PackMerger(definition.branches) if is_packed else None
        self._has_code = bool(self._collate or self._stages or self._merger)
        self.on_device: tuple[Apply, ...] = ()  # stages that wait until the images are there
        if has_device and not self._collate and all(map(_is_mixing, self._stages)):
            self.on_device, self._stages = self._stages, ()
        self.has_stages = bool(self._stages)
        self.is_user_code = bool(self._collate) or not all(each.threads for each in self._stages)
        self.is_user_code |= bool(self._merger and self._merger.is_user_code)
        merges_names = any(";" in name for name in self._names or ())
        self.sees_values = bool(self._collate or self._stages or self._merger) or merges_names

    def needed(self, values: Values) -> Values:
        """Only the values that a tuple needs, where nothing else can look at the others."""
        return _only(self._names, values) if self._names and not self._has_code else values

    def make(
        self,
        values: Values,
        samples: Samples,
        sizes: Sequence[int],
        allocate: Allocate,
        seconds: Seconds,
    ) -> list[Any]:
        """The batches of whole steps of these sizes, or the samples of an unbatched pipeline."""
        began = time.perf_counter()
        valid = np.ascontiguousarray(samples.info["valid"])
        is_marked = "__valid__" in values
        if is_marked:  # a map may mark further rows as not valid
            marks = as_list(values["__valid__"])
            valid = valid & np.array(
                [each is Absent or each is None or bool(each) for each in marks]
            )
        if self._merger or self._collate or not self._is_batched:
            values = self._features.shown(values, is_packed=bool(self._merger))
        firsts = np.arange(len(samples))  # each entry's first row
        if self._merger:
            values, firsts, valid, sizes = self._merger.merged(values, samples, valid, sizes)
        if not self._is_batched:
            is_marked = is_marked or self._marks_samples or bool(self._names)
            return to_samples(values | {"__valid__": valid.tolist()} if is_marked else values)
        batches, start = [], 0
        for size in sizes:
            rows, first = slice(start, start + size), int(firsts[start])
            own = values if len(sizes) == 1 else {n: c[rows] for n, c in values.items()}
            if self.is_user_code:
                seed_generators(derive("batch", int(samples.info["seed"][first])))
            batches.append(self._batch(own, torch.from_numpy(valid[rows]), first, allocate))
            if self.on_device and batches[-1]:
                batches[-1]["__seed__"] = derive("batch", int(samples.info["seed"][first]))
            start += size
        seconds["user" if self.is_user_code else "decode"] += time.perf_counter() - began
        return batches

    def _batch(self, values: Values, valid: torch.Tensor, row: int, allocate: Allocate) -> Any:
        if self._fewest_rows is not None and not valid.all():
            if not (kept := valid.nonzero()[:, 0].tolist() or [*range(self._fewest_rows)]):
                return {}
            values, valid = only_rows(values, kept), valid[kept]
        marks = {"__key__": values["__key__"], "__valid__": valid}
        marks |= {name: as_list(values[name]) for name in _ORIGINS if name in values}
        if "__bucket__" in values:
            marks["__bucket__"] = as_list(values["__bucket__"])[0]
        if self._collate is None:
            if self._merger and self._merger.has_boundaries(values):
                marks[BOUNDARIES] = joined_boundaries(as_list(values[BOUNDARIES]))
                values = {name: own for name, own in values.items() if name != BOUNDARIES}
            batch: Any = collate(values, self._paddings, allocate) | marks
            batch |= self._features.joined(batch, allocate)
        stage = f"collate={describe(self._collate)}" + (f" ({_TUPLES})" if self._names else "")
        try:
            if self._collate is not None:
                samples = to_samples(values | {"__valid__": valid.tolist()})
                batch = _marked(collate_by(self._collate, samples, allocate), marks)
            for call in self._stages:
                stage = f"{label(call)} on the batch"
                if call.names is None:
                    if isinstance(batch, Mapping):  # an earlier stage may have changed them
                        marks |= {name: batch[name] for name in KEPT_BY_MAP if name in batch}
                    batch = _marked(call.fn(batch), marks)
                else:
                    _call_on_batch(call, batch)
        except Exception as error:
            raise CodeFailed(row, stage, error) from None
        return batch

    def _mix(self, batch: dict[str, Any]) -> None:
        with like_a_worker():
            seed_generators(batch.pop("__seed__"))
            for call in self.on_device:
                try:
                    _call_on_batch(call, batch)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:
                    raise StageError(
                        f"The batch that starts with {batch['__key__'][0]!r}: {label(call)} raised "
                        f"{type(error).__name__}: {error}"
                    ) from error

    def presented(self, result: Any) -> Any:
        """A sample or batch as the user asked for it. Runs in the caller's thread."""
        if type(result) is dict and not result:  # a step with no valid row
            return result
        if self.on_device:
            self._mix(result)
        if self._names is None:
            return result
        if not isinstance(result, Mapping):
            hint = f" It picks from what collate returns; {_TUPLES}." if self._collate else ""
            raise UsageError(f"to_tuple needs a dict, but was given {type(result).__name__}.{hint}")
        found = []
        for name in self._names:
            present = [each for each in (name, *name.split(";")) if each in result]
            if not present:
                raise UsageError(f"to_tuple wants {name!r}, but there is only {sorted(result)}.")
            own = [result[each] for each in dict.fromkeys(present)]
            is_merged = self._is_batched and name not in result and len(own) > 1
            found.append(_first_present(name, own, result) if is_merged else own[0])
        return tuple(found)


def _is_mixing(call: Apply) -> bool:
    """Whether it is a MixUp or CutMix of torchvision or timm, which work on any device."""

    def is_mixer(fn: object) -> bool:
        if type(fn) in (v2.RandomChoice, v2.RandomApply, v2.Compose):
            return all(map(is_mixer, fn.transforms))  # type: ignore[attr-defined]
        is_timms = (type(fn).__module__, type(fn).__name__) == ("timm.data.mixup", "Mixup")
        return is_timms or type(fn) in (v2.MixUp, v2.CutMix)

    return len(call.names or ()) > 1 and is_mixer(call.fn)


def _call_on_batch(call: Apply, batch: Any) -> None:
    """torchvision's mixers take five axes only of a value that says it is a video."""
    for name in call.names or () if _is_mixing(call) else ():
        if type(batch[name]) is torch.Tensor and batch[name].ndim == 5:
            batch[name] = tv_tensors.Video(batch[name])
    call_on(call.fn, call.names or (), batch)


def _marked(batch: Any, marks: Mapping[str, Any]) -> Any:
    """A mapping keeps its class if it can take more keys, as Hugging Face's BatchFeature can."""
    if not isinstance(batch, Mapping):
        return batch
    if type(batch) is dict or not isinstance(batch, MutableMapping):
        return {**marks, **batch}
    marked = copy.copy(batch)
    for name in (name for name in marks if name not in batch):
        marked[name] = marks[name]
    return marked


def _first_present(name: str, values: list[Any], batch: Mapping[str, Any]) -> Any:
    """For "a;b" of a finished batch, whose lists have None where a sample lacks that value."""
    if not isinstance(values[0], list) or all(value is not None for value in values[0]):
        return values[0]
    rows = zip(*values, strict=True)
    merged = [next((value for value in row if value is not None), None) for row in rows]
    keys = batch.get("__key__", ["?"] * len(merged))
    return collate({name: merged, "__key__": keys}, {}, allocate_new)[name]


def _only(names: Sequence[str], values: Values) -> Values:
    """ "a;b" is, in each sample, the first that is present."""
    kept: Values = {name: values[name] for name in ("__key__", "__valid__") if name in values}
    for name in names:
        if name == "__valid__":
            continue
        present = [values[each] for each in name.split(";") if each in values]
        if not present:
            cause = f"it has no {name!r} for to_tuple, only {sorted(values)}"
            raise BadSamples(dict.fromkeys(range(len(as_list(kept["__key__"]))), cause))
        series = present[0]
        if isinstance(series, list):
            rows = zip(*map(as_list, present), strict=True)
            series = [next((each for each in row if each is not Absent), Absent) for row in rows]
            if lacking := [row for row, value in enumerate(series) if value is Absent]:
                raise BadSamples(dict.fromkeys(lacking, f"it has no {name!r} for to_tuple"))
        kept[name] = series
    return kept
