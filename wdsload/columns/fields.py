"""Columns that are stored fields, or paths into JSON ones."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsload.columns import arrays, json_values
from wdsload.columns.arrays import TEXT
from wdsload.columns.column import TableColumn
from wdsload.columns.fetching import BadValues, field_bytes
from wdsload.common.text import leaves
from wdsload.dataset.dataset import Dataset
from wdsload.format.media_headers import INTEGER_TYPES, JSON_TYPES, TEXT_TYPES, field_type

SEARCHED_SHARDS = 64  # for a JSON path
_LISTED_DOCUMENTS = 1000


def is_column(field: str) -> bool:
    return field_type(field) in INTEGER_TYPES | JSON_TYPES | TEXT_TYPES


def spread_shards(dataset: Dataset, most: int) -> list[int]:
    filled = np.flatnonzero(np.diff(dataset.starts))
    return filled[np.linspace(0, len(filled) - 1, min(len(filled), most), dtype=int)].tolist()


class FieldColumn(TableColumn):
    origin = "stored field"

    def __init__(self, field: str, dataset: Dataset, damage: BadValues) -> None:
        super().__init__(field, dataset, ("field", field, dataset.fingerprint, damage.skips))
        self.damage, self.is_json = damage, field_type(field) in JSON_TYPES

    def of_shard(self, shard: int) -> pa.Array:
        if field_type(self.name) in INTEGER_TYPES:
            return self._converted(shard, pa.int64(), _whole_number, "a whole number")
        texts = self._converted(shard, TEXT, bytes.decode, "UTF-8 text")
        if not self.is_json:
            return texts
        from wdsload.columns.sql.database import query

        texts = pc.utf8_ltrim(texts, "\ufeff")
        # DuckDB alone would accept a trailing comma, which `decode` does not.
        check = r"SELECT NOT json_valid(text) OR regexp_matches(text, ',\s*[]}]') FROM samples"
        suspects = arrays.is_true(query(check, pa.table({"text": texts}))[0].combine_chunks())
        for row in np.flatnonzero(suspects).tolist():
            try:
                json.loads(texts[row].as_py())
                suspects[row] = False
            except (ValueError, RecursionError) as error:
                self.damage.report(shard, row, f"field {self.name!r} is not JSON ({error})")
        return pc.if_else(suspects, None, texts) if suspects.any() else texts

    def paths(self, shards: Sequence[int]) -> list[str]:
        """The names of the values in the first documents of these shards."""
        found: dict[str, None] = {}
        for shard in shards:
            for text in self.of_shard(shard).drop_null()[:_LISTED_DOCUMENTS].to_pylist():
                found |= dict.fromkeys(path for path, _ in leaves(self.name, json.loads(text)))
        return [path for path in found if path != self.name]

    def _converted(
        self, shard: int, kind: pa.DataType, convert: Callable[[bytes], object], what: str
    ) -> pa.Array:
        stored = field_bytes(self.dataset, shard, self.name, self.damage)
        try:
            texts = stored.cast(TEXT)
            return texts if kind == TEXT else pc.ascii_trim_whitespace(texts).cast(kind)
        except pa.ArrowInvalid:
            values = stored.to_pylist()
        for row, data in enumerate(values):
            try:
                values[row] = None if data is None else convert(data)
            except (ValueError, OverflowError):
                cause = f"field {self.name!r} holds {arrays.shown(data)}, which is not {what}"
                self.damage.report(shard, row, cause)
                values[row] = None
        return pa.array(values, kind)


class PathColumn(TableColumn):
    origin = "stored JSON"

    def __init__(self, documents: FieldColumn, steps: Sequence[str]) -> None:
        name, dataset = ".".join([documents.name, *steps]), documents.dataset
        super().__init__(name, dataset, ("path", name, dataset.fingerprint, documents.damage.skips))
        self._documents = documents
        # A key may itself hold dots, so the whole rest is tried as one key too.
        self._pointers = [*dict.fromkeys([_pointer(steps), _pointer([".".join(steps)])])]

    def exists(self) -> bool:
        """Whether a sample has the path, even as null. Of many shards, only some are searched."""
        shards = spread_shards(self.dataset, SEARCHED_SHARDS)
        return not shards or any(len(self._texts(shard).drop_null()) for shard in shards)

    def of_shard(self, shard: int) -> pa.Array:
        texts, first = arrays.plain(self._texts(shard)), int(self.dataset.starts[shard])
        return json_values.from_texts(self.name, texts, lambda row: self.place(first + row))

    def _texts(self, shard: int) -> pa.Array:
        from wdsload.columns.sql.database import query

        found = ", ".join(["json_extract(text, ?)::VARCHAR"] * len(self._pointers))
        samples = pa.table({"text": self._documents.of_shard(shard)})
        return query(f"SELECT coalesce({found}) FROM samples", samples, self._pointers)[0]


def _whole_number(data: bytes) -> int:
    return int(np.int64(int(data)))


def _pointer(steps: Sequence[str]) -> str:
    return "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in steps)
