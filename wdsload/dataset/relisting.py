"""Work out which shards each split has today, where a manifest may tell of another day."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from wdsload.dataset import listing
from wdsload.dataset.discover import Origin
from wdsload.dataset.listing import Tars
from wdsload.errors import NotFoundError
from wdsload.format.shard_list import locate
from wdsload.storage import Store
from wdsload.storage.urls import redact


@dataclass
class Wanted:
    """One split of the manifest to be."""

    shards: list[str] = field(default_factory=list)
    listed: list[str] = field(default_factory=list)
    indexed: bool = True


def shards_now(store: Store, origins: Sequence[Origin]) -> dict[str, Wanted]:
    wanted: dict[str, Wanted] = {}

    def add(name: str, shards: Sequence[str], listed: Sequence[str], indexed: bool = True) -> None:
        split = wanted.setdefault(name, Wanted(indexed=indexed))
        split.shards += shards
        split.listed += [where for where in listed if where not in split.listed]

    for origin in origins:
        if isinstance(origin, Tars):
            origin.refuse_mixed_splits()
            listed = _listings_of(origin)
            for name, shards in origin.splits.items():
                add(name, shards, listed)
            continue
        fixed: set[str] = set()
        listings: dict[str, None] = {}
        known: dict[str, list[str]] = {}
        for name, split in origin.splits().items():
            shards = [locate(origin.folder, entry.name) for entry in split.table.entries()]
            if split.listed:
                listings |= {listing.listed_url(origin.folder, w): None for w in split.listed}
                known[name] = shards
            else:
                add(
                    name, _those_left(store, shards) if split.indexed else shards, [], split.indexed
                )
                fixed.update(shards)
        for where in listings:
            tars = listing.list_tars(store, where)
            tars.refuse_mixed_splits(fixed.union(*known.values()))
            for name, shards in tars.splits.items():
                if new := [url for url in shards if url not in fixed]:
                    add(name, new, [where])
                    fixed.update(new)
        for name, shards in known.items():  # appended ones need not match what was listed
            if unlisted := _those_left(store, [url for url in shards if url not in fixed]):
                add(name, unlisted, [])
        if not any(split.shards or not split.indexed for split in wanted.values()):
            raise NotFoundError(f"The tars that {redact(origin.url)} describes are all gone.")
    return wanted


def _those_left(store: Store, shards: list[str]) -> list[str]:
    stats = listing.stat_shards(store, shards)
    return [url for url in shards if url in stats]


def _listings_of(tars: Tars) -> list[str]:
    """The folders or globs that gave exactly these shards, and so can show new ones later."""
    return tars.listed if not tars.is_named or tars.files.keys() == set(tars.shards) else []
