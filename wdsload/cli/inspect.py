"""`wdsload inspect`: what is in these shards?"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from wdsload.cli import arguments, conditions
from wdsload.cli.columns import print_columns, summarize_columns
from wdsload.cli.reading import class_name, read_field, rows_in_turn
from wdsload.cli.summary import print_summary, summarize
from wdsload.cli.terminal import byte_size, say, say_json, say_table, shortened
from wdsload.common.progress import progress_bar
from wdsload.dataset import discover
from wdsload.dataset.dataset import Dataset, Rows
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, StorageError, UsageError
from wdsload.format.index import encode_name
from wdsload.pack.flags import at_least
from wdsload.pack.keys import safe_keys
from wdsload.storage import Store

HELP = "Show splits, counts, fields, columns, class balance and image sizes, or one sample."
EXAMPLE = """
    wdsload inspect shards
    wdsload inspect 's3://my-bucket/data/train-{0000..0099}.tar' --json
    wdsload inspect shards --join '{shard}.parquet' --where 'similarity > 0.3'
    wdsload inspect shards --key cat_0481 --extract sample
"""

_LONGEST_TEXT = 1 << 16
_FIRST_KEYS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_url(parser)
    parser.add_argument("--split", help="only this split (default: all)")
    parser.add_argument("--key", metavar="K", help="show the sample with this key")
    parser.add_argument("-o", "--extract", metavar="DIR", help="with --key, save its fields here")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--sample",
        type=at_least(1),
        metavar="N",
        help="take sizes and classes from N random samples (default: all of a small dataset)",
    )
    extent.add_argument(
        "--all", dest="sample", action="store_const", const=sys.maxsize, help="take them from all"
    )
    conditions.add_arguments(parser)
    arguments.add_on_error(parser, "on a damaged tar with no index, stop (default) or go on")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.extract is not None and args.key is None:
        raise UsageError("--extract saves one sample. Name it with --key.")
    store = Store(args.storage_options)
    if args.key is not None and conditions.are_given(args):
        raise UsageError("--key shows a sample as it is stored. Leave out --where and --join.")
    found = args.split or discover.find(store, args.url)
    splits = found.split_names if isinstance(found, discover.Found) else [args.split]
    definitions = [conditions.chosen(args, store, split) for split in splits]
    datasets = [definition.branches[0].indexed() for definition in definitions]
    if args.key is not None:
        _show_samples(datasets, args)
        return 0
    summaries = {}
    for dataset, definition in zip(datasets, definitions, strict=True):
        selection = definition.selection
        first = selection.resolve(np.arange(min(_FIRST_KEYS, selection.count)), 0).number
        summaries[dataset.split] = {
            **summarize(dataset, selection, args.sample),
            **summarize_columns(definition, args.sample),
            "first_keys": DatasetReader(dataset).rows(first).key_list(),
        }
    name, metadata = datasets[0].name, datasets[0].metadata
    if args.json:
        say_json({"url": name, "splits": summaries, "metadata": metadata})
    else:
        say(name)
        for key, value in metadata.items():
            say(f"  {shortened(f'{key}: {json.dumps(value, ensure_ascii=False)}', 96)}")
        for split, summary in summaries.items():
            say()
            print_summary(split, summary)
            print_columns(summary)
            if summary["first_keys"]:
                say(f"  first keys: {', '.join(summary['first_keys'])}")
    return int(any(summary["unreadable_labels"] for summary in summaries.values()))


def _show_samples(datasets: list[Dataset], args: argparse.Namespace) -> None:
    """Show every sample with the key, since other programs' keys may repeat."""
    found = [(dataset, row) for dataset in datasets for row in _find(dataset, args.key)]
    if not found:
        examples = [DatasetReader(d).rows(np.arange(1)).key_list()[0] for d in datasets if d.count]
        like = f" Its keys look like {examples[0]!r}." if examples else ""
        raise DataError(f"{datasets[0].name} has no sample with the key {args.key!r}.{like}")
    samples = []
    for (dataset, row), stem in zip(found, safe_keys([args.key] * len(found)), strict=True):
        fields = {}
        for field, cell in zip(row.fields, row.cells[0], strict=True):
            (data,) = read_field(dataset, row, field)
            if isinstance(data, DataError):
                raise data
            if data is not None:
                fields[field] = _describe(dataset, field, cell, data)
                if args.extract is not None:
                    name = f"{stem}.{_safe_extension(field, row.fields.index(field))}"
                    fields[field]["file"] = _save(Path(args.extract, name), data)
        shard = DatasetReader(dataset).shard(row.shard[0]).name
        samples.append({"key": args.key, "split": dataset.split, "shard": shard, "fields": fields})

    if args.json:
        say_json({"samples": samples})
        return
    for sample in samples:
        say(f"{sample['key']} ({sample['split']}, {sample['shard']})")
        fields = sample["fields"]
        say_table(
            [(f, byte_size(facts["bytes"]), _brief(facts)) for f, facts in fields.items()], "<><"
        )


def _find(dataset: Dataset, key: str) -> list[Rows]:
    found, wanted = [], encode_name(key)
    with progress_bar(f"searching {dataset.split}", dataset.count, "sample") as bar:
        for rows in rows_in_turn(dataset):
            found += [rows[[row]] for row in np.flatnonzero(rows.keys == wanted).tolist()]
            bar.update(len(rows))
    return found


def _describe(dataset: Dataset, field: str, cell: Any, data: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = {"bytes": len(data)}
    if cell["width"]:
        return facts | {name: int(cell[name]) for name in ("width", "height", "frames")}
    try:
        if len(data) <= _LONGEST_TEXT and b"\0" not in data:
            facts["text"] = data.decode()
            if field == "cls" and (name := class_name(dataset.metadata, int(data))):
                facts["class"] = name
    except ValueError:
        pass  # not text, or a label that is no number
    return facts


def _brief(facts: dict[str, Any]) -> str:
    words = [shortened(facts["text"].strip(), 2000)] if "text" in facts else []
    if "width" in facts:
        words.append(f"{facts['width']}x{facts['height']}")
    if facts.get("frames", 1) > 1:
        words.append(f"{facts['frames']:,} frames")
    if "class" in facts:
        words.append(f"({facts['class']})")
    if "file" in facts:
        words.append(f"-> {facts['file']}")
    return " ".join(words)


def _safe_extension(field: str, column: int) -> str:
    if re.fullmatch(r"[a-z0-9_-]{1,24}(\.[a-z0-9_-]{1,24}){0,3}", field):
        return field
    return f"Field{column}.bin"  # no real field has a capital letter


def _save(path: Path, data: bytes) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not (path.is_file() and path.read_bytes() == data):
            with path.open("xb") as file:
                file.write(data)
    except FileExistsError as error:
        raise UsageError(f"{error.filename} already exists. Extract to another folder.") from error
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
    return str(path)
