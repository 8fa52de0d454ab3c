"""Refuse to copy a table's further columns to samples of which they may not be true."""

import re
from collections.abc import Iterable, Mapping

from wdsload.errors import UsageError
from wdsload.pack.options import Recoding
from wdsload.pack.reports import some
from wdsload.pack.sources.table.cells import TableCells
from wdsload.pack.sources.table.file_columns import FileColumn
from wdsload.pack.sources.table.path_patterns import pattern_columns

_DIGIT = re.compile(r"\d")


def refuse_further_columns(
    table: TableCells, files: Mapping[str, FileColumn], known: Iterable[str | None], flags: Recoding
) -> None:
    """`known` are the columns of the label, the text and the split."""
    named = (name for column in files.values() for name in pattern_columns(column.pattern))
    known = {*known, *map(table.column_named, named)}
    further = [name for name in table.columns if name not in known]
    if flags.segment:
        doubt = "--segment cannot cut a transcript or times that {} may hold"
        claim = "they are true of each segment"
    elif flags.short_side:
        further = [n for n in further if any(map(_DIGIT.search, map(str, table.columns[n])))]
        doubt = "--short-side cannot scale boxes, points or sizes in pixels that {} may hold"
        claim = "they are true of a shrunk file"
    else:
        return
    if further and files:
        raise UsageError(
            f"{table.path}: {doubt.format(f'its further columns ({some(further)})')}. "
            f"Pack without that flag or, if {claim}, add --copy-columns."
        )
