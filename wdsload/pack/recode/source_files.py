"""Read parts of an item's video or sound, without holding all of it."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from wdsload.errors import DataError
from wdsload.pack.items import FileSlice, SourceFile

_MOST_HELD_BYTES = 64 * 2**20


@contextlib.contextmanager
def opened(value: Any) -> Iterator[BinaryIO]:
    """A field's value as a file. The error gives the cause alone."""
    if not isinstance(value, SourceFile) or value.archive or value.convert:
        yield io.BytesIO(_whole(value))
        return
    try:
        with open(value.path, "rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (value.size, value.mtime_ns):
                raise SourceChanged(f"{value.path} changed while packing. Run the command again.")
            yield file
    except OSError as error:
        raise SourceChanged(f"{value.path}: cannot read it: {error.strerror}.") from error


class SourceChanged(DataError):
    """A file that passed its check cannot be read. That is no bad sample to be skipped."""


def _whole(value: bytes | SourceFile | FileSlice) -> bytes:
    if isinstance(value, bytes):
        return value
    if value.size > _MOST_HELD_BYTES:
        raise DataError(
            f"it is over {_MOST_HELD_BYTES >> 20} MiB and lies inside another file, so each "
            "segment would read all of it. Unpack it, and pack that file"
        )
    try:
        return value.read()
    except DataError as error:
        raise SourceChanged(str(error)) from error
