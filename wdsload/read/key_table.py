"""`pipeline["key"]` and `"key" in pipeline`: from a key to a position."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wdsload.dataset.dataset import Dataset
from wdsload.errors import UsageError
from wdsload.format.index import encode_name
from wdsload.read.feed import RankShare
from wdsload.read.keys import Name, StoredSample, endings, search, shown, why_missing
from wdsload.read.planning import plan_for
from wdsload.spec.definition import Definition

_ENTRIES_AT_ONCE = 2**16


class _MissingKey(UsageError, KeyError):
    def __str__(self) -> str:
        return self.problem  # KeyError would quote it


class KeyTable:
    """The sorted keys of a pipeline's samples in epoch 0, each with its first position.

    A sample takes the bytes of the longest key, and up to 8 more in data of under 2**32 entries.
    """

    def __init__(self, definition: Definition) -> None:
        self._datasets = [branch.indexed("Finding a key") for branch in definition.branches]
        self._starts = np.cumsum([0, *(dataset.count for dataset in self._datasets)])
        resolved = (definition.selection.resolve(entries, 0) for entries in _order(definition))
        numbers, positions = _firsts(self._starts[each.branch] + each.number for each in resolved)
        parts = np.split(numbers, numbers.searchsorted(self._starts[1:-1]))
        owners = zip(self._datasets, parts, self._starts, strict=False)
        found = (each for dataset, own, start in owners for each in _keys(dataset, own - start))
        keys = np.concatenate([np.zeros(0, "S1"), *found])
        by_key = keys.argsort(kind="stable")
        self._keys = keys[by_key]
        self._numbers, self._positions = _narrow(numbers)[by_key], _narrow(positions)[by_key]

    def has(self, name: Name) -> bool:
        return bool(self._places(*name))

    def position(self, name: Name) -> int:
        if not (places := self._places(*name)):
            raise self._missing(*name)
        if len(places) > 1:
            first = self._sample(places[0])
            for other in map(self._sample, places[1:]):
                if other.identity != first.identity:
                    raise _shared(name, first, other)
        return min(map(self._positions.item, places))

    def _places(self, shard: str | None, key: bytes) -> Sequence[int]:
        keys = self._keys
        # For a longer key, numpy would widen the whole array.
        start = stop = int(keys.searchsorted(key)) if len(key) <= keys.itemsize else len(keys)
        while stop < len(keys) and keys.item(stop) == key:
            stop += 1
        if shard is None:
            return range(start, stop)
        return [at for at in range(start, stop) if shard in endings(self._sample(at).shard_name)]

    def _sample(self, place: int) -> StoredSample:
        number = self._numbers.item(place)
        branch = int(self._starts.searchsorted(number, "right")) - 1
        dataset, number = self._datasets[branch], number - int(self._starts[branch])
        shard = int(dataset.starts.searchsorted(number, "right")) - 1
        return StoredSample(dataset, shard, number - int(dataset.starts[shard]))

    def _missing(self, shard: str | None, key: bytes) -> KeyError:
        hints = [why_missing(shard, self._datasets)]
        if shard is not None and self.has((None, encode_name(shard))):
            hints = ["A pair is a shard and a key. Look several keys up one by one."]
        elif b"/" in key or b"." in key:
            hints.append("For the sample of a packed file, take where(\"path = 'a/b.jpg'\")[0].")
        if len(self._keys):
            hints.append(f"Its keys look like {shown(None, self._keys.item(0))}.")
        return _MissingKey(f"This pipeline has no sample {shown(shard, key)}. {' '.join(hints)}")


def _joining_call(definition: Definition) -> str | None:
    """The call after which a position is no longer one sample of an epoch."""
    calls = {
        "blend": definition.blend,
        "pack_sequences": definition.packs,
        "together": definition.groups,
        "batch or bucket": definition.batching,
    }
    return next((call for call, is_made in calls.items() if is_made), None)


def check_gives_samples(definition: Definition) -> None:
    if call := _joining_call(definition):
        raise UsageError(f"A key names one sample. Look it up in the pipeline from before {call}.")


def _shared(name: Name, one: StoredSample, other: StoredSample) -> UsageError:
    if one.shard_name == other.shard_name:
        return UsageError(
            f"{shown(*name)} fits several samples in {one.shard_name}. Find the row that you mean "
            'in pipeline.table("shard", "key"), and take pipeline.select([row])[0].'
        )
    return UsageError(
        f"{shown(*name)} fits several samples: one in {one.shard_name}, another in "
        f"{other.shard_name}. Give it with its shard, as in "
        f"pipeline[{shown(one.shard_name, name[1])[1:-1]}]."
    )


def _order(definition: Definition) -> Iterator[np.ndarray]:
    """The entries, in parts: as indexing gives them, if it gives samples."""
    if definition.shuffle and not _joining_call(definition):
        plan = plan_for(definition, RankShare(definition.global_sizes(1), is_padded=False))
        return (steps.entries for steps in plan.windows(plan.start, _ENTRIES_AT_ONCE, None))
    count, most = definition.selection.count, _ENTRIES_AT_ONCE
    return (np.arange(first, min(first + most, count)) for first in range(0, count, most))


def _firsts(parts: Iterable[np.ndarray]) -> np.ndarray:
    """[2, N]: the distinct numbers, ascending, and where each first comes.

    Repeats are dropped on the way, so that they take no memory.
    """

    def distinct() -> np.ndarray:
        pairs = np.concatenate(held, axis=1)
        return pairs.take(np.unique(pairs[0], return_index=True)[1], axis=1)

    held, seen, tidied_at = [np.zeros((2, 0), np.int64)], 0, 0
    for numbers in parts:
        held.append(np.stack([numbers, np.arange(seen, seen := seen + len(numbers))]))
        if seen - tidied_at > 2 * held[0].shape[1] + 2**20:
            held, tidied_at = [distinct()], seen
    return distinct()


def _keys(dataset: Dataset, numbers: np.ndarray) -> list[np.ndarray]:
    """Of these ascending samples, by shard. No other shard's index is read."""
    cuts = numbers.searchsorted(dataset.starts)

    def chosen(shard: int, keys: np.ndarray) -> np.ndarray:
        return keys[numbers[cuts[shard] : cuts[shard + 1]] - dataset.starts[shard]]

    return search(dataset, np.flatnonzero(np.diff(cuts)).tolist(), chosen)


def _narrow(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))
