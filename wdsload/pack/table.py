"""A table with a row for each image: CSV, JSONL or Parquet, as Kaggle and Hugging Face have."""

import argparse
import contextlib
import functools
import json
import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.common.arguments import choices
from wdsload.errors import DataError, UsageError
from wdsload.pack.checking import add_decode_flag
from wdsload.pack.items import Item, safe_keys
from wdsload.pack.packer import PackOptions, pack
from wdsload.pack.path_patterns import pattern_columns
from wdsload.pack.problems import Problems
from wdsload.pack.splitting import SPLIT_NAMES
from wdsload.pack.spool import spool_folder
from wdsload.pack.table_files import TableCells, find_tables, read_cells
from wdsload.pack.table_images import IMAGE_COLUMNS, StoredFile, checked_files, image_pattern
from wdsload.pack.table_labels import class_ids, label_text
from wdsload.pack.text import report_empty, some

HELP = "A CSV, JSONL or Parquet table with a row for each image, or a folder of such tables."
EXAMPLE = """
    wdsload pack table train.csv shards --image 'train_images/{image_id}.jpg' --label label
    wdsload pack table captions/metadata.jsonl shards
    wdsload pack table food101/data shards
"""
DEFAULT_SEED = 0

_LABEL_COLUMNS = ("label", "labels")
_TEXT_COLUMNS = ("text", "caption")

log = logging.getLogger("wdsload")

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode


class _TableSample(NamedTuple):
    name: str
    files: list[StoredFile]
    label: str | None
    text: bytes | None
    details: bytes | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image",
        metavar="COLUMN",
        help="the column of the images or their paths, or a pattern such as 'images/{id}.jpg'",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the column of the class, stored as cls")
    parser.add_argument("--text", metavar="COLUMN", help="the column of the caption, stored as txt")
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
        everything = [sample for samples in splits.values() for sample in samples]
        problems.settle(options.on_error, len(everything))
        if not everything:
            raise DataError(f"{args.src} has no usable rows, so there is nothing to pack.")
        ids, classes = _classes(everything, names, args.label)
        _report_texts(everything)
        keys = iter(safe_keys([sample.name for sample in everything]))
        items = {
            split: _TableItems(samples, [next(keys) for _ in samples], ids)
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
    for number, (path, split) in enumerate(find_tables(Path(args.src))):
        given = args.image.replace("{split}", split) if args.image and split else args.image
        wanted = pattern_columns(given) if given else ()
        own_spool = functools.partial(spool, number)
        table = read_cells(path, wanted, IMAGE_COLUMNS, own_spool, args.decode, problems, options)
        if not table.numbers:
            continue
        table = table._replace(split=split)
        usual = list(table.class_names) if len(table.class_names) == 1 else _LABEL_COLUMNS
        label = _column(table, "--label", args.label, usual, split)
        if not label and not args.label:
            unchosen |= dict.fromkeys(table.class_names)
        own_names = table.class_names.get(label or "")
        if names and own_names and names != own_names:
            raise DataError(f"{path} names other classes than the table before it.")
        names = names or own_names
        text = _column(table, "--text", args.text, _TEXT_COLUMNS, split)
        files = checked_files(table, image_pattern(table, given), args.decode, problems, options)
        flagged = [name for name, flag in ((label, args.label), (text, args.text)) if flag]
        samples = list(_samples(table, files, label, text, flagged, problems))
        for sample, own in zip(samples, _splits_of(samples, split), strict=True):
            splits[own].append(sample)
    if unchosen:
        log.warning(
            "several columns hold classes (%s), so none is stored as cls. To choose one, add: %s",
            some(list(unchosen)),
            shlex.join(["--label", next(iter(unchosen)), "--overwrite"]),
        )
    return splits, names


def _column(
    table: TableCells, flag: str, given: str | None, usual: Sequence[str], split: str | None
) -> str | None:
    """The column that a flag names, or else one with a usual name."""
    found = next(filter(None, map(table.column_named, [given] if given else usual)), None)
    if found in table.embedded:
        if given:
            raise UsageError(f"{flag} {given}: that column holds files, which are packed anyway.")
        return None
    if given and not found and split in (None, "train"):  # a competition's test set has no labels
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
    for row, name, stored in files:
        caption = table.columns[text][row] if text else None
        try:
            if isinstance(caption, list | dict):
                raise DataError(f"its {text!r} is no text. Without --text it goes into json")
            yield _TableSample(
                name,
                stored,
                label_text(table.columns[label][row]) if label else "",
                ("" if caption is None else str(caption)).encode() if text else None,
                _encoded({key: cells[row] for key, cells in others.items()}) if others else None,
            )
        except UnicodeEncodeError:
            problems.add(table.origin(row), "its text holds half of a surrogate pair")
        except DataError as error:
            problems.add(table.origin(row), error)


def _encoded(details: dict[str, Any]) -> bytes:
    try:
        return _to_json(details).encode()
    except ValueError:  # JSON has no NaN or infinity
        plain = json.loads(json.dumps(details, default=str), parse_constant=lambda _: None)
        return _to_json(plain).encode()


def _splits_of(samples: list[_TableSample], split: str | None) -> list[str]:
    """One table may list the images of train/ and test/ together."""
    tops = [sample.name.partition("/")[0].lower() for sample in samples]
    if split is None and "train" in tops and SPLIT_NAMES.keys() >= set(tops):
        return tops
    return [split or "train"] * len(samples)


def _classes(
    samples: list[_TableSample], names: list[str] | None, flag: str | None
) -> tuple[dict[str, int], list[str]]:
    found = class_ids({sample.label for sample in samples}, names)
    if found is None and flag:
        raise UsageError(
            f"--label {flag}: a class is one name or whole number, but this column has lists or "
            "fractions. Leave out --label, and the column goes into json."
        )
    ids, classes = found or ({}, [])
    bare = [sample.name for sample in samples if sample.label not in ids]
    if bare and (ids or flag):
        log.warning(
            "no label, and so no cls, for %s of the images: %s", f"{len(bare):,}", some(bare)
        )
    return ids, classes


def _report_texts(samples: list[_TableSample]) -> None:
    blank = [s.name for s in samples if s.text is not None and not s.text.strip()]
    report_empty("caption", blank, len(samples))


class _TableItems(Sequence[Item]):
    """Makes each item when it is asked for."""

    def __init__(self, samples: list[_TableSample], keys: list[str], ids: dict[str, int]) -> None:
        self._samples, self._keys = samples, keys
        self._ids = {label: b"%d" % number for label, number in ids.items()}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, row: Any) -> Any:
        name, files, label, text, details = self._samples[row]
        item = Item(self._keys[row], {}, name)
        for field, content, media in files:
            item.fields[field] = content
            if media:
                item.media[field] = media
        for field, value in ("cls", self._ids.get(label)), ("txt", text), ("json", details):
            if value is not None:
                item.fields[field] = value
        return item
