"""Tell a write's shards from other programs' tars, which may have just such names.

A write stores a shard's receipt before the shard takes its name. A tar is the write's only if it
has the size and the first bytes that its receipt gives. Any other is never hidden or removed.
"""

from typing import Any

import xxhash

from wdsload.errors import NotFoundError, StorageError
from wdsload.format.checked_json import read_if_whole, seal
from wdsload.format.index import HEAD_BYTES, read_header
from wdsload.format.shard_list import ShardEntry
from wdsload.write.folder import Folder
from wdsload.write.shard_names import receipt_name

VERSION = 1


def claim(folder: Folder, entry: ShardEntry, index: bytes, **notes: Any) -> None:
    """Call this just before the shard takes its name. `notes` are kept in the receipt."""
    if is_foreign(folder, entry.name):
        raise StorageError(
            f"Another program has put {entry.name} in {folder}, where this write needs that name. "
            "The file is left as it is, and nothing is published. Run the write again."
        )
    receipt = {"version": VERSION, "entry": vars(entry), "head": read_header(index).head_checksum}
    folder.write(receipt_name(entry.name), seal(receipt | notes))


def is_foreign(folder: Folder, shard: str) -> bool:
    """Whether there is a tar of that name for which no receipt vouches."""
    if (found := _size_and_head(folder, shard)) is None:
        return False
    receipt = read_if_whole(folder.store, folder.url_of(receipt_name(shard)))
    if receipt and found == (receipt["entry"]["size"], receipt.get("head", found[1])):
        return False
    return found == _size_and_head(folder, shard)  # or its writer has just removed both


def _size_and_head(folder: Folder, shard: str) -> tuple[int, int] | None:
    try:
        size = folder.store.stat(url := folder.url_of(shard)).size
        return size, xxhash.xxh64_intdigest(folder.store.read_start(url, HEAD_BYTES))
    except NotFoundError:
        return None
