"""Keep a table's long texts, lists and objects out of memory until their rows are reached."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from wdsload.common.csv_text import split_lines
from wdsload.pack.stored.byte_log import ByteLog

if TYPE_CHECKING:  # pyarrow is imported only when a table is read
    import pyarrow

_ROWS_AT_ONCE = 1024
_BULKY_CELL_BYTES = 128
_BULKY_PART_BYTES = 2**16


class BulkyCells:
    """Those of one table. The reader is left with nulls in their place."""

    def __init__(self, log: ByteLog) -> None:
        self._log = log
        self._parts: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)

    def keep(self, name: str, first: int, cells: "pyarrow.Array") -> "pyarrow.Array":
        import pyarrow

        from wdsload.columns.arrays import is_nested

        if cells.nbytes < max(_BULKY_PART_BYTES, _BULKY_CELL_BYTES * len(cells)):
            return cells
        batch, sink = pyarrow.record_batch([cells], ["cells"]), pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, batch.schema) as stream:
            stream.write_batch(batch)
        self._parts[name][first] = first + len(cells), self._log.add(sink.getvalue())
        return pyarrow.nulls(len(cells), None if is_nested(cells.type) else cells.type)

    def __contains__(self, name: str) -> bool:
        return bool(self._parts.get(name))

    def column(self, name: str, held: "pyarrow.Array") -> Sequence[Any]:
        """Lists and objects stay in Arrow, since as Python's they take many times the room."""
        from wdsload.columns.arrays import is_nested

        if name in self or is_nested(held.type):
            return _ArrowCells(held, self._parts[name], self._log)
        return held.to_pylist()


class LoggedLines(Sequence[str]):
    """The lines of a text that comes in pieces of whole lines. One piece is held at a time."""

    def __init__(self, log: ByteLog, pieces: Iterable[str]) -> None:
        self._log, self._numbers, self._bounds = log, list[int](), [0]
        for piece in filter(None, pieces):
            self._numbers.append(log.add(piece.encode()))
            self._bounds.append(self._bounds[-1] + piece.count("\n") + (piece[-1] != "\n"))
        self._first, self._lines = 0, list[str]()

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getitem__(self, line: Any) -> Any:
        if not 0 <= line - self._first < len(self._lines):
            line = range(len(self))[line]
            at = bisect.bisect_right(self._bounds, line) - 1
            self._first = self._bounds[at]
            self._lines = split_lines(self._log.read(self._numbers[at]).decode())
        return self._lines[line - self._first]


class _ArrowCells(Sequence[Any]):
    """`parts` has, by its first row, the end of each part that is in the log, and its number."""

    def __init__(
        self, held: "pyarrow.Array", parts: dict[int, tuple[int, int]], log: ByteLog
    ) -> None:
        self._held, self._parts, self._log = held, parts, log
        self._bounds = sorted({0, len(held), *parts, *(stop for stop, _ in parts.values())})
        self._latest = -1, held

    def __len__(self) -> int:
        return len(self._held)

    def __getitem__(self, row: Any) -> Any:
        at = bisect.bisect_right(self._bounds, row) - 1
        if self._latest[0] != at:
            self._latest = at, self._part(at)
        return self._latest[1][row - self._bounds[at]].as_py()

    def __iter__(self) -> Iterator[Any]:
        from wdsload.columns.arrays import DOCUMENTS, python_values

        for part in map(self._part, range(len(self._bounds) - 1)):
            for first in range(0, len(part), _ROWS_AT_ONCE):
                some = part.slice(first, _ROWS_AT_ONCE)
                yield from python_values(some) if some.type == DOCUMENTS else some.to_pylist()

    def _part(self, at: int) -> "pyarrow.Array":
        import pyarrow

        first, stop = self._bounds[at : at + 2]
        if first not in self._parts:
            return self._held[first:stop]
        return pyarrow.ipc.open_stream(self._log.read(self._parts[first][1])).read_next_batch()[0]
