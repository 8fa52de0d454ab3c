"""`wdsload.open`."""

import os
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.pipeline import Pipeline
from wdsload.plan.selection import Everything
from wdsload.shards.opening import check_on_error, open_dataset
from wdsload.spec.definition import Branch, Definition
from wdsload.storage import Store
from wdsload.storage.urls import Urls


def open(
    urls: Urls,
    *,
    split: str | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    on_error: str = "raise",
    index: bool = True,
    count: int | None = None,
    max_bad_share: float = 0.25,
) -> Pipeline:
    """Open a packed folder, a manifest, a tar, a folder of tars, a glob, a brace pattern or a list.

    split: the only one, else "train", unless given.
    storage_options: for the file system, as fsspec takes them.
    cache_dir, cache_size: keep fetched bytes on disk, up to that size (bytes, or like "50GB").
    on_error: "skip" fills a bad sample's place with another, marked by `__valid__`, until more
        than `max_bad_share` of a rank's epoch (and more than 8 samples) are bad.
    index: False streams whole shards without indexing them first, and gives up the exact order.
    count: with index=False, the number of samples, where no sidecar file gives it.
    """
    check_on_error(on_error)
    if arguments.share("max_bad_share", max_bad_share) > 1:
        raise UsageError(f"max_bad_share must lie between 0 and 1, not {max_bad_share!r}.")
    tolerated = float(max_bad_share) if on_error == "skip" else None
    store = Store(storage_options, cache_dir=cache_dir, cache_size=cache_size)
    if not index:
        from wdsload.streams import open_streams

        return open_streams(urls, split, store, count, tolerated)
    if count is not None:
        raise UsageError("count is for index=False; an index knows the count. See select.")
    dataset = open_dataset(urls, split=split, store=store, on_error=on_error)
    everything = Everything(dataset.count, dataset.nbytes, dataset.fingerprint)
    definition = Definition((Branch(dataset, (), tolerated),), everything)
    return Pipeline(definition, (f"open({dataset.name!r}, split={dataset.split!r})",))
