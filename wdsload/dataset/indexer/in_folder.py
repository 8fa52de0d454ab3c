"""Keep an index as a file in a folder, and tell whether such a file still describes its shard."""

import logging
import os
from dataclasses import dataclass, field, replace

import xxhash

from wdsload.dataset.indexer.in_cache import InCache
from wdsload.dataset.indexer.make import Place
from wdsload.errors import DataError, NotFoundError, OutageError, StorageError
from wdsload.format import index
from wdsload.format.shard_list import ShardEntry
from wdsload.storage import Stat, Store, urls
from wdsload.storage.refusals import unless_refused

log = logging.getLogger("wdsload")

_FIRST_READ_BYTES = 16 * 2**10


@dataclass
class InFolder(Place):
    """Beside the shard, or in the folder that the user chose."""

    index_url: str
    listed: ShardEntry | None = None  # what the folder's manifest says of the shard
    force: bool = False  # read the shard even if the index looks current
    packed_digest: str | None = None  # what it must be, if a writer of ours made it
    _doubted: bytes | None = field(default=None, init=False)  # a sound index that `find` left
    elsewhere = "use --out"

    def find(self) -> ShardEntry | None:
        if not (stored := _sound_index(self.store, self.index_url)):
            return None
        entry, listed = index.describe(self.url, stored), self.listed
        etag = listed.etag if listed else None
        if (
            not self.force
            and entry.group == self.group
            and (listed is None or listed.digest == entry.digest)
            and self.packed_digest in (None, entry.digest)
            and not may_have_changed(self.url, self.stat, self.index_url, etag)
            and describes(self.store, self.url, self.stat, index.read_header(stored))
        ):
            return entry
        self._doubted = stored
        return None

    def borrow(self) -> tuple[ShardEntry, bytes] | None:
        """The index that an earlier `open` made."""
        if self.force or self._doubted:
            return None
        entry = InCache(self.store, self.url, self.stat, self.group, self.on_error).find()
        if not (entry and entry.index) or (entry.loss and self.on_error != "skip"):
            return None
        return (entry, data) if (data := _sound_index(self.store, entry.index)) else None

    def write(self, entry: ShardEntry, index: bytes) -> None:
        self.store.write(self.index_url, index)

    def keep(self, entry: ShardEntry, index: bytes) -> ShardEntry:
        old, self._doubted = self._doubted, None
        if self.packed_digest not in (None, entry.digest):
            return self._as_packed(old)
        if old and not self.force and _same_shard(old, index):
            # The packer counts a video's frames by decoding, which is better than what headers say.
            index, entry.index_size = old, len(old)
        try:
            self.write(entry, index)
        except OutageError:
            raise
        except StorageError as error:
            raise StorageError(
                f"{error} To store the index in another place, {self.elsewhere}."
            ) from error
        return entry

    def _as_packed(self, old: bytes | None) -> ShardEntry:
        """A packed shard has changed. Only its old index can tell the good samples from the bad."""
        name = urls.redact(self.url)
        if self.on_error != "skip":
            raise DataError(
                f"{name} is not what was packed, and a new index would hide the damage. Copy or "
                "pack it again, or pass --on-error skip. If it was changed on purpose, index the "
                "tars by a glob into another folder, with --out."
            )
        if old and (entry := index.describe(self.url, old)).digest == self.packed_digest:
            return replace(entry, loss=f"{name} where they are not what was packed")
        return ShardEntry(self.url, 0, 0, 0, "", loss=f"{name}: it is not what was packed")


def stored_entry(
    store: Store, url: str, stat: Stat, group: str | None, index_at: str
) -> ShardEntry | None:
    """The shard's entry, if the first page of an index at `index_at` describes it."""
    try:
        page = read_first_page(store, index_at)
        if page is None or index.read_header(page).group != group:
            return None
        entry, header = index.describe(url, page), index.read_header(page)
    except DataError as error:
        _warn_of_index(url, str(error))
        return None
    if describes(store, url, stat, header):
        return entry
    if not header.partial and urls.basename(url).endswith(".tar"):
        _warn_of_index(url, "it is stale: the shard has changed since")
    return None


def _warn_of_index(url: str, cause: str) -> None:
    log.warning(
        "The index beside %s is not used, as %s. Rebuild it with `wdsload index`.",
        *(urls.redact(url), cause),
    )


def etag_of(url: str, stat: Stat) -> str | None:
    """The version to store in a manifest: one that follows from the content, unlike a time."""
    return stat.version or None if urls.scheme(url) in ("s3", "s3a") else None


def may_have_changed(url: str, stat: Stat, index_at: str, etag: str | None) -> bool:
    if etag and (current := etag_of(url, stat)):
        return etag != current
    shard_path, index_path = urls.local_path(url), urls.local_path(index_at)
    try:
        return bool(
            shard_path
            and index_path
            and os.stat(shard_path).st_ctime_ns > os.stat(index_path).st_ctime_ns
        )
    except OSError:
        return False


def describes(store: Store, url: str, stat: Stat, header: index.Header) -> bool:
    """Whether an index is of a whole tar with this one's size and first bytes."""
    if header.partial or header.shard_size != stat.size or not stat.size:
        return False
    head = store.read_range(url, 0, min(index.HEAD_BYTES, stat.size)).data
    return xxhash.xxh64_intdigest(head) == header.head_checksum


def read_first_page(store: Store, url: str) -> bytes | None:
    """The first page of the index at `url`; None if there is none. DataError if it is damaged."""
    fetched = None
    with unless_refused():
        fetched = store.read_range(url, 0, _FIRST_READ_BYTES)
    if fetched is None:
        return None
    data, size = fetched
    header = index.read_header(data)
    if size != header.page_size * index.page_count(header.rows):
        raise DataError("it is cut short or damaged")
    if header.page_size > len(data):
        data = store.read_range(url, 0, header.page_size).data
    return bytes(data[: header.page_size])


def _sound_index(store: Store, url: str) -> bytes | None:
    try:
        index.read_index(data := store.read(url, limit=index.MAX_FILE_BYTES))
    except (DataError, NotFoundError):
        return None
    return data


def _same_shard(first: bytes, second: bytes) -> bool:
    one, other = index.read_header(first), index.read_header(second)
    return one._replace(page_size=0) == other._replace(page_size=0)
