"""Read parts of an item's video or sound, without holding all of it."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from wdsload.errors import ChangedError, DataError
from wdsload.pack.files import open_file
from wdsload.pack.items import FileSlice, SourceFile
from wdsload.pack.stored.remote_files import is_read_in_parts
from wdsload.pack.stored.shard_fields import ShardField
from wdsload.storage.urls import redact

_MOST_HELD_BYTES = 64 * 2**20


@contextlib.contextmanager
def opened(value: Any) -> Iterator[BinaryIO]:
    """A field's value as a file. The error gives the cause alone."""
    try:
        with _opened(value) as file:
            yield file
    except ChangedError as error:
        raise SourceChanged(str(error)) from error


@contextlib.contextmanager
def _opened(value: Any) -> Iterator[BinaryIO]:
    if isinstance(value, ShardField):
        with value.remote.open_part(value.url, value.start, value.size) as file:
            yield file
        return
    is_plain = isinstance(value, SourceFile) and not value.archive and not value.convert
    if not is_plain or (value.remote and not is_read_in_parts(value.path)):
        yield io.BytesIO(_whole(value))
        return
    with contextlib.ExitStack() as stack:
        try:
            opening = (value.remote.open if value.remote else open_file)(value.path)
            file, *found = stack.enter_context(opening)
        except DataError as error:
            raise SourceChanged(f"{redact(value.path)}: {error}.") from error
        if found != [value.size, value.mtime_ns]:
            name = redact(value.path)
            raise SourceChanged(f"{name} changed while packing. Run the command again.")
        try:
            yield file
        except OSError as error:
            raise SourceChanged(f"{redact(value.path)}: cannot read it: {error}") from error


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
