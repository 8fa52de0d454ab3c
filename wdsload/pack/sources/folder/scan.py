"""Find the splits, classes and paired files of a folder's samples."""

import logging
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from wdsload.errors import DataError
from wdsload.format.split_names import split_called
from wdsload.pack.files import without_extension
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.folder.companions import Caption
from wdsload.pack.sources.folder.layout_check import LayoutCheck
from wdsload.pack.sources.folder.pairs import PairedFolder
from wdsload.pack.sources.folder.roles import (
    ONE_SPLIT,
    FolderRole,
    SplitFolder,
    folder_of,
    known_splits,
    place_folders,
    subfolders,
)
from wdsload.pack.sources.folder.sorted_files import FolderFlags, FolderScan, FoundFile, SortedFiles
from wdsload.pack.sources.folder.yolo_scan import scan_yolo
from wdsload.pack.trees import FileTree

log = logging.getLogger("wdsload")


def scan_folder(tree: FileTree, out: str, flags: FolderFlags, problems: Problems) -> FolderScan:
    """Sort what `tree` holds. Files that belong to no sample are counted in a warning.

    A layout that is not clear is refused, with a command that fits it. `out` and earlier packs
    may lie inside: they change nothing.
    """
    paired = [
        PairedFolder(tree, folder, flags.storage_options, name) for name, folder in flags.pairs
    ]
    paired += [PairedFolder(tree, flags.masks, flags.storage_options)] if flags.masks else []
    left_out: dict[str, list[str]] = defaultdict(list)
    try:
        files = SortedFiles(tree, out, flags, paired, problems, left_out)
        scan = scan_yolo(files) or _by_folders(files)
    finally:
        for reason, paths in left_out.items():
            if paths:
                count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
                log.warning("left out %s (%s): %s", count, reason, some(paths))
    kept = [file for found in scan.splits.values() for file in found]
    bare = [file.path for file in kept if file.caption is None]
    if 0 < len(bare) < len(kept):
        log.warning("no caption for %s of the %ss: %s", f"{len(bare):,}", files.what, some(bare))
    if len(bare) < len(kept):
        captions = {file.path: file.caption for file in kept}
        scan.companions.insert(0, (Caption("caption", scan.tree), captions))
    paths_by_split = [[file.path for file in found] for found in scan.splits.values() if paired]
    for folder in paired:
        partners = folder.pair(paths_by_split, scan.tree, problems)
        scan.companions.append((folder.companion, partners))
        for found in scan.splits.values():
            found[:] = [file for file in found if file.path in partners]
    return scan


def _by_folders(files: SortedFiles) -> FolderScan:
    classes, splits = files.flags.classes, files.flags.splits
    # A zip is often made of a folder, and paired files lie beside the folder of their samples.
    while (files.tree.archive or files.paired) and (top := _only_folder(files.mains, splits)):
        files.enter(top)
    filled = dict.fromkeys(folder_of(file.path) for file in files.mains).keys()
    files.check_splits(filled)
    chosen = splits or known_splits(filled)
    placed = place_folders(filled, chosen)
    if classes and not splits and not any(place.inner for place in placed.values()):
        chosen, placed = ONE_SPLIT, place_folders(filled, ONE_SPLIT)
    names = []
    if classes is not False and any(place.inner for place in placed.values()):
        every = place_folders((f"{folder}/" for folder in files.folders), chosen)
        names = sorted({place.class_name for place in every.values()} - {""})
    is_wrapper = bool(files.paired) and len(names) == 1  # train/images, beside train/masks
    _check_layout(files, chosen, placed, is_wrapper)

    by_split = _arrange(
        files.tree.shown, files.what, files.mains, placed, names, files.left_out, files.flags
    )
    if is_wrapper:
        names = []
        for found in by_split.values():
            found[:] = [file._replace(label=None) for file in found]
    if chosen != ONE_SPLIT and not splits:
        log.info("the folders %s are taken as splits", ", ".join(sorted(subfolders(filled))))
    return FolderScan(by_split, {"classes": names} if names else {}, files.tree, files.kind)


