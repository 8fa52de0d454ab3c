"""Shuffle items into shards, write those in parallel, and publish the manifest last."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsload.common.progress import progress_bar
from wdsload.errors import DataError
from wdsload.pack.checking import check_media
from wdsload.pack.destination import Destination
from wdsload.pack.items import FileSlice, FrameFolder, Item, Media, SourceFile
from wdsload.pack.layout import PlannedShard, plan_shards, portable_fields
from wdsload.pack.options import PackOptions
from wdsload.pack.tasks import run_tasks
from wdsload.shards.entries import ShardEntry
from wdsload.shards.ustar import TarBuilder
from wdsload.shards.writer import encode_value, write_shard
from wdsload.storage import urls

__all__ = ["PackOptions", "check_media", "pack"]

_UNREAD = (SourceFile, FrameFolder, FileSlice)


class _ShardTask(NamedTuple):
    destination: Destination
    rehearse: bool  # only learn the digest, to compare it with a published shard
    name: str
    fingerprint: str
    samples: list[tuple[str, dict[str, Any], dict[str, Media]]]


def pack(
    splits: Mapping[str, Sequence[Item]],
    out: str | os.PathLike[str],
    options: PackOptions,
    *,
    metadata: dict[str, Any],
    files: Mapping[str, bytes] | None = None,
) -> dict[str, int]:
    """Write a dataset to the folder `out`, and return the count of each split that has samples.

    `files` are stored beside the shards, and named in the metadata's "files". A pack that was
    interrupted continues; one that had finished is compared, and left as it is.
    """
    counts = {split: len(items) for split, items in splits.items() if len(items)}
    if not counts:
        raise DataError("There are no samples to pack.")
    files = files or {}
    if files:
        metadata = {**metadata, "files": sorted(files)}
    destination = Destination(out, options.storage_options)
    if urls.scheme(destination.folder) == "memory":  # what a worker wrote would die with it
        options = dataclasses.replace(options, workers=0, ray=None)
    shards = [shard for split in counts for shard in plan_shards(split, splits[split], options)]
    with destination.opened():
        rehearse = destination.is_published() and not options.overwrite
        if rehearse:
            destination.expect_layout(shards, files)
            entries = {}
        else:
            entries = destination.begin(shards, files, overwrite=options.overwrite)

        to_write = [shard for shard in shards if shard.name not in entries]
        tasks = (_task_for(shard, splits[shard.split], destination, rehearse) for shard in to_write)
        results = run_tasks(_run_task, tasks, workers=options.workers, ray=options.ray)
        total = sum(len(shard.rows) for shard in to_write)
        with progress_bar("comparing" if rehearse else "packing", total, "sample") as bar:
            for entry, shard in zip(results, to_write, strict=True):
                entries[shard.name] = entry
                bar.update(len(shard.rows))

        by_split: dict[str, list[ShardEntry]] = {split: [] for split in counts}
        for shard in shards:
            by_split[shard.split].append(entries[shard.name])
        if rehearse:
            destination.expect_content(by_split, metadata)
        else:
            destination.publish(by_split, metadata, files)
        destination.tidy()
    return counts


def _task_for(
    shard: PlannedShard, items: Sequence[Item], destination: Destination, rehearse: bool
) -> _ShardTask:
    chosen = map(items.__getitem__, shard.rows.tolist())
    samples = [(item.key, portable_fields(item), item.media) for item in chosen]
    return _ShardTask(destination, rehearse, shard.name, shard.fingerprint, samples)


def _run_task(task: _ShardTask) -> ShardEntry:
    if task.rehearse:
        tar = TarBuilder(write=len)
        for sample in _encoded_samples(task):
            tar.add(*sample)
        return tar.finish(task.name)[0]
    destination = task.destination
    try:
        entry = write_shard(destination.store, destination.url(task.name), _encoded_samples(task))
        destination.record(task.name, task.fingerprint, entry)
    finally:
        destination.store.close()
    return entry


def _encoded_samples(task: _ShardTask) -> Iterator[tuple[str, dict[str, bytes], dict[str, Media]]]:
    for key, fields, media in task.samples:
        encoded = {
            name: value.read() if isinstance(value, _UNREAD) else encode_value(name, value)
            for name, value in fields.items()
        }
        yield key, encoded, media
