"""A table with a row for each sample: CSV, JSON or Parquet, as Kaggle and Hugging Face have."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.common.arguments import choices
from wdsload.common.text import json_text
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import (
    AUDIO_TYPES,
    MIXED_LISTS,
    MULTI_HOT_FIELD,
    VIDEO_TYPES,
    field_role,
    field_type,
)
from wdsload.pack.checking import add_decode_flag
from wdsload.pack.items import Item, LazyItems, SourceFile
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_empty, some
from wdsload.pack.sources.table.cells import TableCells, TableHints, read_tables
from wdsload.pack.sources.table.copied_columns import refuse_further_columns
from wdsload.pack.sources.table.file_columns import (
    IMAGE_COLUMNS,
    check_header,
    file_columns,
    numbered_alike,
)
from wdsload.pack.sources.table.labels import ClassIds, as_names, class_ids, label_text
from wdsload.pack.sources.table.lists import (
    Labels,
    MultiHot,
    labels_of,
    list_classes,
    list_maker,
    multi_hot,
)
from wdsload.pack.sources.table.path_patterns import pattern_columns
from wdsload.pack.sources.table.row_files import RowFiles, StoredFile, checked_files
from wdsload.pack.sources.table.splits import (
    leaked_images,
    named_split,
    split_column,
    splits_in_column,
    splits_in_paths,
)
from wdsload.pack.sources.table.spool import spool_folder
from wdsload.pack.stored.bucket_spool import spool_in
from wdsload.pack.stored.byte_log import ByteLog, LoggedColumn
from wdsload.pack.stored.remote_files import is_url
from wdsload.storage import Store
from wdsload.storage.urls import redact

HELP = "A CSV, JSON or Parquet table of images, videos, sounds or text, or a folder or zip of such."
EXAMPLE = """
    wdsload pack table train.csv shards --image 'train_images/{image_id}.jpg' --label label
    wdsload pack table captions/metadata.jsonl shards
    wdsload pack table food101/data shards
    wdsload pack table train.txt shards --columns path,label --image 'videos/{path}'
    wdsload pack table llava.json shards --image 'data/{image}'
