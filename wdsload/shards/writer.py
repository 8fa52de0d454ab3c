"""Write samples to indexed shards. Nothing opens as a dataset until the manifest is written."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Self

from wdsload.errors import UsageError
from wdsload.shards import manifest
from wdsload.shards.encoding import encode_value
from wdsload.shards.index import INDEX_SUFFIX, Media, url_beside
from wdsload.shards.manifest import UNFINISHED_NAME, Split
from wdsload.shards.members import BLOCK
from wdsload.shards.names import ADDED_FIELDS
from wdsload.shards.table import ShardEntry, is_plain_name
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

    Args:
        folder: A path or any writable URL. It may already hold other splits.
        split: The split's name.
        max_count: The most samples in a shard.
        max_bytes: The size at which a shard ends. A larger sample gets a shard of its own.
        metadata: JSON values to store with the dataset, added to those already there.
        storage_options: Options for the URL's fsspec file system.
        overwrite: Replace the split if it exists. The old one is removed when the first new
            shard is complete.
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
    ) -> None:
        manifest.check_split_name(split)
        for name, limit in (("max_count", max_count), ("max_bytes", max_bytes)):
            if isinstance(limit, str | bool | None) or not limit >= 1:
                raise UsageError(f"{name} must be a number of at least 1, not {limit!r}.")
        try:
            self._metadata = json.loads(json.dumps(dict(metadata or {})))
        except (TypeError, ValueError) as error:
            raise UsageError(f"metadata must be a dict that JSON can store: {error}.") from error
        self._folder = one_folder(folder)
        self._split, self._max_count, self._max_bytes = split, max_count, max_bytes
        self._overwrite = overwrite
        self._store = Store(storage_options)
        self._entries: list[ShardEntry] = []
        self._tar: TarBuilder | None = None
        self._file = ExitStack()
        self._last_key: str | None = None
        self._closed = self._failed = False
        self._refuse_existing()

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
        """Finish the last shard and publish the split."""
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
            self._publish()
        except BaseException:
            self._abandon()
            raise
        self._closed = True
        self._store.remove(self._url(UNFINISHED_NAME))
        self._store.close()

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

    def _shard_name(self, number: int) -> str:
        return f"{self._split}-{number:06d}.tar"

    def _refuse_existing(self) -> None:
        existing, _ = manifest.find(self._store, self._folder)
        if not self._overwrite and (
            (existing and self._split in existing.split_names)
            or manifest.exists(self._store, self._url(self._shard_name(0)))
        ):
            raise UsageError(
                f"{urls.redact(self._folder)} already has a split {self._split!r}. Pass "
                "overwrite=True to replace it, or choose another split or folder."
            )

    def _start_shard(self) -> TarBuilder:
        if not self._entries:
            self._store.write(self._url(UNFINISHED_NAME), b"")
        url = self._url(self._shard_name(len(self._entries)))
        return TarBuilder(self._file.enter_context(self._store.create(url)).write)

    def _finish_shard(self, tar: TarBuilder) -> None:
        entry, index = tar.finish(self._shard_name(len(self._entries)))
        if not self._entries:
            self._withdraw_old_split()
        self._tar = None
        self._file.close()
        self._entries.append(entry)
        self._store.write(self._url(entry.name + INDEX_SUFFIX), index)

    def _withdraw_old_split(self) -> None:
        """Take the split out of the manifest before its shards are replaced."""
        if not self._overwrite:
            return
        with _exclusive(self._folder):
            existing, _ = manifest.find(self._store, self._folder)
            if existing is None or self._split not in existing.split_names:
                return
            splits = existing.splits()
            old = splits.pop(self._split)
            self._store.write(self._url(UNFINISHED_NAME), b"")
            manifest.write_manifest(self._store, self._folder, splits, existing.metadata)
        for number, entry in enumerate(old.table.entries()):
            if is_plain_name(entry.name) and entry.name == self._shard_name(number):
                self._remove_shard(entry)

    def _publish(self) -> None:
        with _exclusive(self._folder):
            existing, _ = manifest.find(self._store, self._folder)
            splits, metadata = (existing.splits(), existing.metadata) if existing else ({}, {})
            splits[self._split] = Split.of(self._entries)
            manifest.write_manifest(self._store, self._folder, splits, metadata | self._metadata)

    def _remove_shard(self, entry: ShardEntry) -> None:
        self._store.remove(self._url(entry.name))
        self._store.remove(self._url(entry.name + INDEX_SUFFIX))

    def _discard_open_shard(self) -> None:
        self._tar = None
        reason = UsageError("The shard was not finished.")
        self._file.__exit__(UsageError, reason, None)

    def _abandon(self) -> None:
        self._closed = self._failed = True
        with suppress(OSError):  # the error that brought us here is the one to report
            self._discard_open_shard()
            for entry in self._entries:
                self._remove_shard(entry)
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


@contextmanager
def _exclusive(folder: str) -> Iterator[None]:
    """Keep the writers of other splits from changing a local manifest at the same time."""
    with ExitStack() as stack:
        if path := urls.local_path(folder):
            with suppress(OSError):  # not made yet, or a file system that cannot lock folders
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
