"""A chunk's values, a series for each name, so that most stages need no Python per sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import DTypeLike
from torchvision import tv_tensors

# (name, shape, dtype) -> memory for a series; where it can be, that is the batch itself.
Allocate = Callable[[str, tuple[int, ...], DTypeLike], np.ndarray]
# numpy has no bfloat16, so such an array holds the bits as uint16.
Kind = Literal["number", "array", "tensor", "bfloat16", "mask", "video"]


def allocate_new(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    return np.empty(shape, dtype)


class Absent:
    """Stands in a series for a sample that lacks that value."""


@dataclass(slots=True)
class Stacked:
    """Values of one shape. `kind` is what a single one looks like to user code."""

    array: np.ndarray
    kind: Kind

    def tensor(self) -> torch.Tensor:
        whole = torch.from_numpy(self.array)
        return whole.view(torch.bfloat16) if self.kind == "bfloat16" else whole

    def __getitem__(self, rows: slice) -> "Stacked":
        return Stacked(self.array[rows], self.kind)


@dataclass(slots=True)
class Ragged:
    """Lists of ints, which user code sees as tensors."""

    lists: list[list[int]]

    def __getitem__(self, rows: slice) -> "Ragged":
        return Ragged(self.lists[rows])


Series = list[Any] | Stacked | Ragged
Values = dict[str, Series]


def as_list(series: Series) -> list[Any]:
    if isinstance(series, list):
        return series
    if isinstance(series, Ragged):
        return [torch.tensor(ids, dtype=torch.int64) for ids in series.lists]
    if series.kind == "number":
        return series.array.tolist()
    rows = [series.array[row, ...] for row in range(len(series.array))]
    if series.kind == "array":
        return rows
    tensors = [Stacked(row, series.kind).tensor() for row in rows]
    marked = {"mask": tv_tensors.Mask, "video": tv_tensors.Video}.get(series.kind)
    return [*map(marked, tensors)] if marked else tensors


def to_samples(values: Values) -> list[dict[str, Any]]:
    rows = zip(*map(as_list, values.values()), strict=True)
    return [
        {name: value for name, value in zip(values, row, strict=True) if value is not Absent}
        for row in rows
    ]


def from_samples(samples: Sequence[dict[str, Any]]) -> Values:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [sample.get(name, Absent) for sample in samples] for name in names}


def as_array(value: Any) -> np.ndarray | None:
    """The value's memory as a numeric array, if it has such a form."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or part of a graph
            return None
    return None


def stacked(name: str, series: Series, allocate: Allocate) -> Series:
    """The series as one array, if it holds arrays or tensors that are all alike."""
    if not isinstance(series, list) or (first := as_array(series[0])) is None:
        return series
    arrays = []
    for array in map(as_array, series):
        if array is None or array.shape != first.shape or array.dtype != first.dtype:
            return series
        arrays.append(array)
    out = allocate(name, (len(arrays), *first.shape), first.dtype.newbyteorder("="))
    np.stack(arrays, out=out)
    return Stacked(out, "array" if isinstance(series[0], np.ndarray) else "tensor")