"""

_FILE_COLUMNS = (*IMAGE_COLUMNS, "images", "video", "audio")
_LABEL_COLUMNS = ("label", "labels")
_TEXT_COLUMNS = ("text", "caption")
_SPEECH_COLUMNS = ("sentence", "transcription", "transcript")
_SPOKEN = AUDIO_TYPES | VIDEO_TYPES
_HELD_BYTES = 32  # a shorter text takes no more memory than its number in the log

log = logging.getLogger("wdsload")

_StoredLabel = bytes | tuple[int, list[int]]  # a class, or the count of classes and those of a row


class _TableSample(NamedTuple):
    name: str
    path: str
    files: list[StoredFile]
    label: str | Labels | None
    text: bytes | int | None  # a number stands for bytes in the log
    details: bytes | int | None
    row: int
    origin: Callable[[int], str]  # of a row


class _ClassFacts(NamedTuple):
    """What the tables say of their classes."""

    names: list[str] | None
    least: int  # the length of their multi-hot cells


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--image",
        "--file",
        metavar="COLUMN",
        help="the column of the images, videos or sounds or of their paths, or a pattern such as "
        "'images/{id}.jpg' or 'frames/{id}/*.jpg'",
    )
    files.add_argument("--no-files", action="store_true", help="the rows are text alone")
    parser.add_argument("--optional-files", action="store_true", help="a row may have no file")
    names = parser.add_mutually_exclusive_group()
    names.add_argument(
        "--header", action="store_true", help="the first line of a CSV of text names its columns"
    )
    names.add_argument(
        "--columns",
        type=lambda names: [name.strip() for name in names.split(",")],
        metavar="NAMES",
        help="the columns of a list with no header, such as path,label; spaces may separate them",
    )
    parser.add_argument(
        "--label", action="append", metavar="COLUMN", help="the column of the class, stored as cls"
    )
    parser.add_argument(
        "--label-separator",
        metavar="TEXT",
        help="a cell holds several labels with this between them, stored multi-hot as cls.npy",
    )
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
    parser.add_argument(
        "--copy-columns",
        action="store_true",
        help="the further columns stay true under --segment and --short-side: copy them",
    )
    add_decode_flag(parser)
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="where embedded files wait to be shuffled (default: inside OUT, or TMPDIR)",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    args.label, *more = args.label or [None]
    if more:
        raise UsageError(
            "--label takes one column. The others go into json, where "
            f'attach("json.{more[0]}") finds them.'
        )
    with contextlib.ExitStack() as stack:
        folder = functools.cache(lambda: stack.enter_context(spool_folder(args.out, args.scratch)))

        def spool(number: object) -> Path:
            return folder() / str(number)

        bucket = None
        if options.ray is not None and is_url(args.out) and not args.scratch:
            store = stack.enter_context(contextlib.closing(Store(options.storage_options)))
            bucket = stack.enter_context(spool_in(args.out, store))
        options = dataclasses.replace(options, reads_urls=bool(bucket) or is_url(args.src))
        problems = Problems()
        texts = stack.enter_context(contextlib.closing(ByteLog()))
        with contextlib.closing(ByteLog()) as cells:
            splits, facts = _read_splits(args, spool, bucket, cells, texts, problems, options)
        labels = Counter(sample.label for samples in splits.values() for sample in samples)
        stored, classes, odd = _stored_labels(labels, facts, args)
        splits = _without_faults(splits, odd, problems)
        everything = [sample for samples in splits.values() for sample in samples]
        problems.settle(options.on_error, len(everything))
        if not everything:
            raise DataError(f"{redact(args.src)} has no usable rows, so there is nothing to pack.")
        bare = [sample.name for sample in everything if sample.label not in stored]
        if bare and (stored or args.label):
            log.warning(
                "no label, and so no cls, for %s of the rows: %s", f"{len(bare):,}", some(bare)
            )
        _report_texts(everything)
        keys = iter(safe_keys([sample.name for sample in everything]))
        items = {
            split: _items(samples, [next(keys) for _ in samples], stored, texts)
            for split, samples in splits.items()
        }
        metadata: dict[str, Any] = {"classes": classes} if classes else {}
        metadata |= {MIXED_LISTS: True} if _has_mixed_lists(everything) else {}
        del splits, everything
        return pack(items, args.out, options, metadata=metadata)


def _read_splits(
    args: argparse.Namespace,
    spool: Callable[[object], Path],
    bucket: str | None,
    cell_log: ByteLog,
    text_log: ByteLog,
    problems: Problems,
    options: PackOptions,
) -> tuple[dict[str, list[_TableSample]], _ClassFacts]:
    """The good samples of each split."""

    def image(split: str | None) -> str | None:
        return args.image.replace("{split}", split) if args.image and split else args.image

    def wanted(split: str | None) -> Sequence[str]:
        return pattern_columns(given) if (given := image(split)) else ()

    usual = [*_LABEL_COLUMNS, *_TEXT_COLUMNS, *(() if args.no_files else _FILE_COLUMNS)]
    usual += [given.strip().lower() for given in (args.label, args.text) if given]
    hints = TableHints(wanted, () if args.header else usual, args.columns or ())
    tables = [
        t
        for t in read_tables(
            args.src, hints, spool, bucket, cell_log, args.decode, problems, options
        )
        if t.rows
    ]
    labels = [_label_column(table, args.label) for table in tables]
    texts = [_column(table, "--text", args.text, _TEXT_COLUMNS) for table in tables]
    if args.no_files and (holder := next((t for t in tables if t.embedded), None)):
        raise UsageError(f"--no-files: {holder.path} holds files, in {holder.embedded[0]!r}.")
    for table, label, text in zip(tables, labels, texts, strict=True):
        if args.no_files and not (args.columns or label or text):
            check_header(table, args.header)
    columns = [
        {} if args.no_files else file_columns(table, image(table.split), text)
        for table, text in zip(tables, texts, strict=True)
    ]
    numbered_alike(tables, columns, args.optional_files)
    names = _class_names(tables, labels, args.label)
    are_lists, least = _make_lists(tables, labels, args)
    splits: dict[str, list[_TableSample]] = defaultdict(list)
    for label, text in zip(labels, texts, strict=True):
        table, own_files = tables.pop(0), columns.pop(0)  # so that its cells are freed in turn
        by_column = None
        if not args.no_split:
            by_column = _column(table, "--split", args.split, ()) or split_column(table, label)
        rows = [
            *checked_files(table, own_files, args.optional_files, args.decode, problems, options)
        ]
        if not text and any(f and field_type(f[0][0]) in _SPOKEN for *_, f in rows[:1]):
            text = _column(table, "--text", None, _SPEECH_COLUMNS)
        if not args.copy_columns:
            refuse_further_columns(table, own_files, (label, text, by_column), options.recoding)
        left_out = [label] if args.label and not are_lists else []
        left_out += [text] if args.text or (not own_files and not _has_lists(table, text)) else []
        samples = list(_samples(table, rows, label, are_lists, text, left_out, text_log, problems))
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
    return splits, _ClassFacts(names, least)


def _label_column(table: TableCells, given: str | None) -> str | None:
    usual = list(table.class_names) if len(table.class_names) == 1 else _LABEL_COLUMNS
    return _column(table, "--label", given, usual)


def _class_names(
    tables: Sequence[TableCells], labels: Sequence[str | None], given: str | None
) -> list[str] | None:
    names, unchosen = None, dict[str, None]()
    for table, label in zip(tables, labels, strict=True):
        if not label and not given:
            unchosen |= dict.fromkeys(table.class_names)
        own = table.class_names.get(label or "")
        if names and own and names != own:
            raise DataError(f"{table.path} names other classes than the table before it.")
        names = names or own
    if unchosen:
        log.warning(
            "several columns hold classes (%s), so none is stored as cls. To choose one, add: %s",
            some(list(unchosen)),
            shlex.join(["--label", next(iter(unchosen)), "--overwrite"]),
        )
    return names


def _make_lists(
    tables: list[TableCells], labels: Sequence[str | None], args: argparse.Namespace
) -> tuple[bool, int]:
    """If rows have several labels, make each cell a list. Also the length of multi-hot cells."""
    own = {at: label for at, label in enumerate(labels) if label}
    if args.label_separator and not own:
        raise UsageError("--label-separator needs the column of the labels: add --label COLUMN.")
    has_lists = any(_has_lists(tables[at], label) for at, label in own.items())
    if args.classes and not args.label_separator and not has_lists:
        return False, 0

    def cells() -> Iterator[Any]:
        return itertools.chain.from_iterable(tables[at].columns[label] for at, label in own.items())

    if not (listed := list_maker(cells, args.label_separator, bool(args.label))):
        return False, 0
    for at, label in own.items():
        tables[at].columns[label] = [*map(listed, tables[at].columns[label])]
        forms = {name: each for name, each in tables[at].forms.items() if name != label}
        tables[at] = tables[at]._replace(forms=forms)
    return True, max((len(cell) for cell in cells() if type(cell) is MultiHot), default=0)


def _has_lists(table: TableCells, column: str | None) -> bool:
    return column is not None and list in map(type, table.columns[column])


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
    rows: Sequence[RowFiles],
    label: str | None,
    are_lists: bool,
    text: str | None,
    left_out: list[str | None],
    text_log: ByteLog,
    problems: Problems,
) -> Iterator[_TableSample]:
    """The columns that are not `left_out` make each sample's json."""
    if text not in left_out and _has_lists(table, text):
        text = None  # several captions each: they are in json
    others = {name: table.values(name) for name in table.columns if name not in left_out}
    origin = table._replace(columns={}, forms={}).origin  # which keeps no cells alive

    def kept(value: str) -> bytes | int:
        data = value.encode()
        return data if len(data) <= _HELD_BYTES or data.isspace() else text_log.add(data)

    chosen = (table.columns[each] if each else itertools.repeat(None) for each in (label, text))
    lines = enumerate(zip(*chosen, *others.values(), strict=False))
    for row, name, path, stored in rows:
        cell, caption, *values = next(line for at, line in lines if at == row)
        try:
            if isinstance(caption, list | dict):
                raise DataError(f"its {text!r} is no text. Without --text it goes into json")
            yield _TableSample(
                name,
                path,
                stored,
                labels_of(cell) if are_lists and cell is not None else label_text(cell),
                kept("" if caption is None else str(caption)) if text else None,
                kept(json_text(dict(zip(others, values, strict=True)))) if others else None,
                row,
                origin,
            )
        except UnicodeEncodeError:
            problems.add(table.origin(row), "its text holds half of a surrogate pair")
        except DataError as error:
            problems.add(table.origin(row), error)


