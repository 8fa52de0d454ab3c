"""A folder's journal: the writes that have begun there and are not yet tidied up.

It reserves a write's names before its files exist, and lists what a swap replaces before that swap.
So, with the shards' receipts, it tells a reader which tars are no part of the dataset, and the next
writer what to remove. It changes only under the folder's lock, and is gone when no write is open.
"""

import dataclasses
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import xxhash

from wdsload.errors import DataError
from wdsload.format import upgrade
from wdsload.format.checked_json import seal
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import UNFINISHED_NAME
from wdsload.format.shard_list import is_plain_name
from wdsload.storage import urls
from wdsload.write import shard_names
from wdsload.write.folder import Folder

VERSION = 2


@dataclass
class Swap:
    """A document that is about to be replaced. It has been if it has this digest."""

    document: str
    digest: str
    added: dict[str, int]  # the sizes of files that it needs, under names that were free
    staged: list[str]  # those whose names are taken; they wait under `staged_name`
    replaced: dict[str, int]  # with their sizes, since another file may come to have the name

    def has_happened(self, folder: Folder) -> bool:
        return digest_of(folder.read(self.document) or b"") == self.digest


@dataclass
class OpenWrite:
    writer: str  # "ShardWriter", "pack", "index" or "save"
    split: str | None = None  # None: it claims the whole folder
    first: dict[str, int] = field(default_factory=dict)  # the number of each split's first shard
    world_size: int = 1
    run: dict[str, str] = field(default_factory=dict)  # its names, by who gave them
    holder: str | None = None  # the presence of who began it; None once it has ended
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = field(default_factory=time.time)
    superseded: list[dict[str, str]] = field(default_factory=list)  # runs that it put an end to
    files: list[str] = field(default_factory=list)  # those of a write from before receipts
    swap: Swap | None = None

    def reserves(self, name: str) -> bool:
        """Whether this write may make a shard or an index of that name. See `receipts`."""
        shard = shard_names.parse(name.removesuffix(INDEX_SUFFIX))
        if shard is None or shard.split not in self.first:
            return False
        is_ranked = shard.rank is not None
        return shard.number >= self.first[shard.split] and is_ranked == (self.world_size > 1)

    def place(self, folder: Folder) -> str:
        return f"the split {self.split!r} of {folder}" if self.split else str(folder)

    def excludes(self, other: "OpenWrite") -> bool:
        return None in (self.split, other.split) or self.split == other.split


def read(folder: Folder) -> list[OpenWrite]:
    return parse(folder, folder.read(UNFINISHED_NAME))


def parse(folder: Folder, data: bytes | None) -> list[OpenWrite]:
    if data is None:
        return []
    try:
        document = upgrade.journal(data, folder.names, folder.read)
        if document["version"] != VERSION:
            raise ValueError
        writes = [
            OpenWrite(**each | {"swap": each.get("swap") and Swap(**each["swap"])})
            for each in document["writes"]
        ]
        for write in writes:
            swap = write.swap or Swap("", "", {}, [], {})
            if not all(
                map(is_plain_name, [*write.files, *swap.added, *swap.staged, *swap.replaced])
            ):
                raise ValueError
    except (KeyError, TypeError, ValueError):
        raise DataError(
            f"{urls.redact(folder.url_of(UNFINISHED_NAME))} is damaged, or was left by a newer "
            "wdsload. Finish the write with that one, or delete this file and any tars that the "
            "manifest does not list."
        ) from None
    return writes


def store(folder: Folder, writes: list[OpenWrite]) -> None:
    if writes:
        listed = [dataclasses.asdict(write) for write in writes]
        folder.write(UNFINISHED_NAME, seal({"version": VERSION, "writes": listed}))
    else:
        folder.remove([UNFINISHED_NAME])


def published_files(folder: Folder) -> set[str]:
    """The names that the manifest needs. Whatever the journal says, they are data."""
    with suppress(DataError):
        if found := folder.manifest():
            return found.files()
    return set()


def digest_of(document: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(document)


def staged_name(name: str) -> str:
    return f".wdsload-{name}.staged"
