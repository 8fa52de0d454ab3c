"""A folder's journal: the writes that have begun there and are not yet tidied up.

It names a write's files before they exist, and the files that a swap replaces before that swap.
So at any moment it tells a reader which tars are no part of the dataset, and the next writer what
to remove. It changes only under the folder's lock, and is gone when no write is open.
"""

import dataclasses
import json
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import xxhash

from wdsload.errors import DataError
from wdsload.format.checked_json import is_sealed, seal, unseal
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import UNFINISHED_NAME
from wdsload.format.shard_list import is_plain_name
from wdsload.storage import urls
from wdsload.write import shard_names
from wdsload.write.folder import Folder

VERSION = 2

_PACK_RECEIPT = re.compile(r"\.wdsload-(.*)\.receipt")
_VERSION_1_RECEIPT = re.compile(r"\.wdsload-(.+)-\d+\.json")


@dataclass
class Swap:
    """A document that is about to be replaced. It has been if it has this digest."""

    document: str
    digest: str
    added: list[str]  # files that it needs, under names that were free
    staged: list[str]  # those whose names are taken; they wait under `staged_name`
    replaced: list[str]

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
    files: list[str] = field(default_factory=list)  # its own, besides the numbered shards
    swap: Swap | None = None

    def owns(self, name: str) -> bool:
        """Whether this write makes a file of that name."""
        if receipt := _PACK_RECEIPT.fullmatch(name):
            name = receipt[1]
        shard = shard_names.parse(name.removesuffix(INDEX_SUFFIX))
        if shard is None or shard.split not in self.first:
            return name in self.files
        is_ranked = shard.rank is not None
        return shard.number >= self.first[shard.split] and is_ranked == (self.world_size > 1)

    def excludes(self, other: "OpenWrite") -> bool:
        return None in (self.split, other.split) or self.split == other.split


def read(folder: Folder) -> list[OpenWrite]:
    return parse(folder, folder.read(UNFINISHED_NAME))


def parse(folder: Folder, data: bytes | None) -> list[OpenWrite]:
    if data is None:
        return []
    try:
        document = unseal(data) if data else {}
        if is_of_version_1(data):
            writes = _upgraded(folder, document)
        elif document["version"] == VERSION:
            writes = [
                OpenWrite(**each | {"swap": each["swap"] and Swap(**each["swap"])})
                for each in document["writes"]
            ]
        else:
            raise ValueError
        for write in writes:
            swap = write.swap or Swap("", "", [], [], [])
            if not all(map(is_plain_name, write.files + swap.added + swap.staged + swap.replaced)):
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


def pack_receipt_name(shard: str) -> str:
    return f".wdsload-{shard}.receipt"


def is_of_version_1(data: bytes) -> bool:
    """A ShardWriter left the file empty, and a pack listed its files there."""
    return not is_sealed(data)


def _upgraded(folder: Folder, document: dict) -> list[OpenWrite]:
    if "pack" in document:
        return [OpenWrite("pack", id="", began=0, files=list(document["pack"]))]
    writes = []
    for name in sorted(folder.names() or ()):
        if (match := _VERSION_1_RECEIPT.fullmatch(name)) and (data := folder.read(name)):
            receipt, split = json.loads(data), match[1]
            first, size = {split: int(receipt["first"])}, int(receipt["world_size"])
            writes.append(OpenWrite("ShardWriter", split, first, size, id=name, began=0))
    return writes
