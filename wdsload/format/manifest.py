"""The manifest: a dataset's splits, shards and metadata, in a file that wids reads too.

Opening a dataset reads the manifest alone, and writers publish it last.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from wdsload.errors import DataError, NotFoundError, OutageError, StorageError, UsageError
from wdsload.format import upgrade
from wdsload.format.checked_json import parse_stored
from wdsload.format.index import INDEX_SUFFIX, MAX_FIELDS, MAX_KEY_BYTES, FieldLimitError
from wdsload.format.shard_list import (
    TABLE_SUFFIX,
    ShardEntry,
    ShardTable,
    is_plain_name,
    locate,
    to_record,
)
from wdsload.storage import Store, urls

MANIFEST_NAME = "shardindex.json"
OWN_MANIFEST_NAME = "wdsload.json"  # used where MANIFEST_NAME is another program's
UNFINISHED_NAME = "wdsload.unfinished"
VERSION = 1
SIDE_SUFFIXES = TABLE_SUFFIX, ".shardlist.json"
MAX_INLINE_SHARDS = 20_000
MAX_MANIFEST_BYTES = 256 * 2**20

_WIDS = {"__kind__": "wids-shard-index-v1", "wids_version": 1}


@dataclass
class Split:
    """The shards of one split in stored order, and what is true of them all."""

    table: ShardTable
    fields: dict[str, int]  # how many samples have each field
    key_width: int
    indexed: bool = False  # the tars are another program's, and may change without the manifest
    listed: list[str] = field(default_factory=list)  # the folders and globs that found them
    losses: list[str] = field(default_factory=list)
    lacks_scattered: bool = False  # among the losses are samples that a new index would have
    jobs: list[str] = field(default_factory=list)  # the names of the writes that it came from
    classes: list[Any] | None = None  # if a rewrite of another split has changed the dataset's

    def __post_init__(self) -> None:
        if len(self.fields) > MAX_FIELDS:
            raise FieldLimitError(
                f"The shards from {urls.redact(self.table[0].name)} on have {len(self.fields):,} "
                f"different field names, and the limit is {MAX_FIELDS:,}. By default, all that "
                "follows a file name's first dot is the field."
            )

    @classmethod
    def of(cls, entries: Sequence[ShardEntry]) -> "Split":
        fields: Counter[str] = Counter()
        for entry in entries:
            fields.update(entry.fields)
        return cls(
            ShardTable.from_records([to_record(entry) for entry in entries]),
            dict(sorted(fields.items())),
            max((entry.key_width for entry in entries), default=1),
            losses=[entry.loss for entry in entries if entry.loss],
        )

    def extended(self, more: "Split") -> "Split":
        """This split, followed by the shards of another."""
        entries = self.table.entries() + more.table.entries()
        return replace(
            self,
            table=ShardTable.from_records([to_record(entry) for entry in entries]),
            fields=dict(sorted((Counter(self.fields) + Counter(more.fields)).items())),
            key_width=max(self.key_width, more.key_width),
            losses=self.losses + more.losses,
        )


class Manifest:
    """A parsed manifest of ours. A split's shards are read when it is asked for."""

    def __init__(self, store: Store, url: str, document: dict[str, Any]) -> None:
        self.url = url
        self.folder = urls.parent(url)
        self._store = store
        self._document = document
        with self._parsing():
            version = _typed(document, "wdsload_version", int)
            if version > VERSION:
                raise DataError(
                    f"{urls.redact(url)} has format version {version}, and this wdsload reads "
                    f"version {VERSION}. Upgrade wdsload."
                )
            self.metadata: dict[str, Any] = _typed(document, "metadata", dict)
            self._splits: dict[str, Any] = _typed(document, "splits", dict)
            self.split_names = list(self._splits)
            if not self._splits:
                raise ValueError("it has no splits")

    def split(self, name: str) -> Split:
        with self._parsing():
            stored = _typed(self._splits, name, dict)
            if "table" in stored:
                table = self._read_table(stored)
            else:
                is_default = name == self._document["default_split"]
                records = _typed(self._document if is_default else stored, "shardlist", list)
                table = ShardTable.from_records(records)
                if b"pipe:" in table.data:
                    for record in records:
                        locate(self.folder, record["url"])
            count, key_width = _typed(stored, "nsamples", int), _typed(stored, "key_width", int)
            if count != (total := int(table.counts.sum())):
                raise ValueError(f"split {name!r} claims {count:,} samples; its shards {total:,}")
            fields = _typed(stored, "fields", dict)
            listed, losses = stored.get("listed", []), stored.get("losses", [])
            jobs = stored.get("jobs", [])
            if not (
                0 < key_width <= MAX_KEY_BYTES
                and len(fields) <= MAX_FIELDS
                and all(type(n) is int and 0 <= n <= count for n in fields.values())
                and all(isinstance(text, str) for text in listed + losses + jobs)
            ):
                raise ValueError(f"the description of split {name!r} is impossible")
            split = Split(table, fields, key_width, bool(stored.get("indexed")), listed, losses)
            split.jobs, split.classes = jobs, self._own_classes(name)
            split.lacks_scattered = bool(upgrade.split(stored)["lacks_scattered"])
            return split

    def for_split(self, name: str) -> "Manifest":
        """This manifest, with the classes by which that split is numbered."""
        own = copy.copy(self)
        if (classes := self._own_classes(name)) is not None:
            own.metadata = self.metadata | {"classes": classes}
        return own

    def splits(self) -> dict[str, Split]:
        return {name: self.split(name) for name in self.split_names}

    def side_files(self) -> set[str]:
        """The names of the files in which large splits list their shards."""
        splits = [split for split in self._splits.values() if isinstance(split, dict)]
        names = [split.get(key) for split in splits for key in ("table", "wids_list")]
        return {name for name in names if isinstance(name, str) and name.endswith(SIDE_SUFFIXES)}

    def stored_files(self) -> set[str]:
        """The names of the files that the metadata lists, such as a tokenizer."""
        names = self.metadata.get("files")
        listed = names if isinstance(names, list) else []
        return {name for name in listed if isinstance(name, str) and is_plain_name(name)}

    def files(self) -> set[str]:
        """The names of all that the dataset consists of, but for the manifest itself."""
        entries = [entry for split in self.splits().values() for entry in split.table.entries()]
        shards = {name for e in entries for name in (e.name, e.index or e.name + INDEX_SUFFIX)}
        return shards | self.side_files() | self.stored_files()

    def _own_classes(self, name: str) -> list[Any] | None:
        stored = self._splits.get(name)
        return stored.get("classes") if isinstance(stored, dict) else None

    def _read_table(self, stored: dict[str, Any]) -> ShardTable:
        url = locate(self.folder, _typed(stored, "table", str))
        try:
            data = self._store.read(url, limit=4 * MAX_MANIFEST_BYTES)
        except NotFoundError:
            raise ValueError(f"its shard table {urls.redact(url)} is missing") from None
        if xxhash.xxh3_128_hexdigest(data) != stored["table_digest"]:
            raise ValueError(f"its shard table {urls.redact(url)} fails its checksum")
        return ShardTable(data)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise _damaged(self.url, cause) from error


