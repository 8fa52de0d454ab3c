"""Bytes that wait on the driver's disk, so that memory holds only a number for each."""

import tempfile
from collections.abc import Sequence
from typing import Any

from wdsload.errors import StorageError

_HELD_BYTES = 2**22  # a small source needs no disk
_SIZE_BITS = 40


class ByteLog:
    """A temporary file that is only added to. It is gone once closed, or once its process ends."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115
        self.size, self._is_at_end = 0, True

    def add(self, data: Any) -> int:
        """Returns the number by which to `read` it."""
        start = self.size
        try:
            if not self._is_at_end:
                self._file.seek(start)
            self.size, self._is_at_end = start + self._file.write(data), True
        except OSError as error:
            raise _unwritable(error) from error
        return start << _SIZE_BITS | self.size - start

    def read(self, number: int) -> bytes:
        start, size = divmod(number, 1 << _SIZE_BITS)
        return self.part(start, start + size)

    def part(self, start: int, stop: int) -> bytes:
        try:
            self._file.seek(start)  # which writes what was still buffered
        except OSError as error:
            raise _unwritable(error) from error
        self._is_at_end = False
        return self._file.read(stop - start)

    def close(self) -> None:
        self._file.close()


class LoggedColumn(Sequence[Any]):
    """Cells, of which each number stands for bytes in the log."""

    def __init__(self, log: ByteLog, cells: Sequence[Any]) -> None:
        self._log, self._cells = log, cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, row: Any) -> Any:
        return self._log.read(cell) if type(cell := self._cells[row]) is int else cell


def _unwritable(error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with more room."
    )
