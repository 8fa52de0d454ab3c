"""Patterns such as `train_images/{image_id}.jpg`, which make a file's path from a row's cells."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wdsload.errors import DataError
from wdsload.pack.items import media_field, walk
from wdsload.shards.probe import IMAGE_TYPES

_PLACEHOLDER = re.compile(r"\{([^{}]+?)(?::0(\d\d?)d?)?\}")
_MOST_FOLDERS_SEARCHED = 1000
_EXAMPLE_ROWS = 5


def pattern_columns(pattern: str) -> list[str]:
    """The columns that a pattern names. One without braces is itself a column's name."""
    return [name for name, _ in _PLACEHOLDER.findall(pattern)] or [pattern]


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
    if isinstance(cell, float) and cell.is_integer():  # pandas, in a column with a gap
        cell = int(cell)
    text = "" if cell is None else str(cell).strip()
    return text and text.zfill(digits)


def suggest_flag(
    table: Path, columns: Mapping[str, Sequence[Any]], split: str | None = None
) -> str | None:
    """An `--image` flag under which the first rows name files below the table's folder.

    The name of its `split` becomes `{split}`, so that the flag also fits the tables beside it.
    """
    best: tuple[tuple[int, bool], str] | None = None
    try:
        for listing in itertools.islice(walk(table.parent), _MOST_FOLDERS_SEARCHED):
            images = {name for name in listing.files if media_field(name) in IMAGE_TYPES}
            endings = ["", *sorted({f".{name.rpartition('.')[2]}" for name in images})]
            for column, ending in itertools.product(columns if images else (), endings):
                cells = {_text(cell, 0) + ending for cell in columns[column][:_EXAMPLE_ROWS]}
                found = cells & images
                rank = len(found), table.stem.lower() in listing.prefix.lower()
                if 2 * len(found) > len(cells) and (best is None or rank > best[0]):
                    folder = listing.prefix
                    if split:
                        folder = re.sub(f"(?<![a-z]){split}(?![a-z])", "{split}", folder)
                    best = rank, f"{folder}{{{column}}}{ending}"
    except DataError:  # a folder that cannot be listed only costs the suggestion
        pass
    return best and f"--image {shlex.quote(best[1])}"