def default_split(names: Iterable[str]) -> str | None:
    """The only split, else `train`, else None."""
    names = list(names)
    return names[0] if len(names) == 1 else "train" if "train" in names else None


def check_split_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(
            f"{name!r} cannot name a split. Use up to 64 letters, digits, '_', '-' and '.'."
        )


def read_document(store: Store, url: str) -> dict[str, Any]:
    """The JSON object at `url`, whoever wrote it."""
    data = store.read(url, limit=MAX_MANIFEST_BYTES)
    try:
        document = parse_stored(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"The manifest {urls.redact(url)} cannot be used: line {line} is not UTF-8. Save the "
            "file again as UTF-8."
        ) from error
    except ValueError as error:
        raise _damaged(url, f"it is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise _damaged(url, "it is not a JSON object")
    return document


def is_ours(document: Mapping[str, Any]) -> bool:
    return "wdsload_version" in document


def find(store: Store, folder: str) -> tuple[Manifest | None, dict[str, Any] | None]:
    """Our manifest in `folder`, and another program's shardindex.json, where they exist."""
    ours, foreign, refusal = look_in(store, folder)
    if refusal:
        raise refusal
    return ours, foreign


def look_in(
    store: Store, folder: str
) -> tuple[Manifest | None, dict[str, Any] | None, StorageError | None]:
    """As `find`, but a refusal is an answer too: the folder may be something else."""
    foreign, problem = None, None
    for name in (MANIFEST_NAME, OWN_MANIFEST_NAME):
        url = urls.join(folder, name)
        try:
            document = read_document(store, url)
        except NotFoundError:
            continue
        except OutageError:
            raise
        except (DataError, StorageError) as error:
            # A bucket that may not be listed answers "forbidden" for a missing file.
            if foreign is None or isinstance(error, DataError):
                problem = problem or error
            continue
        if is_ours(document):
            return Manifest(store, url, document), foreign, None
        if name == OWN_MANIFEST_NAME:
            raise _damaged(url, "'wdsload_version' is missing")
        foreign = document
    if isinstance(problem, DataError):
        raise problem
    return None, foreign, problem


def exists(store: Store, url: str) -> bool:
    try:
        store.stat(url)
    except NotFoundError:
        return False
    return True


def publish(
    store: Store, folder: str, splits: Mapping[str, Sequence[ShardEntry]], metadata: dict[str, Any]
) -> None:
    """Make a new folder, which nobody else reads or writes yet, a dataset of these splits."""
    data, files = render({name: Split.of(entries) for name, entries in splits.items()}, metadata)
    for name, content in (files | {MANIFEST_NAME: data}).items():
        store.write(urls.join(folder, name), content)


def render(splits: Mapping[str, Split], metadata: dict[str, Any]) -> tuple[bytes, dict[str, bytes]]:
    """The manifest's file, and those in which its large splits list their shards."""
    document, files = describe_splits(splits)
    return _to_json(document | {"metadata": metadata}), files


def own_name(store: Store, folder: str, previous: Manifest | None) -> str:
    """The name for our manifest, which leaves another program's alone."""
    if previous:
        return urls.basename(previous.url)
    is_taken = is_foreign_file(store, urls.join(folder, MANIFEST_NAME))
    return OWN_MANIFEST_NAME if is_taken else MANIFEST_NAME


def refuse_unstorable(shards: Iterable[str]) -> None:
    for url in shards:
        if urls.is_pipe(url) or urls.redact(url) != url:
            raise UsageError(
                f"{urls.redact(url)} cannot be stored in a manifest, which holds no commands, "
                "passwords or signatures. Give the shards' plain URLs, such as s3://bucket/data."
            )


def is_foreign_file(store: Store, url: str) -> bool:
    """Whether another program's file lies at `url`. Ours are known even when they are damaged."""
    try:
        data = store.read(url, limit=MAX_MANIFEST_BYTES)
    except NotFoundError:
        return False
    return bool(data) and b"wdsload_version" not in data


def describe_splits(
    splits: Mapping[str, Split], prefix: str = ""
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A manifest, and the files that its large splits need, whose names begin with `prefix`."""
    default = default_split(splits) or min(splits)
    document: dict[str, Any] = {"wdsload_version": VERSION, **_WIDS, "default_split": default}
    described, files = {}, {}
    for name, split in sorted(splits.items()):
        stored: dict[str, Any] = {
            "nsamples": int(split.table.counts.sum()),
            "fields": split.fields,
            "key_width": split.key_width,
        }
        optional = {"indexed": split.indexed, "listed": split.listed, "losses": split.losses}
        optional |= {"jobs": split.jobs, "classes": split.classes}
        stored |= {key: value for key, value in optional.items() if value}
        if split.losses:
            stored["lacks_scattered"] = split.lacks_scattered
        records = [to_record(entry) for entry in split.table.entries()]
        if len(records) <= MAX_INLINE_SHARDS:
            (document if name == default else stored)["shardlist"] = records
        else:
            # Named by content, so that the manifest alone switches from one list to the next.
            digest = xxhash.xxh3_128_hexdigest(split.table.data)
            table, wids_list = (f"{prefix}{digest[:16]}{suffix}" for suffix in SIDE_SUFFIXES)
            brief = [{key: r[key] for key in ("url", "nsamples", "filesize")} for r in records]
            files[table] = split.table.data
            files[wids_list] = _to_json(_WIDS | {"shardlist": brief}, None)
            stored |= {"table": table, "table_digest": digest, "wids_list": wids_list}
            if name == default:
                document |= {"shardlist": [], "datasets": [{"source_url": wids_list}]}
        described[name] = stored
    return document | {"splits": described}, files


def _to_json(document: dict[str, Any], indent: int | None = 1) -> bytes:
    return json.dumps(document, indent=indent).encode() + b"\n"


def _typed(mapping: Mapping[str, Any], key: str, kind: type) -> Any:
    if type(mapping[key]) is not kind:
        raise ValueError(f"{key!r} should be of type {kind.__name__}")
    return mapping[key]


def _damaged(url: str, cause: str) -> DataError:
    return DataError(
        f"The manifest {urls.redact(url)} cannot be used: {cause}. Copy it again, or delete it "
        f"and run `wdsload index {urls.redact(urls.parent(url))}`."
    )
