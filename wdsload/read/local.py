"""Copy a chunk's bytes into one buffer, checking each field against its checksum."""

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from wdsload import native
from wdsload.dataset.dataset import Shard
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import StorageError
from wdsload.read.exclusions import Barriers
from wdsload.read.samples import BadSamples, Samples
from wdsload.spec.definition import Branch
from wdsload.storage.process_resources import descriptor_share, shared

Arena = Callable[[int], np.ndarray]  # at least that many bytes, valid until the next call
KeptFiles = dict[int, tuple[tuple[int, ...], bytes]]  # shard -> its version and content
_SHARD_BITS = 40
_FILES_AT_ONCE = 32
_TINY_SAMPLE_BYTES = 4096  # below this, a system call costs more than all the rest
_REINDEX = "if it was replaced on purpose, run `wdsload index` on its folder"


class ChunkBytes:
    """Where a chunk's fields go: slot by slot, so that equal-sized values form one array."""

    def __init__(self, samples: Samples, arena: Arena) -> None:
        self._cells = samples.cells
        sizes = np.maximum(samples.cells["size"].T, 0, order="C")
        twins = _twins(samples, sizes)
        if twins:  # a field that fills several slots is read once
            self._cells = self._cells.copy()
            self._cells["size"][:, list(twins)], sizes[list(twins)] = -1, 0
        self.offsets = sizes.cumsum().reshape(sizes.shape) - sizes
        for slot, first in twins.items():
            self.offsets[slot] = self.offsets[first]
        self.nbytes = int(sizes.sum())
        self.data = arena(self.nbytes)

    def gather(
        self,
        contents: Sequence[int | bytes | bytearray | memoryview],
        holder: np.ndarray,
        bases: np.ndarray | int,
        rows: np.ndarray | slice,
    ) -> dict[int, tuple[int, int]]:
        """Copy these rows, whose contents start at `bases`. Returns row -> (slot, status)."""
        cells = self._cells[rows] if isinstance(rows, slice) else self._cells.take(rows, 0)
        slots = cells.shape[1]
        status = native.gather(
            contents,
            holder.repeat(slots),
            (cells["offset"] - np.reshape(bases, (-1, 1))).reshape(-1),
            cells["size"].reshape(-1),
            cells["checksum"].reshape(-1),
            self.data,
            self.offsets.T[rows].reshape(-1),
        )
        if not np.count_nonzero(status):
            return {}
        numbers = np.arange(len(self._cells))[rows]
        failed = np.flatnonzero(status)[::-1].tolist()
        return {int(numbers[at // slots]): (at % slots, int(status[at])) for at in failed}


def _twins(samples: Samples, sizes: np.ndarray) -> dict[int, int]:
    """Each slot that has the bytes of an earlier one in every row, and that one."""
    firsts: dict[int, int] = {}
    twins, chosen = {}, samples.chosen
    for slot, field in enumerate(chosen[:1].ravel().tolist()):
        if (first := firsts.setdefault(field, slot)) == slot:
            continue
        if (chosen[:, slot] == chosen[:, first]).all() and (sizes[slot] == sizes[first]).all():
            twins[slot] = first
    return twins


class FieldReader(ABC):
    """Gets the bytes of rows, for any number of threads at once. It lives for one pass."""

    barriers: Barriers | None = None

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._branches = branches

    @abstractmethod
    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        """Raises BadSamples for damaged data, and StorageError when storage is at fault."""

    def release(self, samples: Samples) -> None:  # noqa: B027
        """These samples will not be read again."""

    def stop(self) -> None:  # noqa: B027
        """Wake whoever waits for data. The pass's cancel event is set already."""

    def close(self) -> None:  # noqa: B027
        """Free threads and files."""

    def _sections(self, ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Spans may share a request if these numbers are equal."""
        return ids if self.barriers is None else self.barriers.sections(ids, starts)

    def _size_fault(self, branch: int, shard: Shard, size: int) -> str | None:
        """With on_error="skip" the checksums decide, so that intact samples are kept."""
        if size == shard.size or self._branches[branch].max_bad_share is not None:
            return None
        how = "was cut short or replaced" if size < shard.size else "was replaced or added to"
        return (
            f"the shard has {size:,} bytes, but had {shard.size:,} when it was indexed, so it "
            f"{how} ({_REINDEX})"
        )

    def _cause(self, samples: Samples, row: int, slot: int, status: int, shard_size: int) -> str:
        field, cell = samples.field(row, slot), samples.cells[row, slot]
        if status == 1:
            return (
                f"field {field!r} ends at byte {cell['offset'] + cell['size']:,}, but the shard "
                f"has {shard_size:,} bytes, so it was cut short"
            )
        return (
            f"field {field!r} does not match its checksum, so the shard is damaged or its index "
            f"is stale ({_REINDEX})"
        )


def shard_ids(samples: Samples) -> np.ndarray:
    return (samples.info["branch"] << _SHARD_BITS) | samples.info["shard"]


def branch_and_shard(shard_id: int) -> tuple[int, int]:
    return divmod(shard_id, 1 << _SHARD_BITS)


class _File:
    """Closed when the last reader lets go, so that eviction cannot pull it from under one."""

    descriptor = -1
    content = b""  # the whole file, where it is kept in memory

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.fault: str | None = None
        try:
            self.descriptor = os.open(shard.url.removeprefix("file://"), os.O_RDONLY)
        except FileNotFoundError:
            self.fault = "the shard is missing"
        except OSError as error:
            raise StorageError(f"{shard.name} cannot be opened: {error.strerror}.") from error

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def keep(self, kept: KeptFiles, shard_id: int) -> None:
        """Read the file whole, unless `kept` has it from an earlier pass and it is unchanged."""
        status = os.fstat(self.descriptor)
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if kept.get(shard_id, (None,))[0] != version:
            with contextlib.suppress(OSError):  # reading a sample then names the fault
                kept[shard_id] = version, os.pread(self.descriptor, self.shard.size, 0)
        if kept.get(shard_id, (None,))[0] == version:
            self.content = kept[shard_id][1]

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class _OpenFiles:
    """Bounds the files of all readers in a process. The reader that holds most gives one up."""

    def __init__(self) -> None:
        self._readers: dict[int, dict[int, _File]] = {}
        self._lock = threading.Lock()

    def add(self, files: dict[int, _File], shard_id: int, file: _File, most: int) -> None:
        with self._lock:
            readers = (self._readers | {id(files): files}).values()
            self._readers[id(files)] = files
            if sum(map(len, readers)) >= most and (fullest := max(readers, key=len)):
                del fullest[next(iter(fullest))]
            files[shard_id] = file

    def forget(self, files: dict[int, _File], shard_id: int) -> None:
        with self._lock:
            files.pop(shard_id, None)

    def drop(self, files: dict[int, _File]) -> None:
        self._readers.pop(id(files), None)  # takes no lock, as a finaliser may call it


class LocalReader(FieldReader):
    """Reads with pread, in the thread that decodes: a mapped file would crash when cut short."""

    def __init__(self, branches: Sequence[Branch], kept: KeptFiles | None) -> None:
        """Shards of tiny samples are read whole into `kept`, if that is given."""
        super().__init__(branches)
        self._kept = kept
        self._most_files = descriptor_share()
        self._open = shared("local shards", _OpenFiles)
        self._files: dict[int, _File] = {}

    def read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        try:
            return self._read(samples, arena)
        except BadSamples as bad:  # the damage may be in the cache's copy of a compressed shard
            if not sum(map(self._renew, set(shard_ids(samples)[[*bad.causes]].tolist()))):
                raise
        return self._read(samples, arena)

    def _renew(self, shard_id: int) -> bool:
        branch, number = branch_and_shard(shard_id)
        if is_copy := DatasetReader(self._branches[branch].indexed()).renew_copy(number):
            self._open.forget(self._files, shard_id)
        return is_copy

    def _read(self, samples: Samples, arena: Arena) -> ChunkBytes:
        stored = ChunkBytes(samples, arena)
        ids = shard_ids(samples)
        distinct = sorted(set(ids.tolist()))
        holder = np.searchsorted(distinct, ids)
        causes: dict[int, str] = {}
        # Files in a thread's hands stay open though they are evicted.
        at_once = min(max(self._most_files // (2 * threading.active_count()), 1), _FILES_AT_ONCE)
        for first in range(0, len(distinct), at_once):
            files = [self._file(each) for each in distinct[first : first + at_once]]
            rows: np.ndarray | slice = slice(None)
            if len(files) < len(distinct):
                rows = np.flatnonzero((holder >= first) & (holder < first + len(files)))
            if stored.nbytes < _TINY_SAMPLE_BYTES * len(samples) and not files[0].content:
                # In storage order, neighbours in a run come from one system call.
                own = np.arange(len(samples))[rows]
                rows = own[((holder[own] << _SHARD_BITS) | samples.info["number"][own]).argsort()]
            contents = [b"" if file.fault else file.content or file.descriptor for file in files]
            failures = stored.gather(contents, holder[rows] - first, 0, rows)
            for row, (slot, status) in failures.items():
                file = files[holder[row] - first]
                if status < 0:
                    raise StorageError(
                        f"{file.shard.name}, sample {samples.key(row)!r}: reading failed "
                        f"({os.strerror(-status)}). Check the disk or the mount."
                    )
                causes[row] = file.fault or self._cause(samples, row, slot, status, file.size)
        if causes:
            raise BadSamples(causes)
        return stored

    def _file(self, shard_id: int) -> _File:
        if (file := self._files.get(shard_id)) is None:
            branch, number = branch_and_shard(shard_id)
            file = _File(DatasetReader(self._branches[branch].indexed()).shard(number))
            file.fault = file.fault or self._size_fault(branch, file.shard, file.size)
            is_tiny = file.shard.size < _TINY_SAMPLE_BYTES * file.shard.count
            is_barred = self.barriers is not None and shard_id in self.barriers
            if self._kept is not None and is_tiny and not (file.fault or is_barred):
                file.keep(self._kept, shard_id)
            self._open.add(self._files, shard_id, file, self._most_files)
        return file

    def close(self) -> None:
        self._open.drop(self._files)
        self._files = {}
