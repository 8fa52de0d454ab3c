"""The files that are embedded in a Parquet table: checked and spooled, a few at a time."""

import contextlib
import json
import logging
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from wdsload.common.progress import progress_bar
from wdsload.errors import DataError, Error, StorageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.pack.checking import check_data
from wdsload.pack.files import stored_field
from wdsload.pack.items import SCRATCH_ADVICE, FileSlice, Media
from wdsload.pack.options import PackOptions
from wdsload.pack.sources.table.file_types import UNKNOWN_TYPE, content_type
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.pack.stored.shard_fields import ShardField
from wdsload.pack.tasks import run_tasks

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

log = logging.getLogger("wdsload")

_BYTES_PER_TASK = 32 << 20
_BYTES_PER_BATCH = 1 << 20


class EmbeddedFile(NamedTuple):
    """Stands in a row for a file's bytes. `media` is None if it is no image, or has a `fault`."""

    name: str | None
    extension: str
    content: FileSlice | ShardField
    media: Media | None
    fault: str


class ParquetColumns(NamedTuple):
    names: list[str]
    embedded: list[str]  # those that hold files
    marks: dict[str, str]  # what Hugging Face calls each column, such as Image or Audio
    class_names: dict[str, list[str]]


class ParquetPlace(NamedTuple):
    shown: str
    address: str
    remote: RemoteFiles | None = None
    is_copy: bool = False  # out of a zip


_Keep = Callable[[bytes], FileSlice | ShardField]


class _RowGroups(NamedTuple):
    path: ParquetPlace
    groups: list[int]
    columns: ParquetColumns
    spool: str  # the start of a path, or with `remote` of a URL
    remote: RemoteFiles | None
    decode: bool


@contextlib.contextmanager
def _opened(path: ParquetPlace) -> Iterator["pyarrow.parquet.ParquetFile"]:
    import pyarrow.parquet

    try:
        with contextlib.ExitStack() as stack:
            source: Any = path.address
            if path.remote:
                size = path.remote.store.stat(source).size
                source = stack.enter_context(path.remote.open_part(source, 0, size))
            # Without these two, a row group's images would all be in memory at once.
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
            yield stack.enter_context(file)
    except Error:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(
            f"{path.shown} is no Parquet file, or is damaged: {str(error).rstrip('.')}. "
            "Download it again; in a git clone, run git lfs pull."
        ) from error


def read_columns(path: ParquetPlace) -> ParquetColumns:
    with _opened(path) as file:
        schema = file.schema_arrow
    embedded = [field.name for field in schema if _is_file(field.type)]
    nested = [f.name for f in schema if f.name not in embedded and _holds_bytes(f.type)]
    if nested:
        log.warning(
            "%s: left out the column(s) %s: JSON cannot hold their bytes", path.shown, nested
        )
    features: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        described = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        features = {name: _item_feature(each) for name, each in described.items()}
    return ParquetColumns(
        [name for name in schema.names if name not in nested],
        embedded,
        {name: str(each.get("_type")) for name, each in features.items()},
        {name: each["names"] for name, each in features.items() if each.get("names")},
    )


def _item_feature(feature: Any) -> dict[str, Any]:
    """Hugging Face's description of a column or, if that holds lists, of their items."""
    inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return inner if isinstance(inner, dict) else {}


def _is_file(kind: "pyarrow.DataType") -> bool:
    """Plain bytes, Hugging Face's struct of `bytes` and `path`, or a list of either."""
    if "list" in str(kind).partition("<")[0]:
        kind = kind.value_type
    parts = {kind.field(at).name for at in range(kind.num_fields)}
    return _holds_bytes(kind) and parts in (set(), {"bytes"}, {"bytes", "path"})


def _holds_bytes(kind: "pyarrow.DataType") -> bool:
    parts = [kind.field(at).type for at in range(kind.num_fields)]
    return any(map(_holds_bytes, parts)) if parts else "binary" in str(kind)


