"""Random numbers as pure functions of a key, the same on every machine and numpy version."""

from collections.abc import Iterable

import numpy as np
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(*parts: int | str | None) -> int:
    """A 64-bit key. Hashing the parts keeps (seed 1, epoch 0) apart from (seed 0, epoch 1)."""
    return xxhash.xxh64_intdigest("\0".join(map(str, parts)).encode(errors="surrogateescape"))


def derive_long(*parts: int | str, last: Iterable[str]) -> int:
    """`derive`, with a last part that comes in pieces."""
    hashed = xxhash.xxh64("".join(f"{part}\0" for part in parts).encode())
    for piece in last:
        hashed.update(piece.encode(errors="surrogateescape"))
    return hashed.intdigest()


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """64 well-mixed bits for each value: SplitMix64 at that position of the stream `key`."""
    bits = values.astype(np.uint64)
    bits *= _GOLDEN
    bits += np.uint64(key)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(seeds: np.ndarray, *stream: int | str) -> np.ndarray:
    """One float in [0, 1) for each seed. Other `stream` parts give independent numbers."""
    return (scramble(seeds, derive(*stream)) >> np.uint64(11)).view(np.int64) * 2.0**-53
