"""Index and unpack other programs' tars on first use."""

from wdsload.errors import DataError
from wdsload.shards.table import ShardEntry
from wdsload.storage import Store, urls


def unpacked_copy(store: Store, url: str, entry: ShardEntry) -> str:
    raise DataError(f"{urls.redact(url)} is compressed.")


def restore(store: Store, url: str, entry: ShardEntry) -> None:
    raise DataError(f"{urls.redact(url)} has no index.")
