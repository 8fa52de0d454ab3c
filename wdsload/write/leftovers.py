"""Remove what a write no longer needs. Each step may be repeated, and spares published files."""

import itertools
import re
from contextlib import suppress

from wdsload.errors import NotFoundError, OutageError, StorageError
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import SIDE_SUFFIXES
from wdsload.write import journal, shard_names
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite, Swap
from wdsload.write.receipts import Receipts
from wdsload.write.shard_names import ShardName

# Knocks, receipts, and the locks and receipts that go with a journal of version 1.
_NOTES = re.compile(r"\.wdsload-.*(\.(knock|receipt|rank\d+|attempt)|-\d+\.(json|lock(\.\w+)?))")


def files_of(folder: Folder, write: OpenWrite, rank: int | None = None) -> list[str]:
    """The unpublished files of a write, or of one of its ranks."""
    if (names := folder.names()) is None:
        ranks = [None] if write.world_size == 1 else range(write.world_size)
        runs = itertools.product(write.first.items(), ranks if rank is None else [rank])
        shards = [n for (split, first), r in runs for n in count_shards(folder, split, r, first)]
        names = shard_names.with_indexes(shards)
    elif rank is not None:
        names = {name for name in names if f"-rank{rank:05d}-" in name}
    return sorted(set(filter(write.owns, names)) - journal.published_files(folder))


def count_shards(folder: Folder, split: str, rank: int | None, first: int) -> list[str]:
    """Find shards without a listing: those that follow each other from the number `first`."""
    names = (str(ShardName(split, rank, number)) for number in itertools.count(first))
    return list(itertools.takewhile(folder.has, names))


def remove_files(folder: Folder, names: list[str]) -> None:
    """From the last, so that after a kill the rest are still found by counting."""
    for name in reversed(names):
        folder.remove([name])


def finish_swap(folder: Folder, write: OpenWrite, swap: Swap) -> None:
    for name in swap.staged:
        if (data := folder.read(journal.staged_name(name))) is not None:
            folder.write(name, data)
    if swap.replaced:
        folder.flush([swap.document])
        folder.remove(sorted(set(swap.replaced) - journal.published_files(folder)))
    folder.remove([*map(journal.staged_name, swap.staged), *Receipts(folder, write).names])


def undo_swap(folder: Folder, swap: Swap) -> None:
    added = set(swap.added) - journal.published_files(folder)
    folder.remove([*sorted(added), *map(journal.staged_name, swap.staged)])


def discard_partial_files(folder: Folder, ended: list[OpenWrite], others: list[OpenWrite]) -> None:
    """Drop half-written files, but for those of the `others`, which may still be at work."""
    added = {name for write in ended if write.swap for name in write.swap.added}
    try:
        for partial in folder.store.partial_files(folder.url):
            name = partial.name
            is_ours = (
                partial.is_ours
                or name in added
                or name.endswith((INDEX_SUFFIX, *SIDE_SUFFIXES))
                or any(write.owns(name) for write in ended)
            )
            if is_ours and not any(write.owns(name) for write in others):
                with suppress(NotFoundError):
                    partial.discard()
    except OutageError:
        raise
    except StorageError:  # writing may be allowed where listing is not
        pass


def sweep(folder: Folder, ended: list[OpenWrite], others: list[OpenWrite]) -> None:
    """Before the `ended` writes leave the journal. The last to go takes all notes along."""
    discard_partial_files(folder, ended, others)
    if not others:
        folder.remove(filter(_NOTES.fullmatch, sorted(folder.names() or ())))
