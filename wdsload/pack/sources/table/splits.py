"""The split of each row of a table: from a column, the table's name, or the images' folders."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

from wdsload.errors import UsageError
from wdsload.pack.problems import Problems
from wdsload.pack.sources.table.files import TableCells
from wdsload.pack.sources.table.labels import label_text
from wdsload.pack.split_names import MOST_STRAYS, VALID_SPLIT, split_called, split_folders
from wdsload.pack.text import some

# All but the first often mean something else, so they count only if they hold nothing but splits.
_COLUMNS = ("split", "subset", "set", "data set", "dataset", "partition", "phase")


def named_split(table: TableCells) -> str | None:
    return table.split and (split_called(table.split) or table.split)


def split_column(table: TableCells) -> str | None:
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
        raise UsageError(
            f"{table.path}: its column {name!r} holds {some(values)}, {doubt}. To make a split of "
            f"each value, add {shlex.join(['--split', name])}. To ignore it, add --no-split."
        )
    return None


def splits_in_column(table: TableCells, column: str, problems: Problems) -> list[str | None]:
    """Each row's split. A row that has none goes to `problems`."""
    cells = list(map(label_text, table.columns[column]))
    names = {cell: split_called(cell) or cell.lower() for cell in set(cells) if cell}
    names = {cell: name for cell, name in names.items() if VALID_SPLIT.fullmatch(name)}
    for row, cell in enumerate(cells):
        if cell not in names:
            cause = f"its {column!r} is {cell!r}, but a split is named by letters, digits and _"
            cure = "Give each row a split or, to ignore that column, add --no-split"
            problems.add(table.origin(row), cause, cure=cure)
    return [names.get(cell or "") for cell in cells]


def splits_in_paths(table: TableCells, paths: Sequence[str]) -> list[str] | None:
    """One table may list the images of train/ and test/ together.

    Only the bare words count: a training table often draws on both train2014/ and val2014/.
    """
    tops = [path.partition("/")[0] if "/" in path else "" for path in paths]
    names = set(tops)
    splits = {name: split for name, split in split_folders(names).items() if split_called(name)}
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
