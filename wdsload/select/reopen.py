"""Open a saved selection. It is data: none of it is run."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from wdsload.common.arguments import whole
from wdsload.common.text import decode_text, parse_json
from wdsload.dataset.open import open_dataset
from wdsload.errors import (
    ChangedError,
    DataError,
    NotFoundError,
)
from wdsload.format.bitmap_file import StoredBitmap
from wdsload.format.shard_list import is_plain_name
from wdsload.format.upgrade import cell_rules_of, defined_columns_of
from wdsload.plan.bitmap import Kept
from wdsload.plan.selection import Picked, Selection
from wdsload.spec.definition import Branch, Defined, Definition, Join, Opening
from wdsload.storage import Store, urls

if TYPE_CHECKING:
    import pyarrow

VERSION = 2


class SavedSelection:
    """The document of a saved selection. docs/reference/formats.md describes it."""

    def __init__(self, store: Store, url: str, data: bytes) -> None:
        self._store, self.url = store, url
        with self._parsing():
            try:
                self.document = parse_json(decode_text(data))
            except DataError as error:
                raise ValueError(error) from error
            if (version := whole("its version", self.document["selection_version"], 1)) > VERSION:
                raise DataError(
                    f"{urls.redact(url)} has format version {version}, and this wdsload reads "
                    f"version {VERSION}. Upgrade wdsload."
                )

    def definition(self, tolerated: float | None) -> Definition:
        with self._parsing():
            return self._definition(self.document, tolerated)

    def _definition(
        self, described: Mapping[str, Any], tolerated: float | None, is_joined: bool = False
    ) -> Definition:
        source = described["source"]
        role = "joined shards" if is_joined else "samples"
        without = ' To do without their fields, delete them from "joins" in that file.' * is_joined
        index_dir = source["index_dir"] and _addresses([source["index_dir"]])[0]
        opening = Opening(_addresses(source["urls"]), source["split"], source["group"], index_dir)
        try:
            dataset = open_dataset(
                opening.urls[0] if len(opening.urls) == 1 else opening.urls,
                split=opening.split,
                store=self._store,
                on_error="raise" if tolerated is None else "skip",
                group=opening.group,
                index_dir=opening.index_dir,
                is_pinned=True,
            )
        except NotFoundError as error:
            raise NotFoundError(
                f"The {role} of {urls.redact(self.url)} are not where they were: {error} If they "
                f'have moved, correct "urls" in that file.{without}'
            ) from error
        shards = whole("its count of shards", source["shards"], 0)
        if shards > dataset.shard_count or dataset.fingerprint_of(shards) != source["fingerprint"]:
            raise ChangedError(
                f"{dataset.name} is no longer the data that {urls.redact(self.url)} chose from. "
                f"Restore its shards, or make the selection again.{without}"
            )
        branch = Branch(dataset, (), tolerated, (), opening)
        defined = [*map(self._defined, defined_columns_of(described))]
        for at, join in enumerate(described["joins"]):
            branch = branch._replace(defined=tuple(each for each in defined if each.joins <= at))
            on = tuple((str(ours), str(theirs)) for ours, theirs in join["on"])
            if not on:
                raise ValueError("a join names no column to match on")
            names = tuple(map(str, join["columns"])) if "columns" in join else None
            rules = whole("a join's cell_rules", cell_rules_of(join), 1)
            added = Join(branch, self._joined(join, tolerated), on, names, rules)
            branch = branch._replace(joins=(*branch.joins, added))
        definition = Definition.of(branch._replace(defined=tuple(defined)))
        chosen = self._selection(described, definition.selection, int(dataset.starts[shards]))
        return replace(definition, selection=chosen)

    def _selection(self, described: Mapping[str, Any], parent: Selection, limit: int) -> Selection:
        chosen: Selection
        if "bitmap" in described:
            file = described["bitmap"]
            place, sums = self._beside(file["file"]), (str(file["digest"]), file["checksum"])
            chosen = Kept(parent, StoredBitmap(self._store, place, limit, *sums))
        else:
            numbers = np.frombuffer(self._read(described["list"]), "<i8")
            if ((numbers < 0) | (numbers >= limit)).any():
                raise ValueError("it lists a sample that does not exist")
            chosen = Picked(parent, numbers)
        if chosen.count != described["count"]:
            raise ValueError(f"it claims {described['count']!r} entries, but has {chosen.count:,}")
        # As they were, so that the order is the same, and states fit both.
        chosen.identity, chosen.nbytes = int(described["identity"], 16), float(described["nbytes"])
        chosen.distinct = whole("its count of samples", described["distinct"], 0)
        return chosen

    def _joined(
        self, join: Mapping[str, Any], tolerated: float | None
    ) -> "tuple[str, ...] | pyarrow.Table | Definition":
        if "pipeline" in join:
            return self._definition(join["pipeline"], tolerated, is_joined=True)
        if "urls" in join:
            return _addresses(join["urls"])
        return self._table(join["table"])

    def _defined(self, column: Mapping[str, Any]) -> Defined:
        from wdsload.columns import arrays  # which also registers its type for JSON

        table, numbers = self._table(column["table"]), None
        if "index" in table.column_names:
            numbers = table["index"].to_numpy()
            if not len(numbers) or (numbers[1:] <= numbers[:-1]).any():
                raise ValueError(f"the samples of its column {column['name']!r} are out of order")
        joins = whole("a column's count of joins", column["joins"], 0)
        return Defined(str(column["name"]), arrays.plain(table["value"]), numbers, joins)

    def _table(self, file: Mapping[str, str]) -> "pyarrow.Table":
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(io.BytesIO(self._read(file))).read()

    def _read(self, file: Mapping[str, str]) -> bytes:
        data = self._store.read(self._beside(file["file"]))
        if xxhash.xxh64_hexdigest(data) != file["checksum"]:
            raise ValueError(f"its file {file['file']} fails its checksum")
        return data

    def _beside(self, name: str) -> str:
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is not a file beside it")
        return urls.join(urls.parent(self.url), name)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise DataError(
                f"The selection {urls.redact(self.url)} cannot be used: {cause}. Copy it again, or "
                "save it again."
            ) from error


def _addresses(given: object) -> tuple[str, ...]:
    if not isinstance(given, list) or not given:
        raise ValueError(f"{given!r} is not a list of URLs")
    for url in given:
        if "${" in url and not os.path.exists(url):  # it would send a secret to any server
            raise ValueError("it names an environment variable, and wdsload reads none for a file")
        # Braces could spell a command too.
        for spelt in urls.expand(url.replace("{shard}", "shard")):
            if any(urls.is_pipe(link.strip()) for link in spelt.split("::")):
                raise ValueError("it names a command, and wdsload runs none from a file")
    return tuple(given)
