"""Join rows' features into what their processor, or timm's collator, gives for the batch."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from wdsload.errors import UsageError
from wdsload.ops.chunk_values import Allocate, Values
from wdsload.ops.vision.chains.layouts import NAFLEX
from wdsload.ops.vision.chains.recognise import parts_within
from wdsload.ops.vision.chains.timm_rules import NAFLEX_MODULE
from wdsload.ops.vision.features import UnequalSizes, Unmade, ValuesOnDemand, patchified
from wdsload.ops.vision.processors import CompiledProcessor, leaves
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply

_PATCHIFIED = {"patches", *dict(NAFLEX)}


class FeatureJoiner:
    """Goes by the transforms, so that a batch is the same whether they were compiled or not."""

    def __init__(self, definition: Definition) -> None:
        self._processed: set[str] = set()
        self._lengths: dict[str, int] = {}  # of the values that timm cuts into patches
        lengths: dict[str, int] = {}
        for name, part in _transforms(definition):
            if type(part) is CompiledProcessor:
                self._processed.add(name)
            elif type(part).__module__ == NAFLEX_MODULE:
                for attribute in "max_seq_len", "max_sequence_len":
                    lengths[name] = getattr(part, attribute, lengths.get(name, 0))
                if type(part).__name__ == "Patchify":
                    self._lengths[name] = max(self._lengths.get(name, 0), lengths[name])

    def shown(self, values: Values) -> Values:
        """For code that sees single rows."""
        own = {name: values[name] for name in self._lengths if name in values}
        return values | {name: _shown(rows) for name, rows in own.items() if type(rows) is list}

    def joined(self, batch: Mapping[str, Any], allocate: Allocate) -> dict[str, Any]:
        """Rows that later code made into something else stay as they are."""
        joined = {}
        for name in (name for name in batch if type(batch[name]) is list):
            if name in self._processed:
                joined[name] = _processed(name, batch[name], allocate)
            elif name in self._lengths:
                joined[name] = _sequences(batch[name], self._lengths[name], allocate)
        return joined


def _transforms(definition: Definition) -> Iterator[tuple[str, Any]]:
    for branch in definition.branches:
        for stage in (*branch.stages, *(branch.merging.stages if branch.merging else ())):
            if isinstance(stage, Apply) and stage.names:
                yield from ((stage.names[0], part) for part in parts_within(stage.fn))


def _shown(rows: list[Any]) -> list[Any]:
    return [patchified(row) if type(row) is Unmade else row for row in rows]


def _together(values: Sequence[Any]) -> tuple[Any, list[Any]] | None:
    """The maker and the images of values that are all yet to be made, and in one way."""
    first = values[0]
    if all(type(each) is Unmade and each.maker in (first.maker,) for each in values):
        return first.maker, [image for each in values for image in each.images]
    return None


def _processed(name: str, listed: list[Any], allocate: Allocate) -> Any:
    """A pack holds a list of its samples' features, and a sample may lack them."""
    rows, kind = leaves(listed), sys.modules["transformers.feature_extraction_utils"].BatchFeature
    if not rows or not all(isinstance(row, kind) for row in rows):
        return listed
    rows = [row for row in rows if row] or rows
    held = [row.data.data if type(row.data) is ValuesOnDemand else row.data for row in rows]
    if any(each.keys() != held[0].keys() for each in held):
        return listed
    unmade = {key: found for key in held[0] if (found := _together([each[key] for each in held]))}
    joined: dict[str, Any] = {}
    try:
        if unmade:
            maker, images = next(iter(unmade.values()))
            joined |= maker.make(images, unmade, allocate)
        for key in held[0].keys() - unmade.keys():
            joined[key] = _concatenated([row[key] for row in rows])
    except UnequalSizes:
        raise UsageError(
            f"The processor of {name!r} gives results of different sizes within a batch. Give it "
            "a size with a height and a width, or a crop. If it pads them, let no code read its "
            f"results before batch(), or call it after: batch(...).transform({name!r}, processor)."
        ) from None
    return type(rows[0])({key: joined[key] for key in held[0]})


def _concatenated(parts: list[Any]) -> Any:
    if not isinstance(parts[0], torch.Tensor):
        return [item for part in parts for item in part]
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.shape[1:] for part in parts}) > 1:
        raise UnequalSizes
    return torch.cat(parts)


def _sequences(rows: list[Any], length: int, allocate: Allocate) -> Any:
    """As timm's NaFlexCollator, but no patch is cut off."""
    if found := _together(rows):
        maker, images = found
        maker = replace(maker.padded(length), finish=replace(maker.finish, dtype="float32"))
        if maker.finish == found[0].finish:
            return maker.make(images, _PATCHIFIED, allocate) | {"seq_len": length}
    rows = _shown(rows)
    if not all(type(row) is dict and row.keys() == _PATCHIFIED for row in rows):
        return rows
    length = max(length, *(len(row["patches"]) for row in rows))
    joined = {}
    for key, first in rows[0].items():
        dtype = torch.float32 if key == "patches" else first.dtype
        joined[key] = torch.zeros((len(rows), length, *first.shape[1:]), dtype=dtype, device="cpu")
        for place, row in zip(joined[key], rows, strict=True):
            place[: len(row[key])] = row[key]
    return joined | {"seq_len": length}
