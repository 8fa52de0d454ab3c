"""Remove what a write no longer needs. Each step may be repeated, and spares published files."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from wdsload.errors import NotFoundError
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import SIDE_SUFFIXES
from wdsload.storage.refusals import unless_refused
from wdsload.write import journal, receipts, shard_names
from wdsload.write.folder import Folder
from wdsload.write.journal import OpenWrite, Swap
from wdsload.write.rank_records import RankRecords
from wdsload.write.shard_names import ShardName, receipt_name

# Knocks, receipts, parts, trials, lesser locks, and what goes with a journal of version 1.
_NOTES = re.compile(
    r"\.wdsload-.*(\.(knock|receipt|rank\d+|awaited|heir|trial|attempt)|-\d+\.(json|lock(\.\w+)?))"
)


def shards_of(folder: Folder, write: OpenWrite, rank: int | None = None) -> list[str]:
    """The shards for which a write, or one of its ranks, has stored a receipt."""
    if write.first and (names := folder.names()) is not None:
        shards = filter(write.reserves, map(shard_names.shard_of_receipt, names))
        return [name for name in shards if rank is None or f"-rank{rank:05d}-" in name]
    ranks = [None] if write.world_size == 1 else range(write.world_size)
    return [
        shard
        for (split, first), each in itertools.product(write.first.items(), ranks)
        if rank in (None, each)
        for shard in count_shards(split, each, first, lambda name: folder.has(receipt_name(name)))
    ]


def count_shards(split: str, rank: int | None, first: int, has: Callable[[str], bool]) -> list[str]:
    """Find shards without a listing: those that follow each other from the number `first`."""
    names = (str(ShardName(split, rank, number)) for number in itertools.count(first))
    return list(itertools.takewhile(has, names))


def files_of(folder: Folder, write: OpenWrite, rank: int | None = None) -> set[str]:
    """The names of the unpublished files of a write, or of one of its ranks."""
    shards = shards_of(folder, write, rank)
    is_foreign = folder.each(lambda name: receipts.is_foreign(folder, name), shards)
    own = shard_names.with_indexes(name for name in shards if not is_foreign[name])
    return own.union(map(receipt_name, shards), write.files) - journal.published_files(folder)


def remove_files(folder: Folder, names: Collection[str]) -> None:
    """Receipts go last, so that after a kill they still vouch for the rest."""
    folder.remove(sorted(itertools.filterfalse(shard_names.shard_of_receipt, names)))
    folder.remove(sorted(filter(shard_names.shard_of_receipt, names)))


def finish_swap(folder: Folder, write: OpenWrite, swap: Swap) -> None:
    for name in swap.staged:
        if (data := folder.read(journal.staged_name(name))) is not None:
            folder.write(name, data)
    if swap.replaced:
        folder.flush([swap.document])
        _remove_unchanged(folder, swap.replaced)
    folder.remove([*map(journal.staged_name, swap.staged), *RankRecords(folder, write).files])
    folder.remove(map(receipt_name, shards_of(folder, write)))


def undo_swap(folder: Folder, swap: Swap) -> None:
    _remove_unchanged(folder, swap.added)
    folder.remove(map(journal.staged_name, swap.staged))


def _remove_unchanged(folder: Folder, sizes: Mapping[str, int]) -> None:
    stored = folder.sizes(sorted(sizes.keys() - journal.published_files(folder)))
    folder.remove(name for name, size in stored.items() if size == sizes[name])


def discard_partial_files(folder: Folder, ended: list[OpenWrite], others: list[OpenWrite]) -> None:
    """Drop half-written files, but for those of the `others`, which may still be at work."""
    added = {name for write in ended if write.swap for name in write.swap.added}
    with unless_refused():  # writing may be allowed where listing is not
        for partial in folder.store.partial_files(folder.url):
            name = partial.name
            is_ours = (
                partial.is_ours
                or name in added
                or name.endswith((INDEX_SUFFIX, *SIDE_SUFFIXES))
                or any(write.reserves(name) or name in write.files for write in ended)
            )
            if is_ours and not any(write.reserves(name) for write in others):
                with suppress(NotFoundError):
                    partial.discard()


def sweep(folder: Folder, ended: list[OpenWrite], others: list[OpenWrite]) -> None:
    """Before the `ended` writes leave the journal. The last to go takes all notes along."""
    discard_partial_files(folder, ended, others)
    if not others:
        folder.remove(filter(_NOTES.fullmatch, sorted(folder.names() or ())))
