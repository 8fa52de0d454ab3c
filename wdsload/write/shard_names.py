"""How our writers name shards: `train-000007.tar`, or `train-rank00002-000007.tar`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from wdsload.format.index import INDEX_SUFFIX

_NAME = re.compile(r"(\w[\w.-]*?)-(?:rank(\d{5,})-)?(\d{6,})\.tar")
_RECEIPT = re.compile(r"\.wdsload-(.*)\.receipt")


class ShardName(NamedTuple):
    split: str
    rank: int | None  # None where one process writes the split
    number: int

    def __str__(self) -> str:
        part = "" if self.rank is None else f"rank{self.rank:05d}-"
        return f"{self.split}-{part}{self.number:06d}.tar"


def parse(name: str) -> ShardName | None:
    """None for a name that no writer of ours would give."""
    if not (match := _NAME.fullmatch(name)):
        return None
    return ShardName(match[1], None if match[2] is None else int(match[2]), int(match[3]))


def of_split(split: str, names: Iterable[str]) -> dict[str, int]:
    """The numbers of those that are named as shards of this split."""
    return {n: found.number for n in names if (found := parse(n)) and found.split == split}


def next_number(split: str, names: Iterable[str]) -> int:
    return max(of_split(split, names).values(), default=-1) + 1


def receipt_name(shard: str) -> str:
    return f".wdsload-{shard}.receipt"


def shard_of_receipt(name: str) -> str:
    """Empty if it is no receipt's name."""
    return match[1] if (match := _RECEIPT.fullmatch(name)) else ""


def with_indexes(shards: Iterable[str]) -> set[str]:
    return {name for shard in shards for name in (shard, shard + INDEX_SUFFIX)}
