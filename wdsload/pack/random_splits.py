"""Seeded splits. Membership depends on the seed and the order given, and on nothing else."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def dealing_order(count: int, seed: int) -> np.ndarray:
    # RandomState's stream is frozen, so a split survives an upgrade of numpy.
    digest = hashlib.sha256(f"split {seed}".encode()).digest()
    return np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(count)


def split_rows(count: int, seed: int, **sizes: int) -> dict[str, np.ndarray]:
    """Deal the numbers below `count` to the named splits, and the rest to `train`."""
    *held_out, train = np.split(dealing_order(count, seed), np.cumsum(list(sizes.values())))
    named = {"train": train, **dict(zip(sizes, held_out, strict=True))}
    return {name: np.sort(rows) for name, rows in named.items()}


def split_items(items: Sequence[T], seed: int, **sizes: int) -> dict[str, list[T]]:
    rows = split_rows(len(items), seed, **sizes)
    return {name: [items[row] for row in chosen] for name, chosen in rows.items()}
