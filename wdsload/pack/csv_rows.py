"""Read the rows of a source's CSV file. Cells are always text."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from wdsload.common.csv_text import csv_records
from wdsload.errors import DataError
from wdsload.pack.problems import Problems
from wdsload.pack.text import read_document, report_misspelt


class CsvRow(NamedTuple):
    line: int
    cells: dict[str, str]


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], problems: Problems
) -> list[CsvRow]:
    """Return the named columns of each row. Bad rows go to `problems`."""
    header, rows = csv_records(path, read_document(path), required, problems.add)
    for name in (*required, *optional):
        if header.names.count(name) > 1:
            raise DataError(f"{path}, line {header.line}: two columns are named {name!r}.")
    others = [name for name in header.names if name not in required]
    report_misspelt(f"{path}, line {header.line}", others, optional)
    columns = {name: at for at, name in enumerate(header.names) if name in (*required, *optional)}
    absent = dict.fromkeys(optional, "")
    return [
        CsvRow(line, absent | {name: cells[at] for name, at in columns.items() if at < len(cells)})
        for line, cells in rows
    ]