def _stored_labels(
    labels: Counter[Any], facts: _ClassFacts, args: argparse.Namespace
) -> tuple[dict[Any, _StoredLabel], list[str], Collection[str]]:
    """What each label is stored as, the names of the classes, and the labels that are mistakes."""
    if rows := [label for label in labels if isinstance(label, tuple)]:
        is_asked = bool(args.label or args.label_separator or args.classes)
        try:
            (ids, names, _), count = list_classes(
                rows, facts.names, args.classes, facts.least, is_asked
            )
        except (DataError, UsageError) as error:
            if is_asked:
                raise
            log.warning("the labels are in json, and there is no cls.npy. %s", error)
            return {}, [], ()
        log.info(
            "rows have several labels, of %s classes, so they are stored as %s",
            f"{count:,}",
            MULTI_HOT_FIELD,
        )
        return {row: (count, [ids[x] for x in row if x]) for row in rows}, names, ()
    ids, names, odd = _classes(labels, facts.names, args)
    return {label: b"%d" % number for label, number in ids.items()}, names, odd


def _classes(
    labels: Counter[str | None], names: list[str] | None, args: argparse.Namespace
) -> ClassIds:
    if args.classes and not names and None not in labels:
        return as_names(labels)
    if found := class_ids(labels, names):
        return found
    cause, advice = "the labels are lists of scores, objects or repeated labels", ""
    if None not in labels:
        example = max(filter(None, labels), key=len)
        cause = f"labels such as {example[:80]!r} are fractions or several classes"
        advice = (
            " If each really is the name of one class, add --classes. If a cell holds several, "
            "add --label-separator."
        )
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
    """That of its first file, or "" if that is embedded or it has none."""
    content = sample.files[0][1] if sample.files else None
    return os.path.normpath(content.path) if isinstance(content, SourceFile) else ""