def _check_layout(
    files: SortedFiles,
    chosen: Sequence[SplitFolder],
    placed: dict[str, FolderRole],
    is_wrapper: bool,
) -> None:
    flags = files.flags
    kept = ["--no-classes"] * (flags.classes is False)
    kept += [word for folder in files.paired for word in folder.flag]
    kept += ["--kind", flags.kind] if flags.kind else []
    check = LayoutCheck(
        files.src, files.out, kept, files.tree, chosen, placed, files.others, files.what
    )
    is_open = flags.classes is None and not flags.masks
    paths = [file.path for file in files.mains]
    if is_open and files.what == "image":
        check.refuse_masks(paths)
    if not flags.classes and not flags.splits:
        check.refuse_missed_splits()
    if is_open:
        check.refuse_pairs(paths)
    if is_open and not is_wrapper:
        check.refuse_false_classes(lambda: _paired_flag(files))
        check.report_labels_beside()
        are_many = 4 * (len(files.texts) + len(files.others)) >= len(files.mains)
        if are_many and (flag := _paired_flag(files)):
            log.warning(
                "a folder's other files have the names of the %ss. To store them too, add: %s",
                *(files.what, shlex.join([*flag, "--overwrite"])),
            )


def _paired_flag(files: SortedFiles) -> list[str]:
    """The flag for a folder of other files that have the samples' names, if there is one."""
    stems = {without_extension(file.path.rpartition("/")[2]) for file in files.mains}
    own = {name for file in files.mains for name in file.path.split("/")[:-1]}
    folders = Counter(
        name
        for *above, file in (path.split("/") for path in (*files.texts, *files.others))
        if without_extension(file) in stems
        for name in above
        if name not in own
    )
    return ["--with", f"label={folders.most_common(1)[0][0]}"] if folders else []


def _only_folder(files: list[FoundFile], splits: Sequence[SplitFolder]) -> str | None:
    tops = {file.path[: file.path.find("/") + 1] for file in files}
    top = tops.pop()[:-1] if len(tops) == 1 else ""
    is_split = split_called(top) or top in subfolders(folder for _, folder in splits)
    return top if top and not is_split else None


def _arrange(
    src: str,
    what: str,
    images: list[FoundFile],
    placed: dict[str, FolderRole],
    classes: list[str],
    left_out: dict[str, list[str]],
    flags: FolderFlags,
) -> dict[str, list[FoundFile]]:
    """Label the images. Strays above the split or class folders are left out, if they are few."""
    label_of = {name: label for label, name in enumerate(classes)}
    labelled = {place.split for place in placed.values() if place.class_name in label_of}
    targets = {
        folder: (place.split, label_of.get(place.class_name))
        for folder, place in placed.items()
        if place.inner or place.split not in labelled
    }
    splits = defaultdict(list)
    strays = []
    for image in images:
        if target := targets.get(folder := folder_of(image.path)):
            splits[target[0]].append(FoundFile(image.path, image.caption, target[1]))
        else:
            strays.append((image.path, "class" if folder in placed else "split"))
    kept = len(images) - len(strays)
    unmeant = [each for each in strays if each[1] == "class" or not flags.splits]
    if len(unmeant) > min(kept, max(10, kept // 20)) and not flags.classes:
        paths, kind = [path for path, _ in unmeant], unmeant[0][1]
        advice = "pack all without labels: --no-classes"
        if kind == "split":
            advice = "name the splits, as in --split train=FOLDER"
        raise DataError(
            f"{src}: {kept:,} of its {what}s are in {kind} folders, but {len(paths):,} are not "
            f"({some(paths)}). Move those into {kind} folders, or {advice}."
            + " --classes leaves them out."
            * bool(classes)
        )
    for path, kind in strays:
        left_out[f"not in a {kind} folder"].append(path)
    if classes and (bare := sorted(splits.keys() - labelled)):  # a competition's test set
        log.warning("these splits have no class folders, and so no cls: %s", some(bare))
    if empty := sorted(label_of.keys() - {place.class_name for place in placed.values()}):
        log.warning("these class folders hold no %ss but keep their ids: %s", what, some(empty))
    return dict(splits)
