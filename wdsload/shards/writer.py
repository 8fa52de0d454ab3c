"""Write samples to indexed shards. Nothing opens as a dataset until the manifest is written."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

from wdsload.common.arguments import whole
from wdsload.errors import OutageError, StorageError, UsageError
from wdsload.shards import finding, manifest
from wdsload.shards.claims import Claim, Receipt, WriterStore, remove_shards
from wdsload.shards.encoding import encode_value
from wdsload.shards.entries import ShardEntry
from wdsload.shards.index import INDEX_SUFFIX, Media, url_beside
from wdsload.shards.leases import read_if_there
from wdsload.shards.manifest import UNFINISHED_NAME, Split
from wdsload.shards.members import BLOCK
from wdsload.shards.names import ADDED_FIELDS
from wdsload.shards.ustar import END_BYTES, TarBuilder, check_key
from wdsload.storage import Store, urls

__all__ = ["ShardEntry", "ShardWriter", "encode_value", "write_shard"]


def write_shard(
    store: Store, url: str, samples: Iterable[tuple[str, Mapping[str, bytes], Mapping[str, Media]]]
) -> ShardEntry:
    """Write a tar, then its index. A sample is its key, fields and any media sizes known."""
    with store.create(url) as file:
        tar = TarBuilder(file.write)
        for key, fields, known in samples:
            tar.add(key, fields, known)
        entry, index = tar.finish(urls.basename(url))
    store.write(url_beside(url), index)
    return entry


class ShardWriter:
    """Write one split of a dataset as `folder/{split}-000000.tar`, with indexes and a manifest.

    Use it in a `with` block. The split appears when the block ends, and not at all if it raises.
    A second writer of the same split is refused while this one is open.

    Args:
        folder: A path or any writable URL. It may already hold other splits.
        split: The split's name.
        max_count: The most samples in a shard.
        max_bytes: The size at which a shard ends. A larger sample gets a shard of its own.
        metadata: JSON values to store with the dataset, added to those already there.
        storage_options: Options for the URL's fsspec file system.
        overwrite: Replace the split if it exists. The old one is removed when the first new
            shard is complete or, with several ranks, when the new split appears.
        rank, world_size: This process's place among those that write the split together. It
            appears when all of them have closed, with the samples in the order of the ranks.
        append: Add shards after those that the split has, which stay as they are.
        job: A name that the ranks of this run share, and no earlier run had. By default it comes
            from their launcher.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        split: str = "train",
        max_count: int = 100_000,
        max_bytes: int = 2**30,
        metadata: Mapping[str, Any] | None = None,
        storage_options: dict[str, Any] | None = None,
        overwrite: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        append: bool = False,
        job: str | None = None,
    ) -> None:
        manifest.check_split_name(split)
        for name, limit in (("max_count", max_count), ("max_bytes", max_bytes)):
            if isinstance(limit, str | bool | None) or not limit >= 1:
                raise UsageError(f"{name} must be a number of at least 1, not {limit!r}.")
        try:
            self._metadata = json.loads(json.dumps(dict(metadata or {})))
        except (TypeError, ValueError) as error:
            raise UsageError(f"metadata must be a dict that JSON can store: {error}.") from error
        if (rank is None) != (world_size is None):
            raise UsageError("Give ShardWriter both rank and world_size, or neither.")
        if overwrite and append:
            raise UsageError("Give ShardWriter either overwrite=True or append=True, not both.")
        if not isinstance(job, str | None) or job == "":  # as from a variable that is not set
            raise UsageError(f"job must be text that names this run, not {job!r}.")
        world_size = 1 if world_size is None else whole("world_size", world_size, 1)
        rank = 0 if rank is None else whole("rank", rank, 0, world_size - 1)
        self._folder = one_folder(folder)
        self._split, self._max_count, self._max_bytes = split, max_count, max_bytes
        self._overwrite, self._append = overwrite, append
        self._reuses_names = overwrite and world_size == 1
        self._store = WriterStore(storage_options)
        self._claim = Claim(self._store, self._folder, split, rank, world_size, job)
        self._entries: list[ShardEntry] = []
        self._tar: TarBuilder | None = None
        self._file = ExitStack()
        self._last_key: str | None = None
        self._closed = self._failed = False
        try:
            self._begin()
        except BaseException:
            self._end()
            raise

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: a dict of `"__key__"` and fields named by extension, such as `"jpg"`."""
        if self._closed:
            raise UsageError("This ShardWriter is closed. Write inside its `with` block.")
        if not isinstance(sample, Mapping) or "__key__" not in sample:
            raise UsageError(
                "A sample is a dict with a '__key__', as in {'__key__': 'a', 'cls': 3}."
            )
        key = sample["__key__"]
        fields = _encode_fields(key, sample)
        size = sum(BLOCK + len(data) + -len(data) % BLOCK for data in fields.values()) + END_BYTES
        try:
            tar = self._tar
            if not tar or len(tar) >= self._max_count or tar.size + size > self._max_bytes:
                check_key(key, self._last_key)  # a new shard does not know the key before it
                if tar:
                    self._finish_shard(tar)
            if self._tar is None:
                self._tar = self._start_shard()
            self._tar.add(key, fields, {})
        except UsageError:
            raise
        except BaseException:  # samples already taken may be lost, so nothing may be published
            self._abandon()
            raise
        self._last_key = key

    def close(self) -> None:
        """Finish the last shard. The last rank to do so publishes the split."""
        if self._failed:
            raise UsageError(
                f"Writing to {urls.redact(self._folder)} failed; nothing is published."
            )
        if self._closed:
            return
        try:
            if self._tar:
                self._finish_shard(self._tar)
            self._discard_open_shard()
            if not self._entries:
                self._withdraw_old_split()
            self._claim.hand_in(self._entries, self._metadata)
            self._entries = []  # from now on any rank may publish them, so they must stay
            if self._claim.all_parts():
                with self._claim.changing_manifest():
                    if parts := self._claim.all_parts():  # unless another rank came first
                        self._publish(parts)
        except BaseException:
            self._abandon()
            raise
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif not self._closed:
            self._abandon()

    def _url(self, name: str) -> str:
        return urls.join(self._folder, name)

    def _published(self) -> tuple[dict[str, Split], dict[str, Any]]:
        existing, _ = manifest.find(self._store, self._folder)
        return (existing.splits(), existing.metadata) if existing else ({}, {})

    def _begin(self) -> None:
        self._claim.take()
        splits, _ = self._published()
        old = splits.get(self._split)
        if not splits:
            refuse_hiding_selection(self._store, self._folder)
        if self._append and not splits:
            self._refuse_hiding_tars()
        if not old or self._overwrite or self._append:
            self._claim.begin(old, is_beside_old=not self._reuses_names)
            first = self._url(self._claim.shard_name(0))
            if self._overwrite or not manifest.exists(self._store, first):
                self._claim.record("writing")
                return
            if self._append:
                raise UsageError(
                    f"{urls.redact(first)} is in the way: it is no part of the split "
                    f"{self._split!r}. Move it, or choose another split or folder."
                )
        raise UsageError(
            f"{urls.redact(self._folder)} already has a split {self._split!r}. Pass "
            "overwrite=True to replace it or append=True to add to it, or choose another split "
            "or folder."
        )

    def _refuse_hiding_tars(self) -> None:
        try:
            tars = finding.list_tars(self._store, self._folder).shards
        except OutageError:
            raise
        except StorageError:  # writing may be allowed where listing is not
            return
        if tars and not manifest.exists(self._store, self._url(UNFINISHED_NAME)):
            folder = urls.redact(self._folder)
            raise UsageError(
                f"{folder} has tars but no manifest to append to. First run "
                f"`wdsload index {folder}`."
            )

    def _mark_unfinished(self) -> None:
        if not manifest.exists(self._store, self._url(UNFINISHED_NAME)):
            self._store.write(self._url(UNFINISHED_NAME), b"")

    def _start_shard(self) -> TarBuilder:
        if not self._entries:
            self._mark_unfinished()
        url = self._url(self._claim.shard_name(len(self._entries)))
        return TarBuilder(self._file.enter_context(self._store.create(url)).write)

    def _finish_shard(self, tar: TarBuilder) -> None:
        entry, index = tar.finish(self._claim.shard_name(len(self._entries)))
        self._claim.check()
        if not self._entries:
            self._withdraw_old_split()
        self._tar = None
        self._file.close()
        self._entries.append(entry)
        self._store.write(self._url(entry.name + INDEX_SUFFIX), index)

    def _withdraw_old_split(self) -> None:
        """Take the split out of the manifest before its shards are replaced."""
        if not self._reuses_names:
            return
        with self._claim.changing_manifest():
            splits, metadata = self._published()
            if not (old := splits.pop(self._split, None)):
                return
            self._mark_unfinished()
            manifest.write_manifest(self._store, self._folder, splits, metadata)
        self._remove_own_shards(old, set())

    def _publish(self, parts: list[Receipt]) -> None:
        splits, metadata = self._published()
        old = splits.get(self._split)
        new = Split.of([ShardEntry(**entry) for part in parts for entry in part.entries])
        splits[self._split] = new = old.extended(new) if old and self._append else new
        for part in parts:
            metadata |= part.metadata
        manifest.write_manifest(self._store, self._folder, splits, metadata)
        published = {entry.name for entry in new.table.entries()}
        if old and self._overwrite:
            self._remove_own_shards(old, published)
        self._claim.tidy(published)
        if read_if_there(self._store, self._url(UNFINISHED_NAME)) == b"":  # a pack's has content
            self._store.remove(self._url(UNFINISHED_NAME))

    def _remove_own_shards(self, old: Split, kept: set[str]) -> None:
        """Tars under other names are another program's, and stay."""
        names = [entry.name for entry in old.table.entries() if entry.name not in kept]
        own = [name for name in names if self._claim.number_of(name) is not None]
        remove_shards(self._store, self._folder, own)

    def _discard_open_shard(self) -> None:
        self._tar = None
        reason = UsageError("The shard was not finished.")
        self._file.__exit__(UsageError, reason, None)

    def _abandon(self) -> None:
        self._failed = True
        with suppress(OSError):  # the error that brought us here is the one to report
            self._discard_open_shard()
            if self._claim.is_held():
                remove_shards(self._store, self._folder, [entry.name for entry in self._entries])
                self._claim.give_up()
        self._end()

    def _end(self) -> None:
        self._closed = True
        self._claim.release()
        self._store.close()


def one_folder(folder: str | os.PathLike[str]) -> str:
    """The absolute URL of a folder to write to."""
    first, *others = urls.expand(folder)
    if others or urls.is_pipe(first) or "%0" in urls.basename(first) or first.endswith(".tar"):
        raise UsageError(
            f"{urls.redact(os.fspath(folder))} is not one folder. Give the folder alone: the "
            "files in it are named for you."
        )
    return first


def refuse_hiding_selection(store: Store, folder: str) -> None:
    document = read_if_there(store, urls.join(folder, finding.SELECTION_NAME))
    if b'"selection_version"' in (document or b""):  # another program may use that name
        raise UsageError(
            f"{urls.redact(folder)} holds a saved selection, which shards would hide. Write them "
            "to another folder."
        )


def _encode_fields(key: Any, sample: Mapping[str, Any]) -> dict[str, bytes]:
    fields = {}
    for field, value in sample.items():
        if not isinstance(field, str):
            raise UsageError(f"Sample {key!r}: a field's name must be a str, not {field!r}.")
        if field not in ADDED_FIELDS:
            try:
                fields[field] = encode_value(field, value)
            except UsageError as error:
                raise UsageError(f"Sample {key!r}: {error}") from error
    return fields
