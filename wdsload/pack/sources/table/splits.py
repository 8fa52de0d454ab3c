"""The split of each row of a table: from a column, the table's name, or the images' folders."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from wdsload.errors import UsageError
from wdsload.format.split_names import (
    MOST_STRAYS,
    VALID_SPLIT,
    split_called,
    split_folders,
    split_in,
    usual_split,
)
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.table.cells import TableCells
from wdsload.pack.sources.table.labels import label_text

# All but the first often mean something else, so they count only if they hold nothing but splits.
_COLUMNS = ("split", "subset", "set", "data set", "dataset", "partition", "phase")
_FLAG = re.compile(r"is[ _-]?([a-z]+)([ _-](image|img|set))?", re.IGNORECASE)  # such as is_valid
_MOST_SPLITS = 8
_TRUTH = {"0": False, "false": False, "1": True, "true": True}


def named_split(table: TableCells) -> str | None:
    return table.split and (split_called(table.split) or table.split)


def split_column(table: TableCells, label: str | None) -> str | None:
    """The column that gives the splits unasked. One that leaves a doubt is refused."""
    own = named_split(table)
    for name in filter(None, map(table.column_named, _COLUMNS)):
        if name in table.embedded:
            continue
        values = sorted(filter(None, set(map(label_text, table.columns[name]))))
        splits = set(map(split_called, values))
        if None in splits:
            if own or name.lower() != "split":
                continue
            doubt = "which are not all names of splits"
        elif not splits or splits == {own} or (len(splits) == 1 and name.lower() != "split"):
            continue
        elif own in (None, "train"):
            return name
        else:
            doubt = f"but the table is named for {own}"
        _refuse_column(table, name, doubt)
    for name, cells in table.columns.items():
        if not own and name not in (label, *table.embedded) and _may_hold_splits(name, cells):
            _refuse_column(table, name, "which may be splits")
    return None


def _may_hold_splits(name: str, cells: Sequence[Any]) -> bool:
    values: set[str] = set()
    for cell in cells:
        values.add((text := label_text(cell)) or "")
        if text is None or len(values) > _MOST_SPLITS:
            return False
    values.discard("")
    if _flagged_splits(name, values):
        return len(values) > 1
    if name.lower() == "partition" and values == {"0", "1", "2"}:  # CelebA
        return True
    found = [*map(split_in, values)]
    splits = {usual_split(each[0]) for each in found if each}
    return all(found) and len(splits) > 1 and "train" in map(split_called, values)


def _flagged_splits(name: str, values: Collection[str]) -> dict[str, str]:
    """The split of each value of a column such as is_valid or is_training_image."""
    split = usual_split(flag[1]) if (flag := _FLAG.fullmatch(name)) else None
    if not split or any(value.lower() not in _TRUTH for value in values):
        return {}
    other = "test" if split == "train" else "train"
    return {value: split if _TRUTH[value.lower()] else other for value in values}


def _refuse_column(table: TableCells, name: str, doubt: str) -> NoReturn:
    values = sorted(filter(None, set(map(label_text, table.columns[name]))))
    raise UsageError(
        f"{table.path}: its column {name!r} holds {some(values)}, {doubt}. To make a split of "
        f"each value, add {shlex.join(['--split', name])}. To ignore it, add --no-split."
    )


def splits_in_column(table: TableCells, column: str, problems: Problems) -> list[str | None]:
    """Each row's split. A row that has none goes to `problems`."""
    cells = list(map(label_text, table.columns[column]))
    names = {cell: split_called(cell) or cell.lower() for cell in set(cells) if cell}
    names |= _flagged_splits(column, names)
    names = {cell: name for cell, name in names.items() if VALID_SPLIT.fullmatch(name)}
    for row, cell in enumerate(cells):
        if cell not in names:
            cause = f"its {column!r} is {cell!r}, but a split is named by letters, digits and _"
            cure = "Give each row a split or, to ignore that column, add --no-split"
            problems.add(table.origin(row), cause, cure=cure)
    return [names.get(cell or "") for cell in cells]


def splits_in_paths(table: TableCells, paths: Sequence[str]) -> list[str] | None:
    """One table may list the images of train/ and test/ together.

    Years do not count without a test: a training table often draws on train2014/ and val2014/.
    """
    folders = [path.replace("\\", "/").rpartition("/")[0] + "/" for path in paths]
    shared = os.path.commonprefix(folders).rfind("/") + 1  # noqa: RUF071 (cut back to a folder)
    tops = [folder[shared:].partition("/")[0] for folder in folders]
    names = set(tops)
    splits = split_folders(names)
    if "test" not in splits.values():
        splits = {name: split for name, split in splits.items() if not re.search(r"\d{4}", name)}
    if table.split or "train" not in splits.values() or len(splits) < 2:
        return None
    if len(names) - len(splits) > MOST_STRAYS:
        return None
    if len(splits) < len(names):
        raise UsageError(
            f"{table.path}: its images are in the splits {some(list(splits))}, but also in "
            f"{some(sorted(name or '.' for name in names - splits.keys()))}. Give it a column "
            "named split or, to train on all its rows, add --no-split."
        )
    return [splits[top] for top in tops]


def leaked_images(paths: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], str]:
    """Each split and image that train or an earlier split has too, with that other split.

    Where images have several rows in a split, as with questions, it is rows that were split.
    """
    if len(paths) < 2:
        return {}
    repeats = sum(count > 1 for own in paths.values() for count in Counter(own).values())
    first: dict[str, str] = {}
    leaked = {}
    for split in sorted(paths, key=lambda split: split != "train"):
        for path in paths[split]:
            if first.setdefault(path, split) != split:
                leaked[split, path] = first[path]
    return {} if 10 * repeats > len(first) else leaked
