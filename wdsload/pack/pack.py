"""Shuffle items into shards, write those in parallel, and publish the manifest last."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wdsload.common.progress import progress_bar
from wdsload.errors import DataError
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.origins import SEGMENT_SECONDS, encode_block
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.ustar import TarBuilder
from wdsload.pack.destination import Blocks, Destination, InPlace, Splits
from wdsload.pack.items import Item, LazyItems, portable, portions, stored_bytes
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.recode.images import LOSS
from wdsload.pack.recode.samples import Recoder, Sample
from wdsload.pack.recode.segments import segmented
from wdsload.pack.shard_cuts import ShardCut, cut_shards
from wdsload.pack.tasks import run_tasks
from wdsload.storage import urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.write import receipts
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite
from wdsload.write.transaction import require_open

_RECODERS = 8  # threads, each of which may hold a video's frames


class _ShardTask(NamedTuple):
    folder: Folder
    write: OpenWrite | None  # None: only learn the digest, to compare it with a published shard
    name: str
    fingerprint: str
    items: LazyItems
    recoder: Recoder
    threads: int


class _Written(NamedTuple):
    entry: ShardEntry
    origins: bytes
    bad: list[tuple[str, str]]  # the samples that could not be recoded, each with its cause


def pack(
    splits: Mapping[str, Sequence[Item]],
    out: str | os.PathLike[str],
    options: PackOptions,
    *,
    metadata: dict[str, Any],
    files: Mapping[str, bytes] | None = None,
    in_place: InPlace | None = None,
) -> dict[str, int]:
    """Write a dataset to the folder `out`, and return the count of each split that has samples.

    `files` are stored beside the shards, and named in the metadata's "files". A pack that was
    interrupted continues; one that had finished is compared, and left as it is.
    """
    splits = {split: items for split, items in splits.items() if len(items)}
    recoder, files = Recoder.of(options.recoding, metadata), files or {}
    if splits:
        recoder.check_use(splits.values())
    if options.recoding.segment:
        splits = segmented(splits, options)
        metadata = {**metadata, SEGMENT_SECONDS: options.recoding.segment}
    if not splits:
        raise DataError("There are no samples to pack.")
    if files:
        metadata = {**metadata, "files": sorted(files)}
    destination = Destination(out, options.storage_options, in_place)
    if urls.scheme(destination.folder.url) == "memory":  # what a worker wrote would die with it
        options = dataclasses.replace(options, workers=0, ray=None)
    shards = [shard for split in splits for shard in cut_shards(split, splits[split], options)]
    build = functools.partial(_built, shards, splits, destination, recoder, options)
    with contextlib.closing(destination.transaction):
        if destination.is_published() and not options.overwrite:
            may_skip = any(options.recoding) and options.on_error == "skip"
            destination.expect_layout(shards, files, may_skip=may_skip)
            built, blocks = build(None)
            destination.expect_content(built, blocks, metadata)
            destination.tidy()
        else:
            with destination.writing(shards, files, overwrite=options.overwrite):
                built, blocks = build(destination.transaction.write)
                destination.publish(built, blocks, metadata, files, options.overwrite)
    return {split: sum(entry.count for entry in entries) for split, entries in built.items()}


def _built(
    shards: Sequence[ShardCut],
    splits: Mapping[str, Sequence[Item]],
    destination: Destination,
    recoder: Recoder,
    options: PackOptions,
    write: OpenWrite | None,
) -> tuple[Splits, Blocks]:
    """The entries and origins of all shards. Those that no earlier run finished are made now."""

    def task_for(shard: ShardCut) -> _ShardTask:
        items = portable(splits[shard.split], shard.rows.tolist())
        name = destination.name_of(shard)
        folder = destination.folder
        return _ShardTask(folder, write, name, shard.fingerprint, items, recoder, threads)

    threads = 1
    if options.reads_urls:
        threads = _RECODERS if any(options.recoding) else MAX_REQUESTS
    done, todo, problems = {}, [], Problems()
    for shard in shards:
        if entry := destination.finished.get(destination.name_of(shard)):
            places = [(item.path, item.start) for item in task_for(shard).items]
            done[entry.name] = _Written(entry, _origins(places), [])
        else:
            todo.append(shard)
    results = run_tasks(_run_task, map(task_for, todo), workers=options.workers, ray=options.ray)
    total = sum(len(shard.rows) for shard in todo)
    with (
        progress_bar("packing" if write else "comparing", total, "sample") as bar,
        contextlib.closing(results),
    ):
        for written in results:
            done[written.entry.name] = written
            bar.update(written.entry.count + len(written.bad))
            for origin, cause in written.bad:
                if options.on_error == "raise":
                    way = "Pack without --short-side" if LOSS in cause else "Mend or remove it"
                    raise DataError(
                        f"{origin}: {cause}. {way}, or run the command again with "
                        "--on-error skip, which keeps the shards that are finished."
                    )
                problems.add(origin, cause)
    problems.settle(options.on_error)
    built: Splits = {}
    blocks: Blocks = {}
    for shard in shards:
        entry, block, _ = done[destination.name_of(shard)]
        built.setdefault(shard.split, []).append(entry)
        blocks.setdefault(shard.split, []).append(block)
    if not any(entry.count for entries in built.values() for entry in entries):
        raise DataError("Every sample is bad, so there is nothing to pack.")
    return built, blocks


def _run_task(task: _ShardTask) -> _Written:
    folder = task.folder
    if task.write is None:
        return _write_tar(task, len)[0]
    with contextlib.closing(folder.store):
        with folder.store.create(folder.url_of(task.name)) as file:
            written, index = _write_tar(task, file.write)
            require_open(folder, task.write)  # a task on a cluster may outlive its pack
            receipts.claim(folder, written.entry, index, fingerprint=task.fingerprint)
        folder.write(task.name + INDEX_SUFFIX, index)
    return written


def _write_tar(task: _ShardTask, write: Callable[[bytes], object]) -> tuple[_Written, bytes]:
    tar, good, bad = TarBuilder(write), [], []
    for item, sample in _samples(task):
        if isinstance(sample, str):
            bad.append((item.origin or item.key, sample))
        else:
            tar.add(item.key, *sample)
            good.append((item.path, item.start))
    entry, index = tar.finish(task.name)
    return _Written(entry, _origins(good), bad), index


def _samples(task: _ShardTask) -> Iterator[tuple[Item, Sample | str]]:
    make = task.recoder.recoded if any(task.recoder.flags) else _as_it_is
    if task.threads == 1:
        yield from ((item, make(item)) for item in task.items.loaded())
        return
    for items in portions(task.items.loaded()):
        yield from zip(items, map_threads(make, items, task.threads), strict=True)


def _as_it_is(item: Item) -> Sample | str:
    return {name: stored_bytes(name, value) for name, value in item.fields.items()}, item.media


def _origins(places: Sequence[tuple[str, float | None]]) -> bytes:
    paths, starts = [path or None for path, _ in places], [start for _, start in places]
    return encode_block({"path": paths, "start": starts})
