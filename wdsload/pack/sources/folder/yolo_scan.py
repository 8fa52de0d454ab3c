"""Tell whether a folder is laid out for YOLO, and if so find its samples."""

import logging
import os
from collections import defaultdict
from typing import Any

from wdsload.dataset.class_lists import UNUSED
from wdsload.errors import DataError
from wdsload.pack.reports import some
from wdsload.pack.sources.folder import yolo_layout as yolo
from wdsload.pack.sources.folder.roles import (
    folder_of,
)
from wdsload.pack.sources.folder.sorted_files import FolderScan, FoundFile, SortedFiles
from wdsload.pack.sources.folder.yolo_labels import MOST_CLASSES, YoloLabels

log = logging.getLogger("wdsload")


def scan_yolo(files: SortedFiles) -> FolderScan | None:
    """None unless --yolo says that it is a YOLO folder, or it plainly is one."""
    flags, is_told = files.flags, files.flags.yolo is not None
    has_other_aim = flags.classes is not None or flags.masks
    if files.what != "image" or (has_other_aim and not is_told):
        return None
    images = [file.path for file in files.mains]
    if not (labels := yolo.label_files(images, files.texts)):
        labels = {file.path: file.caption for file in files.mains if file.caption}
        above, folder, below = files.tree.root.rpartition("/images/")
        lie_beside = folder and not labels and os.path.isdir(f"{above}/labels/{below}")
        way = f" For the boxes in {above}/labels, pack {above} itself." if lie_beside else ""
        if not is_told:
            if way:
                log.warning("the images are packed alone.%s", way)
            if yolo.look_like_labels(files.tree, [*labels.values()]):
                log.warning("the .txt files are packed as captions. For boxes, add --yolo")
            return None
        if not labels:
            raise DataError(
                f"--yolo: no image in {files.src} has a label file. That of images/a.jpg is "
                f"labels/a.txt or images/a.txt, and SRC must hold both.{way}"
            )
        files.mains = [FoundFile(image, None) for image in images]
    root = yolo.root_of(labels)
    settings = yolo.read_settings(files.tree, root, {*files.others, *files.texts}, flags)
    if not (is_told or settings.splits) and not (
        (flags.splits or yolo.lie_as_usual(labels, root))
        and (settings.names or yolo.look_like_labels(files.tree, [*labels.values()]))
    ):
        return None

    lists: list[str] = []
    if settings.splits and not flags.splits:
        split_of, lists = yolo.splits_by_settings(
            files.tree, images, root, settings, {*files.texts}
        )
    else:
        files.check_splits({*map(folder_of, images)})
        split_of = yolo.splits_by_folder(files.src, images, root, flags.splits)
    used = {*labels.values(), *settings.files, *lists}
    for names in files.others, files.texts:
        names[:] = [name for name in names if name not in used]
    files.left_out["not in a split"] += [image for image in images if image not in split_of]
    if bare := [image for image in split_of if image not in labels]:
        log.warning("no label file, so no objects, for %s image(s): %s", len(bare), some(bare))

    reader = YoloLabels(
        "labels",
        files.tree,
        len(settings.names) or MOST_CLASSES,
        settings.keypoints,
        flags.drawn_on == "stored",
    )
    is_wrapped = files.tree.archive and all(image.startswith(root) for image in images)
    start = len(root) if is_wrapped else 0
    if start:
        files.enter(root[:-1])
    by_split = defaultdict(list)
    for image, file in zip(images, files.mains, strict=True):
        if image in split_of:
            by_split[split_of[image]].append(file)
    metadata: dict[str, Any] = {"source": "coco"}
    if settings.names:
        named = [(n, name) for n, name in enumerate(settings.names) if name != UNUSED]
        metadata["categories"] = [{"id": number, "name": name} for number, name in named]
        metadata["classes"] = list(settings.names)
    labels = {image[start:]: text for image, text in labels.items()}
    return FolderScan(dict(by_split), metadata, files.tree, files.kind, [(reader, labels)])
