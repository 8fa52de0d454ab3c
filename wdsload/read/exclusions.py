"""`load(exclude=)`: find the samples that keys name, and keep requests clear of their bytes."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wdsload.dataset.dataset import Dataset
from wdsload.errors import UsageError
from wdsload.plan.hashing import derive
from wdsload.plan.selection import digest
from wdsload.read.keys import Key, Name, StoredSample, endings, name_of, search, shown, why_missing
from wdsload.spec.definition import Definition

Keys = Iterable[Key]
_Named = dict[str | None, set[bytes]]  # keys, by the shard that they came with
_FORMS = "exclude takes a list of keys, of (shard, key) pairs, or of dicts with 'shard' and 'key'"
_used_up: dict[int, object] = {}  # iterators by id, held since few take a weak reference


class _Match(NamedTuple):
    given: Name
    sample: StoredSample

    @property
    def identity(self) -> tuple[object, ...]:
        """A shard and a key name all its samples of that key."""
        return self.sample.identity if self.given[0] is None else self.sample.identity[:1]


def excluding(definitions: Sequence[Definition], keys: Keys | None) -> list[Definition]:
    """The definitions without these samples. Each key must be in the data of one of them."""
    if keys is None or not (named := _parsed(keys)):
        return list(definitions)
    branches = [branch for definition in definitions for branch in definition.branches]
    datasets = dict.fromkeys(branch.indexed("exclude=") for branch in branches)
    matches = [match for dataset in datasets for match in _matches(dataset, named)]
    _check(named, matches, datasets)
    numbers = defaultdict(list)  # by content, since one dataset may be open twice
    for _, (dataset, shard, row) in matches:
        numbers[dataset.fingerprint].append(dataset.starts[shard] + row)
    found = {each: np.unique(np.array(numbers[each.fingerprint], np.int64)) for each in datasets}
    changed = []
    for definition in definitions:
        own = tuple(found[branch.indexed()] for branch in definition.branches)
        changed.append(replace(definition, excluded=own if any(map(len, own)) else ()))
    return changed


def _parsed(keys: Keys) -> _Named:
    named: _Named = defaultdict(set)
    for item in _items(keys):
        if (name := name_of(item)) is None:
            raise UsageError(f"{_FORMS}, all as text, but one item is {item!r:.200}.")
        named[name[0]].add(name[1])
    return dict(named)


def _items(keys: Any) -> list[Any]:
    if isinstance(keys, os.PathLike):
        raise UsageError(
            f"{_FORMS}, not a path. If the file has a key on each line, pass "
            "path.read_text().splitlines()."
        )
    if isinstance(keys, str | bytes | Mapping) or not isinstance(keys, Iterable):
        one = '{"shard": shard, "key": key}' if isinstance(keys, Mapping) else "key"
        raise UsageError(f"{_FORMS}, not a {type(keys).__name__}. For one sample, write [{one}].")
    items = list(keys.to_pylist() if hasattr(keys, "to_pylist") else keys)
    if not items and id(keys) in _used_up:
        raise UsageError(
            "exclude is an iterator that an earlier call has used up, so it would exclude nothing. "
            "Make a list of it before its first use, and pass that list each time."
        )
    if items and isinstance(keys, Iterator):
        _used_up[id(keys)] = keys
    return items


def _matches(dataset: Dataset, named: _Named) -> list[_Match]:
    """Only a key without its shard makes this read every index."""
    has_shards = named.keys() != {None}

    def names_of(shard: int) -> list[str | None]:
        own = endings(dataset.shard_name(shard)) if has_shards else ()
        return [name for name in (None, *own) if name in named]

    def in_shard(shard: int, stored: np.ndarray) -> list[_Match]:
        keys = stored.tolist()
        return [
            _Match((name, key), StoredSample(dataset, shard, row))
            for name in names_of(shard)
            if not (wanted := named[name]).isdisjoint(keys)
            for row, key in enumerate(keys)
            if key in wanted
        ]

    parts = search(dataset, [*filter(names_of, range(dataset.shard_count))], in_shard)
    return [match for part in parts for match in part]


def _check(named: _Named, matches: list[_Match], datasets: Iterable[Dataset]) -> None:
    firsts: dict[Name, _Match] = {}
    for match in matches:
        first = firsts.setdefault(match.given, match)
        if first is not match and first.identity != match.identity:
            one, other = first.sample.shard_name, match.sample.shard_name
            raise UsageError(
                f"exclude names {shown(*match.given)}, which fits several samples: one in {one}, "
                f"another in {other}. Give each that you mean with its shard, as in "
                f"exclude=[{shown(one, match.given[1])}]."
            )
    given = ((shard, key) for shard, keys in named.items() for key in keys)
    if missing := {shown(*each): each[0] for each in given if each not in firsts}:
        first_few = sorted(missing)[:5]
        raise UsageError(
            f"exclude names {len(missing):,} sample(s) that the data does not have: "
            f"{', '.join(first_few)}{', ...' * (len(missing) > 5)}. "
            f"{why_missing(missing[first_few[0]], datasets)} If the list also covers other data, "
            'keep the items whose key is in set(data.table("key")["key"].to_pylist()).'
        )


def describe_excluded(definition: Definition) -> str:
    """The same however the samples were named, and wherever the data lies."""
    if not definition.excluded:
        return "nothing"
    pairs = zip(definition.branches, definition.excluded, strict=True)
    count = sum({branch.dataset.fingerprint: len(numbers) for branch, numbers in pairs}.values())
    return f"{count:,} sample(s) ({derive(*map(digest, definition.excluded)):016x})"


def is_among(numbers: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    """Unlike `np.isin`, it takes no longer for a long list."""
    return ascending.searchsorted(numbers, "right") > ascending.searchsorted(numbers)


class Barriers:
    """Places in shards that no request may reach across: where excluded samples' fields lie."""

    def __init__(self, shard_ids: np.ndarray, offsets: np.ndarray) -> None:
        self._shard_ids = np.unique(shard_ids)
        self._places = np.sort(self._place(shard_ids, offsets))

    def __contains__(self, shard_id: int) -> bool:
        return bool(is_among(np.array(shard_id), self._shard_ids))

    def _place(self, shard_ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Complex numbers sort as pairs do, and far more quickly than records."""
        offsets = np.where(is_among(shard_ids, self._shard_ids), offsets, -1)
        return self._shard_ids.searchsorted(shard_ids) + 1j * offsets

    def sections(self, shard_ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """A number for each span, equal for those of one shard with no barrier between them."""
        return shard_ids + self._places.searchsorted(self._place(shard_ids, starts))
