"""Read a whole tar from start to end: to index it, or to stream its samples."""

import logging
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

import xxhash

from wdsload.errors import DataError
from wdsload.format.index import MAX_KEY_BYTES, FieldLimitError, IndexBuilder, Media, encode_name
from wdsload.format.media_headers import UNKNOWN, VISUAL_TYPES, field_type, probe
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.grouping import Grouper
from wdsload.format.tar.members import Kind, Member, MemberReader
from wdsload.format.tar.unpacking import PlainTar
from wdsload.storage import Store, urls

log = logging.getLogger("wdsload")

MAX_PROBED_BYTES = 256 * 2**20
MAX_STREAMED_BYTES = 2 * 2**30

_Place = tuple[int, int, int, Media]  # offset, size, checksum, media size
_Known = TypeVar("_Known")


def scan(
    store: Store,
    url: str,
    *,
    on_error: str = "raise",
    group: str | None = None,
    open_copy: Callable[[], Callable[[bytes], object] | None] | None = None,
    cancel: threading.Event | None = None,
    progress: Callable[[int], object] | None = None,
) -> tuple[ShardEntry, bytes]:
    """Index a tar. If it cannot seek, `open_copy` may give a function for its plain bytes."""
    name = urls.redact(url)
    with (
        store.open_stream(url, cancel=cancel) as stream,
        closing(PlainTar(stream, name, cancel, progress)) as tar,
    ):
        can_seek = not (tar.is_compressed or urls.is_pipe(url))
        if open_copy and not can_seek:
            tar.copy = open_copy()
        reader = MemberReader(tar.file, name)
        skip = on_error == "skip"
        samples = Grouper(reader, name, _place_finder(reader), skip=skip, group=group, joins=True)
        builder = IndexBuilder()
        for row, key, fields in samples:
            cells = [(field, *place) for field, place in fields.items()]
            try:
                builder.add(encode_name(key), cells, row)
            except FieldLimitError as error:
                raise FieldLimitError(f"{name}, at sample {key[:200]!r}: {error}.") from error
            except ValueError as error:
                raise DataError(
                    f"{name}, at sample {key[:200]!r}: {error}. Pack these samples again."
                ) from error
        tar.drain()
    builder.drop({encode_name(key) for key in samples.withdrawn})
    entry, index = builder.build(url, tar.size, tar.head, partial=bool(samples.loss), group=group)
    if not can_seek:
        entry.size, entry.tar_size = tar.stored_size, tar.size
    if samples.loss:
        entry.loss = f"{name}, {samples.loss}"
    return entry, index


def stream_samples(
    store: Store,
    url: str,
    *,
    cancel: threading.Event | None = None,
    on_error: str = "raise",
    on_loss: Callable[[str], object] | None = None,
    group: str | None = None,
) -> Generator[tuple[str, dict[str, bytes]], None, None]:
    """Yield each sample's key and fields without an index."""
    runs = stream_runs(store, url, group, False, cancel=cancel, on_error=on_error, on_loss=on_loss)
    with closing(runs):
        for _, key, fields in runs:
            yield key, fields


def stream_runs(
    store: Store,
    url: str,
    group: str | None,
    joins: bool,
    *,
    cancel: threading.Event | None = None,
    on_error: str = "raise",
    on_loss: Callable[[str], object] | None = None,
) -> Generator[tuple[int, str, dict[str, bytes]], None, None]:
    """Yield what a `Grouper` does, with each field's bytes."""
    name = urls.redact(url)
    spans: dict[str, tuple[int, int]] = {}

    def load(member: Member, field: str | None) -> bytes | None:
        span = (member.offset, member.size) if member.kind is Kind.FILE else None
        if (span := _remember(spans, member, span)) is None or field is None:
            return None
        if span[1] > MAX_STREAMED_BYTES:
            raise DataError(
                f"{name}: {member.name[:200]!r} claims {span[1]:,} bytes, over the limit of "
                f"{MAX_STREAMED_BYTES >> 30} GiB for index=False. Check the shard."
            )
        if member.kind is Kind.FILE:
            return b"".join(reader.chunks())
        if tar.is_compressed or urls.is_pipe(url):
            raise DataError(
                f"{name}: {member.name[:200]!r} is a hard link, and this stream cannot go back to "
                "its data. Open it with index=True, or make the tar with --hard-dereference."
            )
        data = store.read_range(url, span[0], sum(span), cancel=cancel).data if span[1] else b""
        return bytes(data) if len(data) == span[1] else None

    with (
        store.open_stream(url, cancel=cancel) as stream,
        closing(PlainTar(stream, name, cancel)) as tar,
    ):
        reader = MemberReader(tar.file, name)
        samples = Grouper(reader, name, load, skip=on_error == "skip", group=group, joins=joins)
        yield from samples
    if samples.loss:
        log.warning("Samples are left out of %s, %s.", name, samples.loss)
        if on_loss:
            on_loss(f"{name}, {samples.loss}.")


def _place_finder(reader: MemberReader) -> Callable[[Member, str | None], _Place | None]:
    places: dict[str, _Place] = {}

    def find(member: Member, field: str | None) -> _Place | None:
        if member.kind is not Kind.FILE:
            return _remember(places, member, None)
        if field and field_type(field) in VISUAL_TYPES and member.size <= MAX_PROBED_BYTES:
            data = b"".join(reader.chunks())
            checksum, media = xxhash.xxh64_intdigest(data), probe(field, data)
        else:
            running = xxhash.xxh64()
            for chunk in reader.chunks():
                running.update(chunk)
            checksum, media = running.intdigest(), UNKNOWN
        return _remember(places, member, (member.offset, member.size, checksum, media))

    return find


def _remember(known: dict[str, _Known], member: Member, value: _Known | None) -> _Known | None:
    """Note a file's value for later hard links. Without a value, follow the member's own link."""
    if value is None:
        value = known.get(member.detail.removeprefix("./"))
    if value is not None and len(member.name) <= 2 * MAX_KEY_BYTES:
        known[member.name.removeprefix("./")] = value
    return value
