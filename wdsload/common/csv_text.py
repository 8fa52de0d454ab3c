"""Cut CSV text into cells, as spreadsheets and people save it."""

import contextlib
import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wdsload.common.text import Report
from wdsload.errors import DataError

log = logging.getLogger("wdsload")

_MOST_TITLE_LINES = 50
_MOST_CELL_CHARACTERS = 1 << 24  # a run-length mask passes the csv module's own limit
_QUOTED = re.compile(r' *"[^"]*(?:""[^"]*)*"')


class CsvHeader(NamedTuple):
    line: int
    written: list[str]
    names: list[str]  # in lower case
    separator: str
    spaced: bool  # typed as "a, b", so the space after a separator is not part of a cell


def csv_records(
    path: object,
    text: str | Sequence[str],
    required: Sequence[str],
    report: Report,
    usual: Sequence[str] = (),
    given: Sequence[str] = (),
) -> tuple[CsvHeader, Iterator[tuple[int, list[str]]]]:
    """The header, and each row that is not empty with its line. Bad rows go to `report`.

    `text` may be cut into its lines already.
    The header is the first line that has every required column, in any letter case. If none is
    required, it is the first that has a `usual` one, or else the first of all. `given` are
    the names for a file that has no header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARACTERS))
    lines = split_lines(text) if isinstance(text, str) else text
    if given:
        names = [name.lower() for name in given]
        first = next(filter(str.strip, lines), "")
        separator = next((each for each in "\t;|" if each in first), ",")
        separator = "\t" if len(given) == 1 and _is_tsv(path) else separator
        header = CsvHeader(0, [*given], names, separator, f"{separator} " in first)
        required = [name for name in required if name in names]
    else:
        header = _find_header(path, lines, required, usual)
    return header, _whole_rows(path, lines, header, required, report)


def split_lines(text: str) -> list[str]:
    """Each with its LF. `splitlines` would also cut at a form feed and the like."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + [last] * bool(last)


def _whole_rows(
    path: object, lines: Sequence[str], header: CsvHeader, required: Sequence[str], report: Report
) -> Iterator[tuple[int, list[str]]]:
    width, last = len(header.names), max(map(header.names.index, required), default=0)
    for line, cells in _records(path, lines, header, report):
        if not "".join(cells).strip() or (width > 1 and cells == header.written):
            continue  # files that were joined end to end repeat the header
        if len(cells) > width and "".join(cells[width:]).strip():
            report(
                f"{path}, line {line}",
                f"the row has {len(cells)} cells, but the header has {width}. "
                f'Put "quotes" around a cell that holds {header.separator!r}',
            )
        elif len(cells) <= last:
            cause = f"the row ends before its {header.names[last]!r} cell"
            report(f"{path}, line {line}", cause)
        else:
            yield line, cells


def _find_header(
    path: object, lines: Sequence[str], required: Sequence[str], usual: Sequence[str]
) -> CsvHeader:
    candidates = list(_possible_headers(lines, "\t,;|" if _is_tsv(path) else ",;\t|"))
    wanted = " and ".join(repr(name) for name in required)
    if not candidates:
        with_columns = f" with the columns {wanted}" if wanted else ""
        raise DataError(f"{path} is empty. It needs a header row{with_columns}.")
    for header in candidates:
        if set(header.names) >= set(required) if required else set(header.names) & set(usual):
            if titles := {other.line for other in candidates if other.line < header.line}:
                log.warning("%s: left out %d line(s) above the header", path, len(titles))
            return header
    if not required:
        first = (header for header in candidates if header.line == candidates[0].line)
        return max(first, key=lambda header: len(header.names))
    header = max(candidates, key=lambda h: (len(set(h.names) & set(required)), len(h.names)))
    missing = " or ".join(repr(name) for name in required if name not in header.names)
    raise DataError(
        f"{path}, line {header.line}: there is no column {missing} among {header.names}. "
        f"The header row needs {wanted}, separated by commas, semicolons or tabs."
    )


def _is_tsv(path: object) -> bool:
    """That decides the separator only where there is one column, whose text may hold commas."""
    return str(path).lower().removesuffix(".gz").endswith(".tsv")


def _possible_headers(lines: Sequence[str], separators: str) -> Iterator[CsvHeader]:
    filled = ((number, text) for number, text in enumerate(lines, 1) if text.strip())
    for number, text in itertools.islice(filled, _MOST_TITLE_LINES):
        if re.fullmatch(r'"?sep=."?\s*', text, re.IGNORECASE):  # Excel's own hint
            continue
        for separator in separators:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                written = [cell.strip() for cell in cells]
                names = [name.lower() for name in written]
                yield CsvHeader(number, written, names, separator, f"{separator} " in text)


def _records(
    path: object, lines: Sequence[str], header: CsvHeader, report: Report
) -> Iterator[tuple[int, list[str]]]:
    """Yield each record below the header, with the number of its first line."""
    start = header.line  # lines already read
    is_rarely_quoted = header.separator in "\t|" and len(header.names) > 1
    is_unquoted = is_rarely_quoted and _is_unquoted(lines, header)
    is_doubtful = is_rarely_quoted and not lines[max(header.line - 1, 0)].startswith('"')
    while start < len(lines):
        reader = csv.reader(
            (lines[at] for at in range(start, len(lines))),
            delimiter=header.separator,
            skipinitialspace=header.spaced,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
            strict=True,
        )
        read = 0
        try:
            for cells in reader:
                if is_doubtful and reader.line_num > read + 1:
                    _check_swallowed(
                        lines[start + read], lines[start + reader.line_num - 1], header
                    )
                yield start + read + 1, cells
                read = reader.line_num
            return
        except csv.Error as error:
            start += read + 1  # an open quote swallows the rows below it, so read those again
            report(
                f"{path}, line {start}",
                f"cannot read the row ({error}). A cell that starts with a quote must end with "
                'one, and a quote inside it is written ""',
            )


def _is_unquoted(lines: Sequence[str], header: CsvHeader) -> bool:
    """Whether the quotes in a file with tabs or bars are only text, as most programs write them.

    A program that quotes leaves a stray quote only where a cell holds a tab or a line break, and
    then that line has another count of cells than the header.
    """
    if not lines:
        return False
    has_strays = False
    heading, below = lines[header.line - 1], itertools.islice(lines, max(header.line - 1, 0), None)
    for line in (line for line in below if '"' in line):
        cells = line.rstrip("\n").split(header.separator)
        quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
        if any('""' in cell[1:-1] for cell in quoted) or (
            quoted and header.line and line == heading
        ):
            return False
        if len(quoted) < sum('"' in cell for cell in cells):
            if len(cells) != len(header.names):
                return False
            has_strays = True
    return has_strays


def _check_swallowed(first: str, last: str, header: CsvHeader) -> None:
    """A cell with line breaks must not both begin and end on what is a whole row by itself."""
    mark = header.separator
    if first.count(mark) == last.count(mark) == len(header.names) - 1 and last[0] != mark:
        raise csv.Error("its quote closes only in a later row; if that is meant, quote the header")
