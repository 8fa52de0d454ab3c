"""Read a CSV file as spreadsheets and people save it. Cells are always text."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wdsload.errors import DataError
from wdsload.pack.problems import Problems
from wdsload.pack.text import read_document, report_misspelt

log = logging.getLogger("wdsload")

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50


class CsvRow(NamedTuple):
    line: int
    cells: dict[str, str]


class _CsvHeader(NamedTuple):
    line: int
    names: list[str]
    separator: str
    spaced: bool  # typed as "a, b", so the space after a separator is not part of a cell


def read_table(
    path: Path, required: Sequence[str], optional: Sequence[str], problems: Problems
) -> list[CsvRow]:
    """Return the named columns of each row that is not empty. Bad rows go to `problems`.

    The header is the first line that has every required column, in any letter case.
    """
    lines = io.StringIO(read_document(path)).readlines()
    header = _find_header(path, lines, required)
    for name in (*required, *optional):
        if header.names.count(name) > 1:
            raise DataError(f"{path}, line {header.line}: two columns are named {name!r}.")
    others = [name for name in header.names if name not in required]
    report_misspelt(f"{path}, line {header.line}", others, optional)
    columns = {name: at for at, name in enumerate(header.names) if name in (*required, *optional)}
    rows = []
    for line, cells in _records(path, lines, header, problems):
        origin = f"{path}, line {line}"
        absent = [name for name in required if columns[name] >= len(cells)]
        if not any(cell.strip() for cell in cells):
            continue
        if any(cell.strip() for cell in cells[len(header.names) :]):
            problems.add(
                origin,
                f"the row has {len(cells)} cells, but the header has {len(header.names)}. "
                f'Put "quotes" around a cell that holds {header.separator!r}',
            )
        elif absent:
            problems.add(origin, f"the row ends before its {absent[0]!r} cell")
        else:
            found = {name: cells[at] for name, at in columns.items() if at < len(cells)}
            rows.append(CsvRow(line, dict.fromkeys(optional, "") | found))
    return rows


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> _CsvHeader:
    nearest: tuple[int, int, _CsvHeader] | None = None
    filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
    titles: list[int] = []
    for number, text in itertools.islice(filled, _MOST_TITLE_LINES):
        for separator in _SEPARATORS:
            try:
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue
            names = [cell.strip().lower() for cell in cells]
            header = _CsvHeader(number, names, separator, f"{separator} " in text)
            score = sum(name in names for name in required), len(names)
            if score[0] == len(required):
                if titles:
                    log.warning("%s: left out %d line(s) above the header", path, len(titles))
                return header
            if nearest is None or score > nearest[:2]:
                nearest = (*score, header)
        if not re.fullmatch(r'"?sep=."?\s*', text, re.IGNORECASE):  # Excel's own hint
            titles.append(number)
    wanted = " and ".join(repr(name) for name in required)
    if nearest is None:
        raise DataError(f"{path} is empty. It needs a header row with the columns {wanted}.")
    header = nearest[2]
    missing = " or ".join(repr(name) for name in required if name not in header.names)
    raise DataError(
        f"{path}, line {header.line}: there is no column {missing} among {header.names}. "
        f"The header row needs {wanted}, separated by commas, semicolons or tabs."
    )


def _records(
    path: Path, lines: list[str], header: _CsvHeader, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record below the header, with the number of its first line."""
    start = header.line  # lines already read
    while start < len(lines):
        reader = csv.reader(
            (lines[at] for at in range(start, len(lines))),
            delimiter=header.separator,
            skipinitialspace=header.spaced,
            strict=True,
        )
        read = 0
        try:
            for cells in reader:
                yield start + read + 1, cells
                read = reader.line_num
            return
        except csv.Error as error:
            start += read + 1  # an open quote swallows the rows below it, so read those again
            problems.add(
                f"{path}, line {start}",
                f"cannot read the row ({error}). A cell that starts with a quote must end with "
                'one, and a quote inside it is written ""',
            )