def read_embedded(
    path: ParquetPlace,
    columns: ParquetColumns,
    spool: Callable[[], Path],
    bucket: str | None,
    decode: bool,
    options: PackOptions,
) -> dict[str, list[Any]]:
    """The columns that hold files. The spooled files' names start with `bucket` or `spool()`."""
    with _opened(path) as file:
        metadata = file.metadata
    runs: list[list[int]] = []
    size = _BYTES_PER_TASK
    for group in range(metadata.num_row_groups):
        if size >= _BYTES_PER_TASK:
            runs.append([])
            size = 0
        runs[-1].append(group)
        size += metadata.row_group(group).total_byte_size
    remote = RemoteFiles(options.storage_options) if bucket else None
    start = f"{bucket}{uuid.uuid4().hex}" if bucket else str(spool())
    tasks = (_RowGroups(path, groups, columns, start, remote, decode) for groups in runs)
    ray = None if bucket and path.is_copy else options.ray  # only this machine has the copy
    found: dict[str, list[Any]] = {name: [] for name in columns.embedded}
    with progress_bar("reading", metadata.num_rows, "row") as bar:
        for parts in run_tasks(_read_groups, tasks, workers=options.workers, ray=ray):
            for part in parts:
                bar.update(max(map(len, part.values()), default=0))
                for name, cells in part.items():
                    found[name] += cells
    return found


def _read_groups(task: _RowGroups) -> list[dict[str, list[Any]]]:
    parts = []
    with _spooling(f"{task.spool}-{task.groups[0]}", task.remote) as keep:
        for part in _batches(task):
            for name in task.columns.embedded:
                mark = task.columns.marks.get(name)
                part[name] = [_spooled(v, keep, mark, task.decode) for v in part[name]]
            parts.append(part)
    return parts


@contextlib.contextmanager
def _spooling(place: str, remote: RemoteFiles | None) -> Iterator[_Keep]:
    size = 0

    def keep(data: bytes) -> FileSlice | ShardField:
        nonlocal size
        start, size = size, size + len(data)
        file.write(data)
        if remote:
            return ShardField(place, start, len(data), xxhash.xxh64_intdigest(data), remote)
        return FileSlice(place, start, len(data), xxhash.xxh3_64_intdigest(data))

    try:
        with remote.store.create(place) if remote else open(place, "wb") as file:
            yield keep
    except Error:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write to {Path(place).parent}: {error.strerror}. {SCRATCH_ADVICE}"
        ) from error


def _batches(task: _RowGroups) -> Iterator[dict[str, list[Any]]]:
    with _opened(task.path) as file:
        first = file.metadata.row_group(task.groups[0])
        count = max(1, _BYTES_PER_BATCH * first.num_rows // max(1, first.total_byte_size))
        count = min(count, 64)  # sizes may be of a dictionary
        for batch in file.iter_batches(
            count, task.groups, task.columns.embedded, use_threads=False
        ):
            yield batch.to_pydict()


def _spooled(value: Any, keep: _Keep, mark: str | None, decode: bool) -> Any:
    """A struct with no bytes names a file on disk, and gives that path."""
    if isinstance(value, list):
        return [_spooled(each, keep, mark, decode) for each in value]
    data, name = (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)
    if data is None:
        return name
    content = keep(data)
    extension = content_type(data, stored_field(name or ""))
    if mark == "Image" and extension not in IMAGE_TYPES:
        extension = "jpg"  # whose check says what is wrong with it
    elif mark == "Audio" and extension in ("mp4", "webm", "mkv", UNKNOWN_TYPE):
        extension = "m4a" if extension == "mp4" else "oga"  # sounds are decoded by their content
    try:
        media = check_data(extension, data, decode=decode)
        return EmbeddedFile(name, extension, content, media, "")
    except DataError as error:
        return EmbeddedFile(name, extension, content, None, str(error))
