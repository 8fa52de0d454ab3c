"""A table with a row for each image: CSV, JSONL or Parquet, as Kaggle and Hugging Face have."""

import argparse
import contextlib
import functools
import logging
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wdsload.common.arguments import choices
from wdsload.common.text import json_text
from wdsload.errors import DataError, UsageError
from wdsload.pack.checking import add_decode_flag
from wdsload.pack.items import Item, LazyItems, SourceFile
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_empty, some
from wdsload.pack.sources.table.cells import TableCells, read_tables
from wdsload.pack.sources.table.images import (
    IMAGE_COLUMNS,
    StoredFile,
    checked_files,
    image_pattern,
)
from wdsload.pack.sources.table.labels import ClassIds, as_names, class_ids, label_text
from wdsload.pack.sources.table.path_patterns import pattern_columns
from wdsload.pack.sources.table.splits import (
    leaked_images,
    named_split,
    split_column,
    splits_in_column,
    splits_in_paths,
)
from wdsload.pack.sources.table.spool import spool_folder

HELP = "A CSV, JSONL or Parquet table with a row for each image, or a folder of such tables."
EXAMPLE = """
    wdsload pack table train.csv shards --image 'train_images/{image_id}.jpg' --label label
    wdsload pack table captions/metadata.jsonl shards
    wdsload pack table food101/data shards
"""

_LABEL_COLUMNS = ("label", "labels")
_TEXT_COLUMNS = ("text", "caption")

log = logging.getLogger("wdsload")


class _TableSample(NamedTuple):
    name: str
    files: list[StoredFile]
    label: str | None
    text: bytes | None
    details: bytes | None
    row: int
    origin: Callable[[int], str]  # of a row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image",
        metavar="COLUMN",
        help="the column of the images or their paths, or a pattern such as 'images/{id}.jpg'",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the column of the class, stored as cls")
    parser.add_argument("--text", metavar="COLUMN", help="the column of the caption, stored as txt")
    parser.add_argument(
        "--classes",
        action="store_true",
        help="each label is the name of one class, even NA, '7' or 'cat dog'",
    )
    splits = parser.add_mutually_exclusive_group()
    splits.add_argument("--split", metavar="COLUMN", help="the column of each row's split")
    splits.add_argument(
        "--no-split", action="store_true", help="make no splits from a column or from the paths"
    )
    add_decode_flag(parser)
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="where embedded images wait to be shuffled (default: a local OUT, else TMPDIR)",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        folder = functools.cache(lambda: stack.enter_context(spool_folder(args.out, args.scratch)))

        def spool(number: int) -> Path:
            return folder() / str(number)

        problems = Problems()
        splits, names = _read_splits(args, spool, problems, options)
        labels = Counter(sample.label for samples in splits.values() for sample in samples)
        ids, classes, odd = _classes(labels, names, args)
        splits = _without_faults(splits, odd, problems)
        everything = [sample for samples in splits.values() for sample in samples]
        problems.settle(options.on_error, len(everything))
        if not everything:
            raise DataError(f"{args.src} has no usable rows, so there is nothing to pack.")
        if (ids or args.label) and (bare := [s.name for s in everything if s.label not in ids]):
            log.warning(
                "no label, and so no cls, for %s of the images: %s", f"{len(bare):,}", some(bare)
            )
        _report_texts(everything)
        keys = iter(safe_keys([sample.name for sample in everything]))
        items = {
            split: _items(samples, [next(keys) for _ in samples], ids)
            for split, samples in splits.items()
        }
        return pack(items, args.out, options, metadata={"classes": classes} if classes else {})


def _read_splits(
    args: argparse.Namespace, spool: Callable[[int], Path], problems: Problems, options: PackOptions
) -> tuple[dict[str, list[_TableSample]], list[str] | None]:
    """The good samples of each split, and the names of the classes if the tables give them."""
    splits: dict[str, list[_TableSample]] = defaultdict(list)
    names: list[str] | None = None
    unchosen: dict[str, None] = {}

    def image(split: str | None) -> str | None:
        return args.image.replace("{split}", split) if args.image and split else args.image

    def wanted(split: str | None) -> Sequence[str]:
        return pattern_columns(given) if (given := image(split)) else ()

    source = Path(args.src)
    for table in read_tables(source, wanted, IMAGE_COLUMNS, spool, args.decode, problems, options):
        if not any(table.columns.values()):
            continue
        path, given = table.path, image(table.split)
        usual = list(table.class_names) if len(table.class_names) == 1 else _LABEL_COLUMNS
        label = _column(table, "--label", args.label, usual)
        by_column = None
        if not args.no_split:
            by_column = _column(table, "--split", args.split, ()) or split_column(table, label)
        if not label and not args.label:
            unchosen |= dict.fromkeys(table.class_names)
        own_names = table.class_names.get(label or "")
        if names and own_names and names != own_names:
            raise DataError(f"{path} names other classes than the table before it.")
        names = names or own_names
        text = _column(table, "--text", args.text, _TEXT_COLUMNS)
        files = checked_files(table, image_pattern(table, given), args.decode, problems, options)
        flagged = [name for name, flag in ((label, args.label), (text, args.text)) if flag]
        samples = list(_samples(table, files, label, text, flagged, problems))
        own: Sequence[str | None] | None = None
        if by_column:
            of_row = splits_in_column(table, by_column, problems)
            own = [of_row[sample.row] for sample in samples]
        elif not args.no_split:
            own = splits_in_paths(table, [sample.name for sample in samples])
        own = own or [named_split(table) or "train"] * len(samples)
        for sample, name in zip(samples, own, strict=True):
            if name:
                splits[name].append(sample)
    if unchosen:
        log.warning(
            "several columns hold classes (%s), so none is stored as cls. To choose one, add: %s",
            some(list(unchosen)),
            shlex.join(["--label", next(iter(unchosen)), "--overwrite"]),
        )
    return splits, names


