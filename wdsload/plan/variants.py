"""The variants that `expand` lists, kept in a few bytes each."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

BLOCK = 2**14  # variants that are stored together
_PLAIN = int, float, str, bytes, Enum, type(None)


class Variants:
    """Each comes back with its own type. All blocks but the last have `BLOCK` variants."""

    def __init__(self, blocks: Iterable[Sequence[Hashable]]) -> None:
        self._blocks = [(_stored(block), len(block)) for block in blocks]

    def take(self, entries: np.ndarray) -> np.ndarray:
        """In a tuple each, so that None can be a variant too."""
        order, taken = entries.argsort(kind="stable"), []
        blocks, rows = np.divmod(entries[order], BLOCK)
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1))
        for block, own in zip(blocks[firsts].tolist(), np.split(rows, firsts[1:]), strict=False):
            taken += self._blocks[block][0].take(own)
        variants = np.empty(len(entries), object)
        variants[order] = np.fromiter(zip(taken), object, len(taken))
        return variants

    def text(self) -> Iterator[str]:
        """The parts of the list's `_stable_text`."""
        yield "("
        for at, (stored, count) in enumerate(self._blocks):
            values = stored.take(np.arange(count))
            is_plain = set(map(type, values)) <= {int, float, str}
            yield "," * bool(at) + ",".join(map(repr if is_plain else _stable_text, values))
        yield ")"


class _Listed(NamedTuple):
    values: np.ndarray
    codes: np.ndarray | None = None  # into `values`, if those are the distinct ones
    is_numpy: bool = False  # whether the variants are numpy's numbers

    def take(self, rows: np.ndarray) -> list[Any]:
        values = self.values.take(rows if self.codes is None else self.codes.take(rows))
        return list(values) if self.is_numpy else values.tolist()


class _Tupled(NamedTuple):
    kind: Any  # tuple, or a named one
    parts: "list[_Listed | _Tupled]"

    def take(self, rows: np.ndarray) -> list[Any]:
        tuples = zip(*(part.take(rows) for part in self.parts), strict=True)
        return list(tuples if self.kind is tuple else map(self.kind._make, tuples))


def _stored(values: Sequence[Any]) -> _Listed | _Tupled:
    kinds = set(map(type, values))
    kind = kinds.pop() if len(kinds) == 1 else object
    is_tuple = kind is tuple or (kind.__bases__ == (tuple,) and hasattr(kind, "_make"))
    if is_tuple and values[0] and len(set(map(len, values))) == 1:
        return _Tupled(kind, [*map(_stored, zip(*values, strict=True))])
    is_numpy = issubclass(kind, np.number) and np.dtype(kind).kind in "iuf"
    if kind is int and max(map(abs, values)) < 2**63:
        numbers = np.array(values, np.int64)
        return _Listed(numbers.astype(np.min_scalar_type(-1 - int(abs(numbers).max()))))
    if kind is float or is_numpy:
        numbers = np.array(values, kind)
        # By their bytes, since -0.0 equals 0.0.
        distinct, codes = np.unique(numbers.view(f"V{numbers.itemsize}"), return_inverse=True)
        if 2 * len(distinct) > len(numbers):
            return _Listed(numbers, None, is_numpy)
        return _Listed(distinct.view(numbers.dtype), codes.astype(np.uint16), is_numpy)
    # 1, 1.0 and True are equal, but are not the same variant.
    keys = ((type(value), value, _stable_text(value)) for value in values)
    seen: dict[tuple[type, Hashable, str], int] = {}
    codes = np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.uint16)
    return _Listed(np.fromiter((value for _, value, _ in seen), object), codes)


def _stable_text(value: object) -> str:
    """The same in every process, which an address or the order of a set is not."""
    if isinstance(value, (tuple, list)):
        return f"({','.join(map(_stable_text, value))})"
    return repr(value) if isinstance(value, _PLAIN) else type(value).__name__
