"""Patterns such as `train_images/{image_id}.jpg`, which make a file's path from a row's cells."""

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wdsload.errors import Error
from wdsload.format.split_names import split_in
from wdsload.pack.sources.table.file_types import names_recording
from wdsload.pack.trees import FileTree

LABEL_NAMES = ("label", "labels", "class", "target")

FILE_COLUMN = re.compile(
    r"(image|img|photo|file|video|audio|clip)[ _]?(id|name|path|file)?|path", re.IGNORECASE
)
_PLACEHOLDER = re.compile(r"\{([^{}]+?)(?::0(\d\d?)d?)?\}")
_STAR = re.compile(r"\*(?![^{]*\})")  # outside the braces
_KINETICS_NAME = "{youtube_id}_{time_start:06}_{time_end:06}"
_MOST_FOLDERS_SEARCHED = 1000
_EXAMPLE_ROWS = 20


def pattern_columns(pattern: str) -> list[str]:
    """The columns that a pattern names. One without braces is itself a column's name."""
    return [name for name, _ in _PLACEHOLDER.findall(pattern)] or [pattern]


def star_pieces(pattern: str) -> list[str]:
    return _STAR.split(pattern) if _PLACEHOLDER.search(pattern) else [pattern]


def fill_pattern(pattern: str, cells: Mapping[str, Sequence[Any]]) -> list[str | None]:
    """The path for each row, given its columns. It is None where a cell is empty."""
    pieces = _PLACEHOLDER.split(pattern)
    if len(pieces) == 1:
        pieces = ["", pattern, None, ""]
    columns = [
        [_text(cell, int(digits or 0)) for cell in cells[name]]
        for name, digits in zip(pieces[1::3], pieces[2::3], strict=True)
    ]
    form = "%s".join(piece.replace("%", "%%") for piece in pieces[::3])
    return [form % row if all(row) else None for row in zip(*columns, strict=True)]


def _text(cell: Any, digits: int) -> str:
    if isinstance(cell, list):  # one file stands for all, in looking for a pattern
        cell = cell[0] if cell else None
    if isinstance(cell, float) and cell.is_integer():  # pandas, in a column with a gap
        cell = int(cell)
    text = "" if cell is None else str(cell).strip()
    return text and text.zfill(digits)


def fitting_patterns(
    table: Path,
    columns: Mapping[str, Sequence[Any]],
    split: str | None = None,
    tree: FileTree | None = None,
) -> list[str]:
    """The patterns under which most rows name a file below the table's folder.

    Files that exist prove no pairing, since row numbers fit numbered files too. So a column that
    is meant for files rules out the others, and the user chooses where several patterns remain.
    The name of the `split` becomes `{split}`, so that a pattern also fits the tables beside it.
    """
    count = max(map(len, columns.values()), default=0)
    rows = [
        {name: _text(cells[row], 0) for name, cells in columns.items()}
        for row in range(0, count, count // _EXAMPLE_ROWS + 1)
    ]
    names = [name for name in columns if _names_files(name, [row[name] for row in rows])]
    if columns.keys() >= {*pattern_columns(_KINETICS_NAME)}:
        names = ["youtube_id", _KINETICS_NAME[1:-1]]  # as a column, whose braces make it whole
        for row in rows:
            row[names[1]] = fill_pattern(_KINETICS_NAME, {n: [row[n]] for n in row})[0] or ""
    names = names or [name for name in columns if name.lower() not in LABEL_NAMES]
    files = _files_called(
        tree or FileTree.at(str(table.parent)),
        {r[n].rpartition("/")[2] for r in rows for n in names},
    )
    own = split_in(split or table.stem)

    def rank(pattern: str, fits: int) -> tuple[int, int, int]:
        other = split_in(_PLACEHOLDER.sub("", pattern))
        agrees = (1 if own[0] == other[0] else -1) if own and other else 0
        return agrees, pattern.count("{"), fits

    patterns = []
    for name in {tuple(row[name] for row in rows): name for name in reversed(names)}.values():
        fits = Counter(pattern for row in rows for pattern in _row_patterns(row, name, files))
        filled = sum(bool(row[name]) for row in rows)
        ranks = {pattern: rank(pattern, n) for pattern, n in fits.items() if 2 * n > filled}
        best = max(ranks.values(), default=(0,))
        patterns += [pattern for pattern in ranks if ranks[pattern] == best and best[0] >= 0]
    if split:
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])(?![^{{]*\}})")
        patterns = [word.sub("{split}", pattern) for pattern in patterns]
    return sorted(patterns)


def _names_files(column: str, cells: list[str]) -> bool:
    if any("://" in cell for cell in cells):
        return False
    return bool(FILE_COLUMN.fullmatch(column)) or any(map(names_recording, cells))


def _files_called(tree: FileTree, names: set[str]) -> dict[str, list[tuple[str, str]]]:
    """For each name, the folder of each file that has it, and the extension that it lacks."""
    found = defaultdict(list)
    with contextlib.suppress(Error):  # a folder that cannot be listed only costs the advice
        for listing in itertools.islice(tree.walk(), _MOST_FOLDERS_SEARCHED):
            for file in listing.files:
                for name in file, file.rpartition(".")[0]:
                    if name in names and names_recording(file):
                        found[name].append((listing.prefix, file[len(name) :]))
    return found


def _row_patterns(
    row: dict[str, str], column: str, files: dict[str, list[tuple[str, str]]]
) -> set[str]:
    """A folder that is named by another of the row's cells, as a class's is, stands for it."""
    written, slash, name = row[column].rpartition("/")
    cells = {cell: f"{{{other}}}" for other, cell in row.items() if cell and other != column}
    patterns = set()
    for folder, ending in files.get(name, ()):
        if f"/{folder}".endswith(f"/{written}{slash}"):
            above = folder.removesuffix(written + slash)
            general = "/".join(cells.get(part, part) for part in above.split("/"))
            patterns.add(f"{general}{{{column}}}{ending}")
    return patterns