def _has_mixed_lists(samples: list[_TableSample]) -> bool:
    """Whether numbered files of one column and medium differ in their extensions."""
    fields = {field for sample in samples for field, _, _ in sample.files}
    numbered = [f for f in fields if f.rpartition(".")[0].rpartition(".")[2].isdigit()]
    types = {(role, field_type(field)) for field in numbered if (role := field_role(field))}
    return len(types) > len(dict(types))


def _report_texts(samples: list[_TableSample]) -> None:
    blank = [s.name for s in samples if type(s.text) is bytes and not s.text.strip()]
    report_empty("caption", blank, len(samples), "rows")


def _items(
    samples: list[_TableSample], keys: list[str], stored: dict[Any, _StoredLabel], texts: ByteLog
) -> LazyItems:
    return LazyItems(
        _item,
        keys,
        [sample.path for sample in samples],
        [sample.files for sample in samples],
        [stored.get(sample.label) for sample in samples],
        LoggedColumn(texts, [sample.text for sample in samples]),
        LoggedColumn(texts, [sample.details for sample in samples]),
    )


def _item(
    key: str, path: str, files: list[StoredFile], label: _StoredLabel | None, *values: bytes | None
) -> Item:
    item = Item(key, {}, key, path=path)
    for field, content, media in files:
        item.fields[field] = content
        if media:
            item.media[field] = media
    if isinstance(label, tuple):
        item.fields[MULTI_HOT_FIELD] = multi_hot(*label)
    elif label is not None:
        item.fields["cls"] = label
    for field, value in zip(("txt", "json"), values, strict=True):
        if value is not None:
            item.fields[field] = value
    return item
