"""Shuffle items into shards, write those in parallel, and publish the manifest last."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsload.common.progress import progress_bar
from wdsload.errors import DataError
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.ustar import TarBuilder
from wdsload.pack.checking import check_media
from wdsload.pack.destination import Destination, Splits
from wdsload.pack.items import FileSlice, FrameFolder, Item, Media, SourceFile
from wdsload.pack.layout import PlannedShard, plan_shards, portable_fields
from wdsload.pack.options import PackOptions
from wdsload.pack.tasks import run_tasks
from wdsload.storage import urls
from wdsload.write import receipts
from wdsload.write.encoding import encode_value
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite
from wdsload.write.transaction import require_open

__all__ = ["PackOptions", "check_media", "pack"]

_UNREAD = (SourceFile, FrameFolder, FileSlice)


class _ShardTask(NamedTuple):
    folder: Folder
    write: OpenWrite | None  # None: only learn the digest, to compare it with a published shard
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
    if urls.scheme(destination.folder.url) == "memory":  # what a worker wrote would die with it
        options = dataclasses.replace(options, workers=0, ray=None)
    shards = [shard for split in counts for shard in plan_shards(split, splits[split], options)]
    with contextlib.closing(destination.transaction):
        if destination.is_published() and not options.overwrite:
            destination.expect_layout(shards, files)
            destination.expect_content(_built(shards, splits, destination, None, options), metadata)
            destination.tidy()
        else:
            with destination.writing(shards, files, overwrite=options.overwrite):
                written = _built(
                    shards, splits, destination, destination.transaction.write, options
                )
                destination.publish(written, metadata, files, options.overwrite)
    return counts


def _built(
    shards: Sequence[PlannedShard],
    splits: Mapping[str, Sequence[Item]],
    destination: Destination,
    write: OpenWrite | None,
    options: PackOptions,
) -> Splits:
    """The entries of all shards. Those that no earlier run finished are made now."""

    def task_for(shard: PlannedShard) -> _ShardTask:
        chosen = map(splits[shard.split].__getitem__, shard.rows.tolist())
        samples = [(item.key, portable_fields(item), item.media) for item in chosen]
        name = destination.name_of(shard)
        return _ShardTask(destination.folder, write, name, shard.fingerprint, samples)

    entries = dict(destination.finished)
    todo = [shard for shard in shards if destination.name_of(shard) not in entries]
    results = run_tasks(_run_task, map(task_for, todo), workers=options.workers, ray=options.ray)
    total = sum(len(shard.rows) for shard in todo)
    with progress_bar("packing" if write else "comparing", total, "sample") as bar:
        for entry in results:
            entries[entry.name] = entry
            bar.update(entry.count)
    built: Splits = {}
    for shard in shards:
        built.setdefault(shard.split, []).append(entries[destination.name_of(shard)])
    return built


def _run_task(task: _ShardTask) -> ShardEntry:
    folder = task.folder
    if task.write is None:
        return _write_tar(task, len)[0]
    with contextlib.closing(folder.store):
        with folder.store.create(folder.url_of(task.name)) as file:
            entry, index = _write_tar(task, file.write)
            require_open(folder, task.write)  # a task on a cluster may outlive its pack
            receipts.claim(folder, entry, index, fingerprint=task.fingerprint)
        folder.write(task.name + INDEX_SUFFIX, index)
    return entry


def _write_tar(task: _ShardTask, write: Callable[[bytes], object]) -> tuple[ShardEntry, bytes]:
    tar = TarBuilder(write)
    for sample in _encoded_samples(task):
        tar.add(*sample)
    return tar.finish(task.name)


def _encoded_samples(task: _ShardTask) -> Iterator[tuple[str, dict[str, bytes], dict[str, Media]]]:
    for key, fields, media in task.samples:
        encoded = {
            name: value.read() if isinstance(value, _UNREAD) else encode_value(name, value)
            for name, value in fields.items()
        }
        yield key, encoded, media
