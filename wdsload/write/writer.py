"""Write samples to indexed shards. Nothing opens as a dataset until the manifest is written."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.format import manifest
from wdsload.format.index import INDEX_SUFFIX, MAX_FIELDS
from wdsload.format.manifest import Split
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.members import BLOCK
from wdsload.format.tar.names import ADDED_FIELDS
from wdsload.format.tar.ustar import END_BYTES, TarBuilder, check_key
from wdsload.job import launchers
from wdsload.write import leftovers, receipts, refusals, shard_names
from wdsload.write.encoding import encode_value
from wdsload.write.folder import one_folder
from wdsload.write.joint import JointWrite
from wdsload.write.journal import OpenWrite
from wdsload.write.shard_names import ShardName
from wdsload.write.transaction import Change, Start, Transaction, manifest_change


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
        overwrite: Replace the split if it exists. The old one opens until the new one appears, so
            the samples may be read from it.
        rank, world_size: This process's place among those that write the split together. It
            appears when all of them have closed, with the samples in the order of the ranks.
        append: Add shards after those that the split has, which stay as they are.
        job: A name that the ranks of this write share, and no earlier one had. By default it comes
            from their launcher. Ranks in separate processes that have none need it.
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
        self._split, self._max_count, self._max_bytes = split, max_count, max_bytes
        self._overwrite, self._append, self._job = overwrite, append, job
        self._rank = rank if world_size > 1 else None
        url, write = one_folder(folder), OpenWrite("ShardWriter", split, world_size=world_size)
        self._transaction = Transaction(url, storage_options, write)
        self._own_side: Transaction | JointWrite = self._transaction
        if world_size > 1:
            self._own_side = JointWrite(self._transaction, rank, job)
        self._folder = self._transaction.folder
        self._fields: set[str] = set()
        self._entries: list[ShardEntry] = []
        self._tar: TarBuilder | None = None
        self._file = ExitStack()
        self._last_key: str | None = None
        self._closed = self._failed = False
        try:
            self._own_side.begin(self._start)
            if append and (old := self._published()[0].get(split)):
                self._fields.update(old.fields)
        except BaseException:
            self._abandon()
            raise

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: a dict of `"__key__"` and fields named by extension, such as `"jpg"`."""
        if self._closed:
            self._refuse_if_failed()
            raise UsageError("This ShardWriter is closed. Write inside its `with` block.")
        if not isinstance(sample, Mapping) or "__key__" not in sample:
            raise UsageError(
                "A sample is a dict with a '__key__', as in {'__key__': 'a', 'cls': 3}."
            )
        key = sample["__key__"]
        fields = _encode_fields(key, sample)
        has_new_fields = not self._fields.issuperset(fields)
        if has_new_fields and len(self._fields.union(fields)) > MAX_FIELDS:
            raise UsageError(
                f"With the sample {key!r}, the split would have more than {MAX_FIELDS:,} different "
                "field names. Use the same few names in all samples, and put what varies in json."
            )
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
        if has_new_fields:
            self._fields.update(fields)

    def close(self) -> None:
        """Finish the last shard. The last rank to do so publishes the split."""
        self._refuse_if_failed()
        if self._closed:
            return
        try:
            if self._tar:
                self._finish_shard(self._tar)
            self._discard_open_shard()
            if isinstance(self._own_side, JointWrite):
                self._own_side.hand_in(self._entries, self._metadata, self._change)
            else:
                self._transaction.commit(lambda: self._change(self._entries, self._metadata))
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

    def _refuse_if_failed(self) -> None:
        if self._failed:
            raise UsageError(f"Writing to {self._folder} failed; nothing is published.")

    def _published(self) -> tuple[dict[str, Split], dict[str, Any]]:
        existing = self._folder.manifest()
        return (existing.splits(), existing.metadata) if existing else ({}, {})

    def _start(self, left: set[str]) -> Start:
        """The new shards are numbered after all that the folder has under this split's name."""
        splits, metadata = self._published()
        if not splits:
            refusals.refuse_hiding_selection(self._folder)
        taken = {entry.name for split in splits.values() for entry in split.table.entries()}
        taken |= self._stored_names(shard_names.next_number(self._split, taken)) - left
        self._check_fit(splits, metadata, self._metadata)
        if not (self._overwrite or self._append) and self._shard_name(0) in taken:
            raise self._occupied()
        if not splits:
            refusals.refuse_hiding_tars(
                self._folder, self._split, append=self._append, overwrite=self._overwrite
            )
        return Start({self._split: shard_names.next_number(self._split, taken)})

    def _check_fit(
        self, splits: dict[str, Split], metadata: dict[str, Any], added: dict[str, Any]
    ) -> None:
        """At the start, and again before the swap, as others may have published meanwhile."""
        if old := splits.get(self._split):
            refusals.refuse_published_job(self._folder, self._split, old, self._job)
        if old and self._overwrite:
            refusals.refuse_leaving_tars(self._folder, self._split, old)
        elif old and not self._append:
            raise self._occupied()
        else:
            classes = (old and old.classes) or metadata.get("classes")
            refusals.refuse_renumbering(self._folder, classes, added.get("classes"))

    def _stored_names(self, first: int) -> set[str]:
        if (names := self._folder.names()) is not None:
            return names
        return set(leftovers.count_shards(self._split, self._rank, first, self._folder.has))

    def _occupied(self) -> UsageError:
        together = ""
        with suppress(UsageError):
            if self._rank is None and launchers.place()[1] > 1:
                together = (
                    " If several ranks of this job write it, give each its rank= and world_size=, "
                    "or with overwrite=True they would erase each other's samples."
                )
        return UsageError(
            f"{self._folder} already has a split {self._split!r}.{together} Pass overwrite=True to "
            "replace it or append=True to add to it, or choose another split or folder."
        )

    def _shard_name(self, number: int) -> str:
        return str(ShardName(self._split, self._rank, number))

    def _open_shard_name(self) -> str:
        return self._shard_name(self._transaction.write.first[self._split] + len(self._entries))

    def _start_shard(self) -> TarBuilder:
        url = self._folder.url_of(self._open_shard_name())
        return TarBuilder(self._file.enter_context(self._folder.store.create(url)).write)

    def _finish_shard(self, tar: TarBuilder) -> None:
        entry, index = tar.finish(self._open_shard_name())
        self._own_side.check()
        receipts.claim(self._folder, entry, index)
        self._tar = None
        self._file.close()
        self._entries.append(entry)
        self._folder.write(entry.name + INDEX_SUFFIX, index)

    def _change(self, entries: list[ShardEntry], added_metadata: dict[str, Any]) -> Change:
        splits, metadata = self._published()
        old = splits.get(self._split)
        self._check_fit(splits, metadata, added_metadata)
        if old and self._append:
            marked = [replace(entry, packed=old.indexed or None) for entry in entries]
            splits[self._split] = old.extended(Split.of(marked))
        else:
            splits[self._split] = Split.of(entries)
        before, after = metadata.get("classes"), added_metadata.get("classes")
        for split in splits.values() if refusals.renumbers(before, after) else ():
            split.classes = split.classes or before  # so that their labels keep their meaning
        splits[self._split].classes = old.classes if old and after is None else None
        if self._job:
            splits[self._split].jobs = [*splits[self._split].jobs, self._job]
        change = manifest_change(
            self._folder, self._folder.manifest(), splits, metadata | added_metadata
        )
        if not self._overwrite:
            return change
        first = self._transaction.write.first[self._split]
        names = [entry.name for entry in old.table.entries()] if old else self._stored_names(0)
        shards = [name for name, n in shard_names.of_split(self._split, names).items() if n < first]
        if shards and not entries:
            raise UsageError(
                f"No sample was written, so the split {self._split!r} of {self._folder} is kept. "
                "Check what chooses the samples. To be rid of the dataset, delete its folder."
            )
        replaced = shard_names.with_indexes(shards)
        return change._replace(replaced=[*change.replaced, *replaced])

    def _discard_open_shard(self) -> None:
        self._tar = None
        reason = UsageError("The shard was not finished.")
        self._file.__exit__(UsageError, reason, None)

    def _abandon(self) -> None:
        self._failed = True
        with suppress(OSError):  # the error that brought us here is the one to report
            self._discard_open_shard()
        self._own_side.abort()
        self._end()

    def _end(self) -> None:
        self._closed = True
        self._transaction.close()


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
