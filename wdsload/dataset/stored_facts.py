"""What is stored with a dataset. Streamed shards have it only where manifests cover them all."""

from typing import Any
from weakref import WeakKeyDictionary

from wdsload.dataset import discover
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.open import open_found
from wdsload.dataset.reader import DatasetReader
from wdsload.dataset.streams import Streams
from wdsload.errors import UsageError

_opened: WeakKeyDictionary[Streams, Dataset | None] = WeakKeyDictionary()


def fields(dataset: Dataset | Streams) -> tuple[str, ...]:
    if (known := listed(dataset)) is None:
        raise UsageError(
            "With index=False and no manifest, the fields are unknown until samples are "
            "read. Look at next(iter(pipeline))."
        )
    return known.fields


def metadata(dataset: Dataset | Streams) -> dict[str, Any]:
    return {} if (known := listed(dataset)) is None else known.metadata


def read_file(dataset: Dataset | Streams, name: str) -> bytes:
    if (known := listed(dataset)) is None:
        raise UsageError(f"These shards have no manifest, so no {name!r} is stored with them.")
    return DatasetReader(known).read_file(name)


def listed(dataset: Dataset | Streams) -> Dataset | None:
    if isinstance(dataset, Dataset):
        return dataset
    if dataset not in _opened:
        store = dataset.store
        found = discover.find_shards(store, dataset.given)
        _opened[dataset] = None if found.tars else open_found(store, found, dataset.split, "skip")
    return _opened[dataset]
