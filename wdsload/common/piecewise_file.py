"""A read-only file whose bytes are fetched as they are asked for."""

import io
from typing import Any


class PiecewiseFile(io.RawIOBase):
    """A subclass says where its bytes come from, with `piece`."""

    def __init__(self, size: int) -> None:
        self._size, self._at = size, 0

    def piece(self, start: int, stop: int) -> bytes:
        """These bytes, or the first of them. None at all ends the read."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("a place before the start of the file")
        self._at = place
        return place

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._at + size, self._size)
        pieces = []
        while self._at < stop and (piece := self.piece(self._at, stop)):
            pieces.append(piece)
            self._at += len(piece)
        return b"".join(pieces)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
