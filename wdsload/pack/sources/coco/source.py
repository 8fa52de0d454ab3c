"""COCO: a JSON file of boxes and masks, and the folder or zip of its images."""

import argparse
import functools
import json
import logging
import re
from collections import defaultdict
from typing import Any

from wdsload.dataset.class_lists import UNUSED
from wdsload.errors import DataError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.native.orientation import orientation
from wdsload.pack.checking import add_decode_flag, check_each, measure
from wdsload.pack.drawn_on import add_drawn_on_flag
from wdsload.pack.files import media_field
from wdsload.pack.items import Item, Media
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_left_out, some
from wdsload.pack.sources.coco.annotations import is_crowd
from wdsload.pack.sources.coco.sizes import Canvas, canvas_of, settled_ways
from wdsload.pack.text_files import read_json_at
from wdsload.pack.trees import FileTree, for_reading
from wdsload.storage import urls

HELP = "Images with the boxes and masks of a COCO annotation file."
EXAMPLE = """
    wdsload pack coco annotations/instances_train2017.json train2017 shards
    wdsload pack coco train.json train2017.zip shards --val val.json val2017.zip
"""
INPUTS = {"annotations": "the JSON file", "images": "the folder or zip of its images"}

log = logging.getLogger("wdsload")

_MOST_CLASSES = 2**16
_ID = int | float | str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val", nargs=2, metavar=("ANNOTATIONS", "IMAGES"), help="pack these as the split val"
    )
    add_decode_flag(parser)
    add_drawn_on_flag(parser)
    parser.add_argument(
        "--iscrowd",
        choices=("crowds", "objects"),
        help="what the annotations so marked are (default: crowds if few are, objects if all are)",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    problems = Problems()
    inputs = {"train": (args.annotations, args.images)} | ({"val": args.val} if args.val else {})
    splits = {}
    categories: dict[int, dict[str, Any]] = {}
    objects = crowds = 0
    for split, (annotations, images) in inputs.items():
        path, document = urls.redact(annotations), read_json_at(annotations, options)
        for category in _by_id(path, document, "categories").values():
            number = category["id"] = _number(category["id"])
            if type(number) is not int or not isinstance(name := category.get("name"), str):
                raise DataError(f"{path}: a category needs a whole number and a name: {category}.")
            if (known := categories.setdefault(number, category)["name"]) != name:
                raise DataError(f"{path}: category {number} is {name!r}, but in train {known!r}.")
        entries = _entries(path, document, problems)
        tree = FileTree.at(images, options.storage_options)
        jobs, options = _jobs(path, entries, tree, problems), for_reading(options, tree)
        splits[split] = _items(jobs, tree, frozenset(categories), problems, args, options)
        objects += sum(len(entry["annotations"]) for entry in entries)
        crowds += sum(sum(map(is_crowd, entry["annotations"])) for entry in entries)
    problems.settle(options.on_error, sum(map(len, splits.values())))
    items = [item for own in splits.values() for item in own]
    for item, key in zip(items, safe_keys([item.key for item in items]), strict=True):
        item.key = key
    ordered = [categories[number] for number in sorted(categories)]
    metadata = {"source": "coco", "categories": ordered}
    if (
        args.iscrowd or _meaning_of_iscrowd(urls.redact(args.annotations), crowds, objects)
    ) == "objects":
        metadata["iscrowd"] = "objects"
    if categories and min(categories) >= 0 and max(categories) < _MOST_CLASSES:
        # Labels are the file's own ids, which have gaps.
        names = {number: category["name"] for number, category in categories.items()}
        metadata["classes"] = [names.get(number, UNUSED) for number in range(max(names) + 1)]
    return pack(splits, args.out, options, metadata=metadata)


def _meaning_of_iscrowd(path: str, marked: int, total: int) -> str:
    """Real crowds are few, but CVAT marks every mask that was drawn with a brush as one."""
    if total / 2 < marked < total:
        raise DataError(
            f"{path}: {marked:,} of the {total:,} annotations are marked iscrowd, as some tools "
            "mark ordinary masks. Pass --iscrowd objects to train on them, or --iscrowd crowds if "
            "recipes.coco should leave them out."
        )
    return "objects" if 0 < marked == total else "crowds"


def _listed(path: str, document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = document.get(key)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise DataError(
            f"{path} is no COCO file of boxes or masks: it needs a list of objects named {key!r}, "
            f"and has {some(list(document)) or 'nothing'}."
        )
    return entries


def _number(value: Any) -> Any:
    """Some tools write whole numbers as text, or as 7.0."""
    is_whole = isinstance(value, str | float) and re.fullmatch(r"-?\d{1,18}(\.0)?", str(value))
    return int(str(value).removesuffix(".0")) if is_whole else value


def _by_id(path: str, document: dict[str, Any], key: str) -> dict[Any, dict[str, Any]]:
    by_id: dict[Any, dict[str, Any]] = {}
    for at, entry in enumerate(_listed(path, document, key)):
        if not isinstance(entry.get("id"), int | str):
            raise DataError(f"{path}: {key}[{at}] needs an 'id' that is a whole number or text.")
        if by_id.setdefault(entry["id"], entry) is not entry:
            raise DataError(f"{path}: two of its {key} have the id {entry['id']!r}.")
    return by_id


def _entries(path: str, document: dict[str, Any], problems: Problems) -> list[dict[str, Any]]:
    """Each image's own entry, with its annotations added."""
    images = _by_id(path, document, "images")
    ids = {_number(each): each for each in images} | {each: each for each in images}
    annotations = _listed(path, {"annotations": []} | document, "annotations")
    _check_kind(path, annotations)
    own, strays = defaultdict(list), []
    for annotation in annotations:
        annotation["category_id"] = _number(annotation.get("category_id"))
        image = annotation.get("image_id")
        found = ids.get(image, ids.get(_number(image))) if isinstance(image, _ID) else None
        if found is None:
            strays.append(repr(image))
        else:
            own[found].append(annotation)
    if strays and not own:
        raise DataError(f"{path}: no image has the id of any annotation, such as {strays[0]}.")
    report_left_out(path, "annotation(s) whose image_id no image has", strays)
    if not own:
        log.warning("%s has no annotations, so its images have no objects", path)
    entries = []
    for number, image in images.items():
        if isinstance(image.get("file_name"), str):
            sides = {side: _number(image[side]) for side in ("width", "height") if side in image}
            entries.append(image | sides | {"annotations": own[number]})
        else:
            problems.add(f"{path}, image {number}", "it has no 'file_name'")
    return entries


def _check_kind(path: str, annotations: list[dict[str, Any]]) -> None:
    """Refuse a whole file of which no object would come."""
    if any("segments_info" in each for each in annotations):
        raise DataError(
            f"{path} is a panoptic file, whose masks are PNGs of their own. Give the instances "
            "file, or pack those PNGs with `wdsload pack folder IMAGES OUT --masks PNGS`."
        )
    boxes = (each.get("bbox") for each in annotations)
    numbers = (
        n for box in boxes if isinstance(box, list) for n in box if isinstance(n, float | int)
    )
    if 0 < max(numbers, default=0) <= 1:
        raise DataError(
            f"{path}: no bbox has a number above 1, so they are shares of the image, where COCO "
            "has pixels. Multiply them by each image's width and height."
        )


def _jobs(
    path: str, entries: list[dict[str, Any]], tree: FileTree, problems: Problems
) -> list[tuple[str, dict[str, Any]]]:
    """The file of each entry."""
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
        tree.shown,
        f"image(s) that {urls.basename(path)} does not list",
        sorted({*files} - dict(jobs).keys()),
    )
    return jobs


def _items(
    jobs: list[tuple[str, dict[str, Any]]],
    tree: FileTree,
    categories: frozenset[int],
    problems: Problems,
    args: argparse.Namespace,
    options: PackOptions,
) -> list[Item]:
    items, turned = [], []
    examine = functools.partial(_examine, tree, categories, args.decode)
    results = check_each(examine, jobs, len(jobs), options)
    for result, (file, entry) in zip(results, jobs, strict=True):
        if isinstance(result, str):
            problems.add(tree.place(file), result)
            continue
        size, stamp, media, details, canvas = result
        field = media_field(file)
        fields = {field: tree.source(file, size, stamp, None), "json": details}
        key = file.rpartition(".")[0]
        items.append(Item(key, fields, tree.place(file), {field: media}, file))
        if canvas:
            turned.append(
                (canvas, tree.place(file) if entry["annotations"] else None, fields, entry)
            )
    ways = settled_ways([each[0] for each in turned], [each[1] for each in turned], args.drawn_on)
    for (_, _, fields, entry), way in zip(turned, ways, strict=True):
        if way == "stored":
            fields["json"] = _as_json(entry | {"ignore_exif": True})
    return items


def _examine(
    tree: FileTree, categories: frozenset[int], decode: bool, job: tuple[str, dict[str, Any]]
) -> tuple[int, int, Media, bytes, Canvas | None]:
    file, entry = job
    for label in (annotation["category_id"] for annotation in entry["annotations"]):
        if type(label) is not int or label not in categories:
            raise DataError(f"no category has the id {label!r}")
    data, stamp = tree.read(file)
    media = measure("", data, decode=decode)
    return len(data), stamp, media, _as_json(entry), canvas_of(entry, media[:2], orientation(data))


def _as_json(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode()
