"""Prompts: a CSV file of image paths, prompt templates and negative prompts."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from wdsload.common.csv_text import csv_records
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.pack.checking import check_media
from wdsload.pack.files import extension, find_path
from wdsload.pack.flags import at_least
from wdsload.pack.items import Item
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.random_splits import dealing_order
from wdsload.pack.reports import report_empty, report_left_out, report_misspelt
from wdsload.pack.text_files import read_document

HELP = "Pack a CSV file with the columns image, prompt and, optionally, nprompt and skip."
EXAMPLE = """
    wdsload pack prompts data.csv shards
    wdsload pack prompts data.csv shards --val-max 10
"""

_REQUIRED = ("image", "prompt")
_OPTIONAL = ("nprompt", "negative_prompt", "skip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val-max",
        type=at_least(1),
        metavar="N",
        help="the most rows in val, which otherwise takes a fifth",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    table = Path(args.src)
    problems = Problems()
    items = check_media(_read_items(table, problems), problems, options)
    problems.settle(options.on_error, len(items))
    if len(items) < 2:
        raise DataError(
            f"{table} has {len(items)} usable row(s), but train and val need at least 2."
        )
    blank = [item.fields["json"]["source"] for item in items if not item.fields["txt"].strip()]
    report_empty(f"'prompt' cell in {table}", blank, len(items))
    # Sorted by content, so that reordering the rows changes neither the keys nor the split.
    items.sort(key=_content)
    names = [os.path.splitext(item.fields["json"]["source"])[0] for item in items]
    for item, key in zip(items, safe_keys(names), strict=True):
        item.key = key
    splits = _split_by_image(items, options.seed, args.val_max or len(items))
    return pack(splits, args.out, options, metadata={"source": "prompts"})


def _split_by_image(items: list[Item], seed: int, most: int) -> dict[str, list[Item]]:
    """Val gets a fifth of the rows, as far as whole images allow: none is in both splits.

    With one image there are only prompts to hold out, so each row counts by itself.
    """
    images = [os.path.realpath(next(iter(item.fields.values()))) for item in items]
    if len(set(images)) == 1:
        images = [str(row) for row in range(len(items))]
    rows = Counter(images[row] for row in dealing_order(len(items), seed))
    if (least := min(rows.values())) > most:
        raise UsageError(
            f"--val-max {most} is too small: the rows of an image stay in one split, and each "
            f"image has {least} or more. Give --val-max {least}."
        )
    room = max(least, min(len(items) // 5, most))
    held_out = set()
    for image, count in rows.items():
        if count <= room:
            held_out.add(image)
            room -= count
    splits: dict[str, list[Item]] = {"train": [], "val": []}
    for item, image in zip(items, images, strict=True):
        splits["val" if image in held_out else "train"].append(item)
    return splits


def _content(item: Item) -> tuple[str, str, str]:
    return item.fields["json"]["source"], item.fields["txt"], item.fields["json"]["nprompt"]


def _rows(table: Path, problems: Problems) -> Iterator[tuple[int, dict[str, str]]]:
    """The line and the cells of each row. All are text, so none needs a type."""
    header, rows = csv_records(table, read_document(table), _REQUIRED, problems.add)
    place = f"{table}, line {header.line}"
    for name in (*_REQUIRED, *_OPTIONAL):
        if header.names.count(name) > 1:
            raise DataError(f"{place}: two columns are named {name!r}.")
    report_misspelt(place, [name for name in header.names if name not in _REQUIRED], _OPTIONAL)
    for line, cells in rows:
        yield line, dict.fromkeys(_OPTIONAL, "") | dict(zip(header.names, cells, strict=False))


def _read_items(table: Path, problems: Problems) -> list[Item]:
    items, marked = [], []
    for line, cells in _rows(table, problems):
        if cells["skip"].strip().lower() == "x":
            marked.append(f"line {line}")
            continue
        written = cells["image"]
        if not written.strip():
            problems.add(f"{table}, line {line}", "the 'image' cell is empty")
            continue
        origin = f"{table}, line {line}, image {written}"
        path = find_path(written, [table.parent])
        if path is None:
            cause = f"there is no such file as {table.parent / written}"
            problems.add(origin, cause, kind=f"there is no such file in {table.parent.absolute()}")
        elif extension(path) not in IMAGE_TYPES:
            problems.add(origin, "the name does not end in an image's extension, such as .jpg")
        else:
            details = {"source": written, "nprompt": cells["nprompt"] or cells["negative_prompt"]}
            fields = {extension(path): path, "txt": cells["prompt"], "json": details}
            items.append(Item("", fields, origin))
    report_left_out(table, "row(s) marked x in the skip column", marked)
    return items
