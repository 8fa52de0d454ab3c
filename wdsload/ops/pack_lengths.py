"""Hold samples to the lengths by which they were packed, so that no token is lost unseen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wdsload.common.concatenation import Concatenation, Sample
from wdsload.errors import DataError, UsageError
from wdsload.ops.chunk_values import as_array
from wdsload.read.samples import CodeFailed
from wdsload.spec.definition import Merging

Part = Sequence[int]  # its start and stop, and the length in the column
_ARRAYS, _SEQUENCES = (np.ndarray, torch.Tensor), (list, tuple, str, bytes)
_TOKENS = (*_ARRAYS, list)
_ADVICE = "Count the lengths with define, as the stages make them, special tokens included."


def part_of(sample: Sample, part: Part, merging: Merging, row: int) -> Sample:
    """What its pack has of a sample. `row` is the sample's in its chunk."""
    start, stop, length = part
    is_cut = stop - start < length
    if isinstance(merging.merge, Concatenation):
        names = merging.merge.names
        for name in names:
            if (real := _length(sample.get(name))) != length:
                raise _mismatch(sample, name, real, length, merging, row)
    elif is_cut:
        lengths = {n: _length(value) for n, value in sample.items() if not n.startswith("__")}
        names = [name for name, real in lengths.items() if real == length]
        # A text that happens to be that long does not vouch for the tokens beside it.
        arrays = [n for n, real in lengths.items() if real is not None and _is_array(sample[n])]
        if not names or (arrays and all(isinstance(sample[name], str | bytes) for name in names)):
            name = (arrays or [n for n, real in lengths.items() if real is not None] or [""])[0]
            raise _mismatch(sample, name, lengths.get(name), length, merging, row)
    if not is_cut:
        return sample
    sliced = {name: _sliced(sample[name], start, stop) for name in names}
    for name in names:  # those that tokenize made
        count = "lengths" if name == "tokens" else f"{name}_lengths"
        if type(sample.get(count)) is int and sample[count] == length:
            sliced[count] = stop - start
    return sample | sliced


def within_limit(sample: Sample, merging: Merging) -> Sample:
    """For a pack that is not valid, whose one sample is a stand-in of any length."""
    names: Sequence[str] = ()
    if isinstance(merging.merge, Concatenation):
        names = merging.merge.names
    elif merging.cuts:
        names = [name for name in sample if not name.startswith("__")]
        longest = max((_length(sample[n]) or 0 for n in names if _is_array(sample[n])), default=0)
        names = [name for name in names if not longest or _length(sample[name]) == longest]
    limit = int(merging.limit)
    return sample | {n: sample[n][:limit] for n in names if (_length(sample.get(n)) or 0) > limit}


def check_none_lost(
    members: list[Sample], pack: Sample, merging: Merging, rows: list[int], parts: np.ndarray
) -> None:
    """Refuse a pack past its limit that the user's code has joined and then cut short.

    Passing the limit alone proves nothing: the column may count seconds, or the limit leave room.
    """
    for name, first in members[0].items():
        if not isinstance(first, _TOKENS) or name.startswith("__"):
            continue
        try:
            lengths = [len(member[name]) for member in members]
        except (KeyError, TypeError):
            continue
        if (total := sum(lengths)) <= merging.limit:
            continue
        arrays = [own for member in members if (own := _numbers(member.get(name))) is not None]
        if len(arrays) < len(members) or (joined := np.concatenate(arrays)).max() <= 1:
            continue  # a mask would match by chance
        kept = [each for each in map(_numbers, pack.values()) if each is not None]
        kept = [each for each in kept if len(each) >= merging.limit - 1]
        heads = [each for each in kept if np.array_equal(each[:total], joined[: len(each)])]
        tails = [each for each in kept if np.array_equal(each, joined[-len(each) :])]
        longest = max(map(len, heads + tails), default=total)
        is_shifted = bool(heads and tails) or len(members) == 1  # inputs and targets, one apart
        if longest < total - is_shifted and longest < 2 * merging.limit:
            surplus = [n - parts[r][1] + parts[r][0] for n, r in zip(lengths, rows, strict=True)]
            row, real = rows[at := int(np.argmax(surplus))], lengths[at]
            cause = (
                f"its pack has {total:,} of {name!r}, more than the limit of {merging.limit:,.10g}"
                f", and only {longest:,} were kept. This sample has {real:,}, but "
                f"{merging.column!r} is {parts[row][2]:,}. {_ADVICE}"
            )
            raise CodeFailed(row, "pack_sequences", DataError(cause))


def _mismatch(
    sample: Sample, name: str, real: int | None, length: int, merging: Merging, row: int
) -> CodeFailed:
    error: Exception
    if real is None and sample.get(name) is not None:
        kind = type(sample[name]).__name__
        error = UsageError(f"{name!r} is a {kind}, not a sequence. Leave it out of concatenate.")
    elif real is None:
        has = sorted(each for each in sample if not each.startswith("__"))
        wanted = f"{name!r} as a sequence" if name else "a sequence to cut"
        error = UsageError(f"it needs {wanted}, but the sample has {has}. Make that before it.")
    else:
        error = DataError(
            f"{name!r} has length {real:,}, but {merging.column!r} is {length:,}. {_ADVICE}"
        )
    return CodeFailed(row, "pack_sequences", error)


def _length(value: Any) -> int | None:
    if isinstance(value, _ARRAYS):
        return value.shape[0] if value.ndim else None
    return len(value) if isinstance(value, _SEQUENCES) else None


def _is_array(value: Any) -> bool:
    return isinstance(value, _ARRAYS)


def _sliced(value: Any, start: int, stop: int) -> Any:
    """A view would keep, and send between processes, all of a long sample."""
    part = value[start:stop]
    return part.clone() if isinstance(part, torch.Tensor) else part


def _numbers(value: Any) -> np.ndarray | None:
    """As a flat array of whole numbers, if it is one."""
    is_list = isinstance(value, list) and all(type(each) is int for each in value)
    array = np.array(value) if is_list else as_array(value)
    if array is None or array.ndim != 1:
        return None
    return array if array.dtype.kind in "iu" or not len(array) else None
