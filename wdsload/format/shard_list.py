"""A split's list of shards, held in arrays so that its size costs no Python objects."""

import json
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wdsload.errors import DataError
from wdsload.format.tar.names import GROUPS
from wdsload.storage import urls

TABLE_SUFFIX = ".wdstab"
VERSION = 1

_MAGIC = b"WDSTAB"
_HEADER = struct.Struct("<6sHQ")
_BYTES_PER_SHARD = 8 + 4 + 4 + 4 + 16
_MAX_SAMPLES = 2**30
_EXTRAS = {
    "index": str,
    "etag": str,
    "tar_size": int,
    "group": str,
    "scattered": bool,
    "packed": bool,
}
_ABSOLUTE = re.compile(r"/|(\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass
class ShardEntry:
    """What a manifest needs to know about one shard."""

    name: str  # relative to the manifest's folder, or an absolute URL
    count: int
    size: int  # as stored
    index_size: int
    digest: str
    fields: dict[str, int] = field(default_factory=dict)
    key_width: int = 1
    index: str | None = None  # where the index lies, if not beside the shard
    etag: str | None = None
    tar_size: int | None = None  # set when the shard must be unpacked before it can be read
    loss: str | None = None  # the damage that was skipped while indexing
    group: str | None = None  # where its keys end, if not at the first dot
    scattered: bool | None = None  # set when some sample's fields lie apart
    packed: bool | None = None  # set when it is ours, in a split of another program's tars


def locate(folder: str, name: str) -> str:
    """The URL of a file that a manifest in `folder` names."""
    if any(urls.is_pipe(link.strip()) for link in name.split("::")):
        raise DataError(
            f"The manifest in {urls.redact(folder)} names a command ({urls.redact(name)}), and "
            "wdsload runs none from a file. If you trust it, pass the pipe: URLs yourself."
        )
    return name if _ABSOLUTE.match(name) else urls.join(folder, name)


def is_plain_name(name: str) -> bool:
    """Whether `name` is a file directly inside its folder, and so is safe to write or remove."""
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]|::", name)


def to_record(entry: ShardEntry) -> dict[str, Any]:
    """The entry as an item of a manifest's `shardlist`."""
    record = {
        "url": entry.name,
        "nsamples": entry.count,
        "filesize": entry.size,
        "index_size": entry.index_size,
        "digest": entry.digest,
    }
    for name in _EXTRAS:
        if (value := getattr(entry, name)) is not None:
            record[name] = value
    return record


class ShardTable:
    """Arrays over the bytes of a `.wdstab` file. Malformed input raises ValueError."""

    def __init__(self, data: bytes) -> None:
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise ValueError("the shard table is not a wdsload table")
        _, version, length = _HEADER.unpack_from(data)
        if version != VERSION:
            raise ValueError(f"the shard table has format version {version}; upgrade wdsload")
        self._text_start = _HEADER.size + length * _BYTES_PER_SHARD
        if self._text_start > len(data):
            raise ValueError("the shard table is cut short")
        self.data = data
        self.sizes = np.frombuffer(data, "<i8", length, _HEADER.size)
        arrays = np.frombuffer(data, "<u4", 3 * length, _HEADER.size + 8 * length)
        self.counts, self.index_sizes, self._text_ends = arrays.reshape(3, length)
        digests = np.frombuffer(data, np.uint8, 16 * length, _HEADER.size + 20 * length)
        self.digests = digests.reshape(length, 16)
        if length and (self.counts.max() > _MAX_SAMPLES or self.sizes.min() < 0):
            raise ValueError("a shard's count or size is impossible")

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any]]) -> "ShardTable":
        texts = []
        for record in records:
            text = record["url"]
            if not isinstance(text, str) or not text or "\0" in text:
                raise ValueError(f"{text!r} is not a shard's URL")
            if len(record) > 5 and (extras := _extras_of(record)):
                text += "\0" + json.dumps(extras, separators=(",", ":"))
            texts.append(text.encode("utf-8", "surrogateescape"))
        digests = [bytes.fromhex(record["digest"]) for record in records]
        if any(len(digest) != 16 for digest in digests):
            raise ValueError("a digest is not 32 hex digits")
        parts = [
            _HEADER.pack(_MAGIC, VERSION, len(records)),
            _packed(records, "filesize", "<i8"),
            _packed(records, "nsamples", "<u4"),
            _packed(records, "index_size", "<u4"),
            np.cumsum([len(text) for text in texts]).astype("<u4").tobytes(),
        ]
        return cls(b"".join(parts + digests + texts))

    def __len__(self) -> int:
        return len(self.sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardTable) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return ShardTable, (self.data,)

    def __getitem__(self, number: int) -> ShardEntry:
        """One shard. Its `fields` and `key_width` are not kept here: the split has the totals."""
        start = self._text_start + (int(self._text_ends[number - 1]) if number else 0)
        text = self.data[start : self._text_start + int(self._text_ends[number])]
        name, _, extras = text.decode("utf-8", "surrogateescape").partition("\0")
        try:
            optional = _extras_of(json.loads(extras)) if extras else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(f"The manifest's entry for {name!r} is damaged: {error}.") from error
        return ShardEntry(
            name,
            int(self.counts[number]),
            int(self.sizes[number]),
            int(self.index_sizes[number]),
            self.digests[number].tobytes().hex(),
            **optional,
        )

    def entries(self) -> list[ShardEntry]:
        return [self[number] for number in range(len(self))]

    def tar_bytes(self) -> int:
        """The shards' total size once unpacked."""
        if self.has("tar_size"):
            return sum(entry.tar_size or entry.size for entry in self.entries())
        return int(self.sizes.sum())

    def is_local(self, folder: str) -> bool:
        """Whether every shard is read from a local file."""
        if self.has("tar_size") or self.data.find(b"://", self._text_start) >= 0:
            return all(
                entry.tar_size is not None or urls.local_path(locate(folder, entry.name))
                for entry in map(self.__getitem__, range(len(self)))
            )
        return not len(self) or urls.local_path(locate(folder, self[0].name)) is not None

    def has(self, extra: str) -> bool:
        """Whether any shard has this optional key."""
        return self.data.find(f'"{extra}":'.encode(), self._text_start) >= 0


def _extras_of(record: dict[str, Any]) -> dict[str, Any]:
    extras = {name: record[name] for name in _EXTRAS if name in record}
    for name, value in extras.items():
        if type(value) is not _EXTRAS[name] or (name == "group" and value not in GROUPS[1:]):
            raise ValueError(f"a shard's {name} is {value!r}")
    return extras


def _packed(records: Sequence[dict[str, Any]], name: str, dtype: str) -> bytes:
    values = [record[name] for record in records]
    largest = min(np.iinfo(np.dtype(dtype)).max, 2**44)
    for value in values:
        if type(value) is not int or not 0 <= value <= largest:
            raise ValueError(f"a shard's {name} is {value!r}")
    return np.array(values, dtype).tobytes()
