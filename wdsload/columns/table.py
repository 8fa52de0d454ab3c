"""`table`: some columns, with a row for each entry in stored order."""

from collections.abc import Sequence

import pyarrow as pa

from wdsload.columns import arrays, json_values
from wdsload.columns.catalog import Catalog, entry_column
from wdsload.errors import UsageError
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition


def table(definition: Definition, names: Sequence[str]) -> pa.Table:
    check_order("table", definition)
    if not names:
        names = Catalog(definition.branches[0]).default_names()
    if len(set(map(str, names))) < len(names):
        raise UsageError(f"table was given a column twice: {list(names)}.")
    columns = [entry_column(definition, name) for name in names]
    return pa.table({column.name: _usual(column.whole()) for column in columns})


def _usual(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """With Arrow's everyday type of text, and with structs, where those can hold it."""
    if values.type == arrays.DOCUMENTS:
        return pa.chunked_array([json_values.as_structs(values.combine_chunks(), is_exact=True)])
    fits = values.type == arrays.TEXT and all(chunk.nbytes < 2**31 for chunk in values.chunks)
    return values.cast(pa.string()) if fits else values
