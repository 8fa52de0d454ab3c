"""Read one shard from end to end, and name all that is wrong with it."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from wdsload.errors import DataError, NotFoundError
from wdsload.format import index
from wdsload.format.media_headers import RECORDED_TYPES, field_type
from wdsload.format.shard_list import ShardEntry
from wdsload.format.tar.scan import stream_runs
from wdsload.ops.decode.fields import decode_field
from wdsload.ops.decode.video import FRAMES_TYPE
from wdsload.pack.checking import check_data, measure
from wdsload.spec.stages import Decode
from wdsload.storage import Store, urls

_READ_BYTES = 8 << 20


class Task(NamedTuple):
    store: Store
    url: str
    entry: ShardEntry | None  # what the manifest says, if there is one
    index_url: str | None
    decode: bool


class Problem(NamedTuple):
    shard: str
    key: str | None
    cause: str


class Checked(NamedTuple):
    keys: np.ndarray
    problems: list[Problem]
    had_checksums: bool


def check_shard(task: Task) -> Checked:
    check = _Check(task)
    try:
        check.run()
    except NotFoundError:
        lost = f", with its {task.entry.count:,} samples" if task.entry else ""
        check.report(None, f"the shard is missing{lost}")
    finally:
        task.store.close()
    keys = np.array(check.keys, "S") if check.expected is None else check.expected.keys
    return Checked(keys, list(dict.fromkeys(check.problems)), check.expected is not None)


class _Index(NamedTuple):
    fields: tuple[str, ...]
    keys: np.ndarray
    cells: np.ndarray

    def present(self, row: int) -> Iterator[tuple[str, int, int, int]]:
        """Each field's name, offset, size and checksum."""
        for field, cell in zip(self.fields, self.cells[row].tolist(), strict=True):
            if cell[1] >= 0:
                yield field, cell[0], cell[1], cell[2]


class _Check:
    def __init__(self, task: Task) -> None:
        self.task, self.name = task, urls.redact(task.url)
        self.problems: list[Problem] = []
        self.keys: list[bytes] = []
        self.expected: _Index | None = None
        self._group = task.entry.group if task.entry else None
        self._with_frames: set[str] = set()  # only the index tells a zip of frames from any zip
        self._window = 0, b"", sys.maxsize  # where it starts, its bytes, and the size of the shard

    def report(self, key: str | None, cause: str) -> None:
        self.problems.append(Problem(self.name, key, cause))

    def run(self) -> None:
        store, url, entry, index_url, _ = self.task
        if entry and (size := store.stat(url).size) != entry.size:
            self.report(None, f"it has {size:,} bytes, but the manifest says {entry.size:,}")
        self.expected = expected = self._read_index(index_url) if index_url else None
        if expected is None:
            self._check_without_index()
            return
        columns = np.flatnonzero(expected.cells["frames"].any(axis=0)).tolist()
        self._with_frames = {expected.fields[column] for column in columns}
        unconfirmed = (expected.cells["size"] >= 0).sum(axis=1)  # each sample's fields
        extra = 0
        for row, key, fields in self._runs():
            if row >= len(unconfirmed):
                extra = max(extra, row + 1 - len(unconfirmed))
            elif index.encode_name(key) == expected.keys[row]:
                found = {(field, xxhash.xxh64_intdigest(data)) for field, data in fields.items()}
                if found <= {(cell[0], cell[3]) for cell in expected.present(row)}:
                    unconfirmed[row] -= len(found)
                    self._decode(key, fields)
        if extra:
            self.report(None, f"it has {extra:,} more samples than its index, which is stale")
        # The loader reads by offset, so samples behind a damaged header may still be whole.
        for row in np.flatnonzero(unconfirmed).tolist():
            self._check_in_place(expected, row)
        if unconfirmed.any() and not self.problems:
            self.report(None, "its names are no longer those in its index")

    def _read_index(self, url: str) -> _Index | None:
        entry = self.task.entry
        try:
            data = self.task.store.read(url, limit=index.MAX_FILE_BYTES)
            found = _Index(*index.read_index(data))
            if entry is None or index.describe(entry.name, data).digest == entry.digest:
                self._group = index.read_header(data).group
                return found
            cause = "it and the manifest describe different shards"
        except NotFoundError:
            cause = "it is missing"
        except DataError as error:
            cause = str(error)
        self.report(None, f"its index cannot be used, as {cause}. Rebuild it: wdsload index")
        return None

    def _runs(self) -> Iterator[tuple[int, str, dict[str, bytes]]]:
        try:
            yield from stream_runs(self.task.store, self.task.url, self._group, joins=True)
        except DataError as error:
            cause = error.problem.removeprefix(self.name)
            self.report(None, cause.strip(",: "))

    def _check_without_index(self) -> None:
        known = len(self.problems)
        for row, key, fields in self._runs():
            if row == len(self.keys):
                self.keys.append(index.encode_name(key))
            self._decode(key, fields)
        if len(self.problems) > known and self.problems[-1].key is None and self.task.url != "-":
            self._check_past_damage()

    def _check_past_damage(self) -> None:
        seen, count = set(self.keys), 0
        runs = stream_runs(self.task.store, self.task.url, self._group, joins=True, on_error="skip")
        try:
            for row, key, fields in runs:
                if index.encode_name(key) not in seen:
                    if row >= count:
                        self.keys.append(index.encode_name(key))
                    self._decode(key, fields)
                count = max(count, row + 1)
        except DataError:
            pass  # the damage that was just reported

    def _check_in_place(self, expected: _Index, row: int) -> None:
        key = index.decode_name(expected.keys[row])
        if self.task.entry and self.task.entry.tar_size is not None:
            self.report(key, "it is lost, or not as it was when indexed")
            return
        fields, causes = {}, []
        for field, offset, size, checksum in expected.present(row):
            fields[field] = data = self._read(offset, size)
            if len(data) < size:
                causes.append(f"field {field!r} is cut off")
            elif xxhash.xxh64_intdigest(data) != checksum:
                causes.append(f"field {field!r} fails its checksum")
        if causes:
            self.report(key, "; ".join(causes))
        else:
            self._decode(key, fields)

    def _read(self, offset: int, size: int) -> bytes:
        start, data, end = self._window
        if offset < end and not start <= offset <= start + len(data) - min(size, end - offset):
            stop = offset + max(size, _READ_BYTES)
            fetched = self.task.store.read_range(self.task.url, offset, stop)
            self._window = start, data, _ = offset, bytes(fetched.data), fetched.object_size
        return data[offset - start : offset - start + size] if offset < end else b""

    def _decode(self, key: str, fields: dict[str, bytes]) -> None:
        for field, data in fields.items() if self.task.decode else ():
            try:
                _decode(field, data, field in self._with_frames)
            except DataError as error:
                self.report(key, f"field {field!r} does not decode: {error}")


def _decode(field: str, data: bytes, has_frames: bool) -> None:
    """Decode as the loader does by default, and audio too. A pickle is never opened."""
    if field_type(field) in RECORDED_TYPES:
        check_data(field, data, decode=True)
    elif has_frames and field_type(field) == FRAMES_TYPE:
        measure(field, data, decode=True)
    else:
        decode_field(field, data, Decode())
