"""A selection as one compressed bit for each entry. Only the needed strips are unpacked."""

import functools
import itertools
import zlib
from typing import Protocol

import numpy as np
import xxhash

from wdsload.common.recent import Recent
from wdsload.plan.selection import Resolved, Selection

STRIP = 2**14  # bits; part of the format of saved selections
_unpacked: Recent[np.ndarray] = Recent(32 * 2**20)


class Bitmap(Protocol):
    """A set of numbers, in strips of STRIP neighbours that are each packed by `pack_bits`."""

    counts: np.ndarray  # of the numbers in each strip
    digest: str  # of all the numbers, as `selection.digest` gives it

    def fetch(self, strips: list[int]) -> None:
        """These strips will be asked for next."""

    def places(self, strip: int) -> np.ndarray:
        """Of the numbers within a strip that has some."""


def pack_bits(flags: np.ndarray) -> bytes:
    return zlib.compress(np.packbits(flags, bitorder="little").data, 1)


def unpack_bits(data: bytes) -> np.ndarray:
    """The places of the set bits. Raises ValueError for damaged data."""
    stream, size = zlib.decompressobj(), STRIP // 8
    try:
        packed = stream.decompress(data, size + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(packed) != size or not stream.eof:
        raise ValueError("it has the wrong length")
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return np.flatnonzero(bits.view(bool)).astype(np.uint16)


class BitmapBuilder:
    """Takes ascending numbers below `limit`, many at a time. After `finish` it is a `Bitmap`."""

    def __init__(self, limit: int) -> None:
        self.counts = np.zeros(-(-limit // STRIP), np.int64)
        self.strips = [b""] * len(self.counts)
        self.digest = ""
        self._hash: xxhash.xxh64 | None = xxhash.xxh64()
        self._flags, self._open = np.zeros(STRIP, bool), 0

    def add(self, numbers: np.ndarray) -> None:
        assert self._hash is not None
        self._hash.update(np.ascontiguousarray(numbers, "<i8").data)
        for strip, own in _by_strip(numbers // STRIP):
            if strip != self._open:
                self._close_strip()
                self._open = strip
            self._flags[numbers[own] - strip * STRIP] = True
            self.counts[strip] += own.stop - own.start

    def finish(self) -> "BitmapBuilder":
        assert self._hash is not None
        self._close_strip()
        self.digest, self._hash = self._hash.hexdigest(), None
        return self

    def fetch(self, strips: list[int]) -> None:
        pass

    def places(self, strip: int) -> np.ndarray:
        return unpack_bits(self.strips[strip])

    def _close_strip(self) -> None:
        if self._flags.any():
            self.strips[self._open] = pack_bits(self._flags)
            self._flags[:] = False


class Kept(Selection):
    """The parent's entries that are in a bitmap. It equals a `Picked` of the same entries."""

    def __init__(self, parent: Selection, bitmap: Bitmap) -> None:
        self._bitmap, self._starts = bitmap, np.append(0, bitmap.counts.cumsum(dtype=np.int64))
        self._inherit(parent, int(self._starts[-1]), "picked", bitmap.digest)
        self.is_ascending = parent.is_ascending

    def resolve(self, entries: np.ndarray, epoch: int) -> Resolved:
        order = entries.argsort(kind="stable")
        ascending, chosen = entries[order], np.empty(len(entries), np.int64)
        wanted = _by_strip(self._starts.searchsorted(ascending, "right") - 1)
        self._bitmap.fetch([strip for strip, _ in wanted])
        for strip, own in wanted:
            unpack = functools.partial(self._bitmap.places, strip)
            places = _unpacked.get((self._bitmap.digest, strip), unpack)
            within = places.take(ascending[own] - self._starts[strip])
            chosen[order[own]] = within.astype(np.int64) + strip * STRIP
        return self._parent.resolve(chosen, 0)


def _by_strip(strips: np.ndarray) -> list[tuple[int, slice]]:
    """Each of these ascending strips, with its stretch among them."""
    firsts = np.flatnonzero(np.diff(strips, prepend=-1))
    stretches = itertools.starmap(slice, itertools.pairwise([*firsts.tolist(), len(strips)]))
    return list(zip(strips[firsts].tolist(), stretches, strict=True))
