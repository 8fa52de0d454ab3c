"""Notice a folder whose subfolders are no classes, and name the command that fits it."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from wdsload.errors import Error
from wdsload.pack.path_patterns import suggest_flag
from wdsload.pack.problems import Problems
from wdsload.pack.table_files import CSV_TYPES, TABLE_TYPES, read_csv_cells
from wdsload.pack.table_images import IMAGE_COLUMNS
from wdsload.pack.text import extension, some
from wdsload.pack.trees import FileTree

log = logging.getLogger("wdsload")

_SPLIT = r"(train|training|val|valid|validation|test|testing)"
_IMAGES = re.compile(
    rf"({_SPLIT}|jpeg|png)?[ _-]?(images?|imgs?)[ _-]?{_SPLIT}?|{_SPLIT}20\d\d", re.IGNORECASE
)
_MASKS = re.compile(
    r"(.*[ _-])?(masks?|labels?|annotations?|segmentations?(class)?|gt|trimaps?)", re.IGNORECASE
)
_TABLE_NAME = re.compile(r"train|metadata|labels?|captions?", re.IGNORECASE)
_COCO_NAME = re.compile(r"(instances_|annotations/).*\.json$|coco\.json$", re.IGNORECASE)


def warn_of_other_layout(
    source: FileTree,
    out: str,
    classes: Sequence[str],
    folders: Sequence[str],
    others: Sequence[str],
) -> None:
    """`folders` are those that hold images, and `others` the files that were left out."""
    pictures = [name for name in classes if _IMAGES.fullmatch(name)]
    filled = {part for folder in folders for part in folder.split("/")}
    masks = [name for name in classes if name in filled and _MASKS.fullmatch(name)]
    near = [name for name in others if name.count("/") <= 1]
    tables = [name for name in near if extension(name) in TABLE_TYPES]
    tables = [name for name in tables if pictures or _TABLE_NAME.search(Path(name).stem)]
    coco = [name for name in near if _COCO_NAME.search(name)]
    place = source.place
    if source.archive:  # where its files will be once it is unzipped
        place = FileTree(os.path.join(os.path.splitext(source.archive)[0], source.root), "").place
    if pictures and masks:
        apart = source.archive is None and os.path.isdir(place(masks[0]))
        images, mask = (
            (place(pictures[0]), place(masks[0])) if apart else (source.archive, masks[0])
        )
        command = shlex.join(["folder", images or source.shown, out, "--masks", mask])
    elif coco and (pictures or not classes):
        annotations = min(coco, key=lambda name: ("train" not in name, "instances" not in name))
        images = min(folders, key=lambda name: ("train" not in name, name))
        command = shlex.join(["coco", place(annotations), place(images), out])
    elif tables and (pictures or not classes or "metadata." in tables[0]):
        table = min(tables, key=lambda name: ("train" not in name, "submission" in name))
        if Path(table).stem == "metadata":
            command = shlex.join(["table", os.path.normpath(place("")), out])
        else:
            command = f"{shlex.join(['table', place(table), out])} {_table_flags(place(table))}"
    elif pictures:
        command = shlex.join(["folder", source.shown, out, "--no-classes"])
    else:
        return
    cause = "the labels beside the images are not packed"
    if pictures:
        cause = f"the folders {some(classes)} are taken as classes, but do not look like any"
    unzip = ""
    if source.archive and not command.startswith("folder"):
        unzip = f"unzip it into {shlex.quote(os.path.splitext(source.archive)[0])} and "
    log.warning("%s. Instead, %srun: wdsload pack %s --overwrite", cause, unzip, command.strip())


def _table_flags(table: str) -> str:
    flag, label = "--image 'FOLDER/{COLUMN}.jpg'", "--label COLUMN"
    try:
        if extension(table) in CSV_TYPES:
            columns = read_csv_cells(Path(table), (), IMAGE_COLUMNS, Problems()).columns
            flag = suggest_flag(Path(table), columns) or flag
            others = [name for name in columns if f"{{{name}}}" not in flag]
            usual = [name for name in others if name.lower() in ("label", "class", "target")]
            guess = usual or (others if len(others) == 1 else [])
            label = shlex.join(["--label", guess[0]]) if guess else ""
    except Error:  # pack table will say what is wrong with it
        pass
    return f"{flag} {label}"