def _column(table: TableCells, flag: str, given: str | None, usual: Sequence[str]) -> str | None:
    """The column that a flag names, or else one with a usual name."""
    found = next(filter(None, map(table.column_named, [given] if given else usual)), None)
    if found in table.embedded:
        if given:
            raise UsageError(f"{flag} {given}: that column holds files, which are packed anyway.")
        return None
    # A competition's test set has no labels.
    if given and not found and named_split(table) in (None, "train"):
        raise UsageError(f"{flag}: {table.path} has no {given!r}. {choices(given, table.columns)}")
    return found


def _samples(
    table: TableCells,
    files: Iterator[tuple[int, str, list[StoredFile]]],
    label: str | None,
    text: str | None,
    flagged: list[str | None],
    problems: Problems,
) -> Iterator[_TableSample]:
    if text and text not in flagged and list in map(type, table.columns[text]):
        text = None  # several captions each: they are in json
    others = {name: table.values(name) for name in table.columns if name not in flagged}
    origin = table._replace(columns={}, forms={}).origin  # which keeps no cells alive
    for row, name, stored in files:
        caption = table.columns[text][row] if text else None
        details = {key: cells[row] for key, cells in others.items()}
        try:
            if isinstance(caption, list | dict):
                raise DataError(f"its {text!r} is no text. Without --text it goes into json")
            yield _TableSample(
                name,
                stored,
                label_text(table.columns[label][row]) if label else "",
                ("" if caption is None else str(caption)).encode() if text else None,
                json_text(details).encode() if others else None,
                row,
                origin,
            )
        except UnicodeEncodeError:
            problems.add(table.origin(row), "its text holds half of a surrogate pair")
        except DataError as error:
            problems.add(table.origin(row), error)


def _classes(
    labels: Counter[str | None], names: list[str] | None, args: argparse.Namespace
) -> ClassIds:
    if args.classes and not names and None not in labels:
        return as_names(labels)
    if found := class_ids(labels, names):
        return found
    cause, advice = "the labels are lists", ""
    if None not in labels:
        example = max(filter(None, labels), key=len)
        cause = f"labels such as {example[:80]!r} are fractions or several classes"
        advice = " If each really is the name of one class, add --classes."
    if args.label:
        raise UsageError(
            f"--label {args.label}: a class is one name or whole number, but {cause}. "
            f"Leave out --label, and the column goes into json.{advice}"
        )
    log.warning("%s, so they are in json, and there is no cls.%s", cause, advice)
    return ClassIds({}, [])


def _without_faults(
    splits: dict[str, list[_TableSample]], odd: Collection[str], problems: Problems
) -> dict[str, list[_TableSample]]:
    """Hand to `problems` the rows that are wrong only in the light of all the others."""
    leaked = {}
    if len(splits) > 1:
        leaked = leaked_images({s: [*filter(None, map(_path, own))] for s, own in splits.items()})
    if not odd and not leaked:
        return splits
    good = defaultdict(list)
    for split, samples in splits.items():
        for sample in samples:
            if sample.label in odd:
                cause = f"its label {sample.label!r} is no whole number, as the others are"
                cure = "Empty such cells or, if all labels are names, add --classes"
                problems.add(sample.origin(sample.row), cause, cure=cure)
            elif other := leaked.get((split, _path(sample))):
                cause = f"it is in {split}, but {other} has its image too"
                problems.add(sample.origin(sample.row), cause)
            else:
                good[split].append(sample)
    return good


def _path(sample: _TableSample) -> str:
    """That of its image, or "" for an embedded one."""
    content = sample.files[0][1]
    return os.path.normpath(content.path) if isinstance(content, SourceFile) else ""


def _report_texts(samples: list[_TableSample]) -> None:
    blank = [s.name for s in samples if s.text is not None and not s.text.strip()]
    report_empty("caption", blank, len(samples))


def _items(samples: list[_TableSample], keys: list[str], ids: dict[str, int]) -> LazyItems:
    stored: dict[str | None, bytes] = {label: b"%d" % number for label, number in ids.items()}
    return LazyItems(
        _item,
        keys,
        [sample.files for sample in samples],
        [stored.get(sample.label) for sample in samples],
        [sample.text for sample in samples],
        [sample.details for sample in samples],
    )


def _item(key: str, files: list[StoredFile], *values: bytes | None) -> Item:
    item = Item(key, {}, key)
    for field, content, media in files:
        item.fields[field] = content
        if media:
            item.media[field] = media
    for field, value in zip(("cls", "txt", "json"), values, strict=True):
        if value is not None:
            item.fields[field] = value
    return item
