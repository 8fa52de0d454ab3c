"""COCO: a JSON file of boxes and masks, and the folder or zip of its images."""

import argparse
import contextlib
import functools
import io
import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from PIL import Image

from wdsload.errors import DataError
from wdsload.pack.checking import add_decode_flag, check_each, measure
from wdsload.pack.coco_annotations import check_annotation
from wdsload.pack.items import Item, Media, media_field, safe_keys
from wdsload.pack.packer import PackOptions, pack
from wdsload.pack.problems import Problems
from wdsload.pack.text import read_json, report_left_out, some
from wdsload.pack.trees import FileTree
from wdsload.shards.probe import IMAGE_TYPES

HELP = "Images with the boxes and masks of a COCO annotation file."
EXAMPLE = """
    wdsload pack coco annotations/instances_train2017.json train2017 shards
    wdsload pack coco train.json train2017.zip shards --val val.json val2017.zip
"""
DEFAULT_SEED = 0
INPUTS = {"annotations": "the JSON file", "images": "the folder or zip of its images"}

log = logging.getLogger("wdsload")

_MOST_CLASSES = 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val", nargs=2, metavar=("ANNOTATIONS", "IMAGES"), help="pack these as the split val"
    )
    add_decode_flag(parser)


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    problems = Problems()
    inputs = {"train": (args.annotations, args.images)} | ({"val": args.val} if args.val else {})
    splits = {}
    categories: dict[int, dict[str, Any]] = {}
    for split, (annotations, images) in inputs.items():
        path = Path(annotations)
        document = read_json(path)
        for number, category in _by_id(path, document, "categories").items():
            if type(number) is not int or not isinstance(name := category.get("name"), str):
                raise DataError(f"{path}: a category needs a whole number and a name: {category}.")
            if (known := categories.setdefault(number, category)["name"]) != name:
                raise DataError(f"{path}: category {number} is {name!r}, but in train {known!r}.")
        entries = _entries(path, document, categories, problems)
        splits[split] = _items(path, entries, FileTree.at(images), args.decode, problems, options)
    problems.settle(options.on_error, sum(map(len, splits.values())))
    items = [item for own in splits.values() for item in own]
    for item, key in zip(items, safe_keys([item.key for item in items]), strict=True):
        item.key = key
    ordered = [categories[number] for number in sorted(categories)]
    metadata = {"source": "coco", "categories": ordered}
    if categories and min(categories) >= 0 and max(categories) < _MOST_CLASSES:
        # Labels are the file's own ids, which have gaps.
        names = {number: category["name"] for number, category in categories.items()}
        metadata["classes"] = [names.get(number, "N/A") for number in range(max(names) + 1)]
    return pack(splits, args.out, options, metadata=metadata)


def _listed(path: Path, document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = document.get(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DataError(
            f"{path} is no COCO file of boxes or masks: it needs a list of objects named {key!r}, "
            f"and has {some(list(document)) or 'nothing'}."
        )
    return entries


def _by_id(path: Path, document: dict[str, Any], key: str) -> dict[Any, dict[str, Any]]:
    by_id: dict[Any, dict[str, Any]] = {}
    for at, entry in enumerate(_listed(path, document, key)):
        if not isinstance(entry.get("id"), int | str):
            raise DataError(f"{path}: {key}[{at}] needs an 'id' that is a whole number or text.")
        if by_id.setdefault(entry["id"], entry) is not entry:
            raise DataError(f"{path}: two of its {key} have the id {entry['id']!r}.")
    return by_id


def _entries(
    path: Path, document: dict[str, Any], categories: dict[int, Any], problems: Problems
) -> list[dict[str, Any]]:
    """Each image's own entry, with its annotations added."""
    images = _by_id(path, document, "images")
    own, strays = defaultdict(list), []
    for annotation in _listed(path, {"annotations": []} | document, "annotations"):
        if isinstance(image := annotation.get("image_id"), int | str) and image in images:
            own[image].append(annotation)
        else:
            strays.append(repr(image))
    if strays and not own:
        raise DataError(f"{path}: no image has the id of any annotation, such as {strays[0]}.")
    report_left_out(path, "annotation(s) whose image_id no image has", strays)
    if not own:
        log.warning("%s has no annotations, so its images have no objects", path)
    entries = []
    for number, image in images.items():
        labels = [annotation.get("category_id") for annotation in own[number]]
        if not isinstance(image.get("file_name"), str):
            problems.add(f"{path}, image {number}", "it has no 'file_name'")
        elif unknown := [n for n in labels if type(n) is not int or n not in categories]:
            problems.add(f"{path}, image {number}", f"no category has the id {unknown[0]!r}")
        else:
            entries.append(image | {"annotations": own[number]})
    return entries


def _items(
    path: Path,
    entries: list[dict[str, Any]],
    tree: FileTree,
    decode: bool,
    problems: Problems,
    options: PackOptions,
) -> list[Item]:
    files = [
        listing.prefix + name
        for listing in tree.walk()
        for name in listing.files
        if media_field(name) in IMAGE_TYPES
    ]
    by_name = defaultdict(list)
    for file in files:
        by_name[file.rpartition("/")[2]].append(file)
    jobs, missing = [], []
    for entry in entries:
        written = entry["file_name"].replace("\\", "/").removeprefix("./")
        # Either side may have more folders in front: a zip's own, or the labelling tool's.
        same = by_name.get(written.rpartition("/")[2], [])
        fitting = [f for f in same if f"/{f}".endswith(f"/{written}") or written.endswith(f"/{f}")]
        if len(fitting := [written] if written in same else fitting) == 1:
            jobs.append((fitting[0], entry))
        else:
            missing.append(written)
            cause = f"several files fit it, {fitting}" if fitting else f"it is not in {tree.shown}"
            problems.add(f"{path}, {written}", cause)
    if missing and not jobs:
        raise DataError(
            f"{tree.shown} holds none of the images of {path}, such as {missing[0]}, or holds them "
            "more than once. Give the folder or zip that they are in."
        )
    report_left_out(
        tree.shown, f"image(s) that {path.name} does not list", sorted({*files} - dict(jobs).keys())
    )

    items = []
    results = check_each(functools.partial(_examine, tree, decode), jobs, len(jobs), options)
    for result, (file, _) in zip(results, jobs, strict=True):
        if isinstance(result, str):
            problems.add(tree.place(file), result)
            continue
        field, size, stamp, media, details = result
        fields = {field: tree.source(file, size, stamp, None), "json": details}
        items.append(Item(file.rpartition(".")[0], fields, tree.place(file), {field: media}))
    return items


def _examine(
    tree: FileTree, decode: bool, job: tuple[str, dict[str, Any]]
) -> tuple[str, int, int, Media, bytes]:
    file, entry = job
    data, stamp = tree.read(file)
    media = measure("", data, decode=decode)
    size = entry.get("width") or media[0], entry.get("height") or media[1]
    if size != media[:2]:
        with contextlib.closing(Image.open(io.BytesIO(data))) as image:
            if size != image.size:
                raise DataError(
                    f"it is {media[0]}x{media[1]}, but its annotations are for {size[0]}x{size[1]}"
                )
        entry = entry | {"ignore_exif": True}  # they were drawn on the pixels as stored
    for annotation in entry["annotations"]:
        try:
            check_annotation(annotation, int(size[0]), int(size[1]))
        except DataError as error:
            raise DataError(f"annotation {annotation.get('id')}: {error}") from error
    details = json.dumps(entry, separators=(",", ":")).encode()
    return media_field(file), len(data), stamp, media, details
