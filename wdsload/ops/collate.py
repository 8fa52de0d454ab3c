"""Join a step's values into a batch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

from wdsload.errors import UsageError
from wdsload.ops.chunk_values import (
    Absent,
    Allocate,
    Ragged,
    Series,
    Stacked,
    Values,
    as_array,
    as_list,
    stacked,
)
from wdsload.spec.stages import Padding

_FEWEST_TO_STACK = 2048  # values in a tensor; torch stacks smaller ones sooner


def join(parts: Sequence[Values], whole: Mapping[str, np.ndarray]) -> Values:
    """Join consecutive chunks. `whole` has the arrays that chunks were written into."""
    joined: Values = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces: list[Any] = [part.get(name) or [Absent] * _length(part) for part in parts]
        if all(isinstance(piece, Ragged) for piece in pieces):
            joined[name] = Ragged([ids for piece in pieces for ids in piece.lists])
        elif not all(isinstance(piece, Stacked) for piece in pieces):
            joined[name] = [value for piece in pieces for value in as_list(piece)]
        elif name in whole and all(np.may_share_memory(p.array, whole[name]) for p in pieces):
            joined[name] = Stacked(whole[name], pieces[0].kind)
        elif len({(piece.array.shape[1:], piece.array.dtype) for piece in pieces}) == 1:
            joined[name] = Stacked(np.concatenate([p.array for p in pieces]), pieces[0].kind)
        else:
            joined[name] = [value for piece in pieces for value in as_list(piece)]
    return joined


def only_rows(values: Values, rows: Sequence[int]) -> Values:
    return join([{name: c[row : row + 1] for name, c in values.items()} for row in rows], {})


def _length(values: Values) -> int:
    return len(as_list(values["__key__"]))


def collate(values: Values, paddings: Mapping[str, Padding], allocate: Allocate) -> dict[str, Any]:
    """Arrays, tensors and numbers become tensors, tokens are padded, and the rest are lists."""
    batch: dict[str, Any] = {}
    for name, series in values.items():
        if isinstance(series, Stacked):
            batch[name] = series.tensor()
        elif name == "__key__":
            batch[name] = series
        elif isinstance(series, list) and all(value is Absent for value in series):
            continue  # only another step of the bundle has it
        elif name in paddings and all(map(_is_ids, _sequences(series))):
            lists = [ids if isinstance(ids, list) else ids.tolist() for ids in _sequences(series)]
            width = paddings[name].width(max(map(len, lists)))
            batch[name] = torch.from_numpy(padded(lists, paddings[name], width))
        else:
            batch[name] = _collated(name, as_list(series), as_list(values["__key__"]), allocate)
    return batch


def collate_by(fn: Callable[[Any], Any], samples: list[Any], allocate: Allocate) -> Any:
    """`fn(samples)`. torch's own function stacks into our memory, as it would a DataLoader's."""
    kinds: Any = torch_collate.default_collate_fn_map
    stack = torch_collate.collate_tensor_fn
    if fn is not torch_collate.default_collate or kinds.get(torch.Tensor) is not stack:
        return fn(samples)

    def stack_here(tensors: Sequence[Any], **options: Any) -> Any:
        if {*map(type, tensors)} == {torch.Tensor} and tensors[0].numel() >= _FEWEST_TO_STACK:
            alike = stacked("", [*tensors], allocate)
            if isinstance(alike, Stacked):
                return alike.tensor()
        return stack(tensors, **options)

    return torch_collate.collate(samples, collate_fn_map=kinds | {torch.Tensor: stack_here})


def _sequences(series: Series) -> list[Any]:
    return series.lists if isinstance(series, Ragged) else as_list(series)


def _is_ids(value: Any) -> bool:
    if (array := as_array(value)) is not None:
        return array.ndim == 1 and array.dtype.kind in "iu"
    return isinstance(value, list) and all(isinstance(each, int) for each in value[:1])


def padded(lists: list[list[int]], padding: Padding, width: int) -> np.ndarray:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    rows = np.full((len(lists), width), padding.value, np.int64)
    is_real = np.arange(width)[:: -1 if padding.is_left else 1] < lengths[:, None]
    rows[is_real] = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
    return rows


def _collated(name: str, series: list[Any], keys: list[str], allocate: Allocate) -> Any:
    kinds = set(map(type, series))
    if type in kinds:
        return [None if value is Absent else value for value in series]
    if all(issubclass(kind, int | float | np.number | np.bool_) for kind in kinds):
        numbers = np.array(series)
        # Ints past 64 bits would be rounded to floats.
        is_exact = numbers.dtype.kind in ("bi" if kinds == {int} else "biufc")
        return torch.from_numpy(numbers) if is_exact else series
    if not all(issubclass(kind, np.ndarray | torch.Tensor) for kind in kinds):
        return series
    if any(isinstance(value, np.ndarray) and value.dtype.kind not in "biufc" for value in series):
        return series
    for key, value in zip(keys, series, strict=True):
        if tuple(value.shape) != tuple(series[0].shape):
            raise UsageError(
                f"{name!r} differs in size within a batch: sample {keys[0]!r} has shape "
                f"{list(series[0].shape)}, but {key!r} has {list(value.shape)}. Resize or crop to "
                "one size in transform(), group equal sizes with bucket(), or pass "
                "batch(collate=...). Tokens are padded under the name in tokenize(into=...). "
                "Sounds agree with decoders.audio(rate, mono=True, seconds=...)."
            )
    if isinstance(alike := stacked(name, series, allocate), Stacked):
        return torch.from_numpy(alike.array)
    return torch.stack(
        [torch.tensor(each.copy()) if isinstance(each, np.ndarray) else each for each in series]
    )
