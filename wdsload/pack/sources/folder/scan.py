"""Find the splits, classes, samples and captions of a folder, from names alone."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wdsload.errors import DataError, UsageError
from wdsload.format.manifest import MANIFEST_NAME, UNFINISHED_NAME
from wdsload.format.split_names import split_called
from wdsload.pack.files import Listing, media_field, without_extension
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.folder.kinds import is_of_kind, main_kind, noun
from wdsload.pack.sources.folder.layout_check import LayoutCheck
from wdsload.pack.sources.folder.mask_pairs import MaskFolder
from wdsload.pack.sources.folder.roles import (
    ONE_SPLIT,
    FolderRole,
    SplitFolder,
    known_splits,
    place_folders,
    subfolders,
)
from wdsload.pack.trees import FileTree
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_OUTPUT = re.compile(rf"\.tar(\.|$)|^{re.escape(MANIFEST_NAME)}$")


class FoundFile(NamedTuple):
    """A sample's main file and what goes with it. Paths are relative to the source folder."""

    path: str
    caption: str | None
    label: int | None = None
    mask: str | None = None  # relative to the masks' own tree


@dataclass
class FolderScan:
    """The images of each split. A label is a place in `classes`, the same in every split."""

    splits: dict[str, list[FoundFile]]
    classes: list[str]
    tree: FileTree
    kind: str


def scan_folder(
    tree: FileTree,
    out: str,
    problems: Problems,
    *,
    kind: str | None,
    classes: bool | None,
    splits: Sequence[SplitFolder],
    masks: MaskFolder | None,
    flags: list[str],
) -> FolderScan:
    """Sort what `tree` holds. Files that are no samples and no captions are counted in a warning.

    What the arguments leave open is taken from the folders, or refused with a command
    that has the user's `flags`. `out` and earlier packs may lie inside: they change nothing.
    """
    src = tree.shown
    left_out: dict[str, list[str]] = defaultdict(list)
    listings, folders, holders = _list_files(tree, out, left_out, masks)
    kind = kind or main_kind(src, (e.prefix + name for e in listings for name in e.files))
    what = noun(kind)
    others = left_out[f"not {'an' if what == 'image' else 'a'} {what}"]
    lone = left_out[f"text with no {what} of its name"]
    images = [f for e in listings for f in _with_captions(src, e, kind, problems, others, lone)]
    del listings
    for folder in holders:  # one that is there only to hold shards is not an empty class
        if not any(image.path.startswith(folder + "/") for image in images):
            folders.remove(folder)
    # A zip is often made of a folder, and masks lie beside the folder of their images.
    while (tree.archive or masks) and (top := _only_folder(images, splits)):
        tree, start = tree.below(top), len(top) + 1
        images = [FoundFile(i.path[start:], i.caption and i.caption[start:]) for i in images]
        folders = [folder[start:] for folder in folders if folder.startswith(top + "/")]
        others[:] = [name.removeprefix(top + "/") for name in others]
    try:
        if not images:
            raise DataError(f"{tree.shown} holds no {what}s, at any depth.")
        filled = dict.fromkeys(_folder_of(image) for image in images).keys()
        chosen = splits or known_splits(filled)
        placed = place_folders(filled, chosen)
        for split, folder in splits:
            if not place_folders(filled, [SplitFolder(split, folder)]):
                raise UsageError(
                    f"--split {split}={folder[:-1]}: {tree.shown} has no such folder of {what}s. "
                    f"It has: {some(sorted(subfolders(filled))) or 'no folders'}."
                )
        if classes and not splits and not any(place.inner for place in placed.values()):
            chosen, placed = ONE_SPLIT, place_folders(filled, ONE_SPLIT)

        check = LayoutCheck(src, out, flags, tree, chosen, placed, others, what)
        if classes is None and not masks and what == "image":
            check.refuse_masks([image.path for image in images])
        if not classes and not splits:
            check.refuse_missed_splits()
        if classes is None and not masks:
            check.refuse_false_classes()
            check.report_labels_beside()

        names = []
        if classes is not False and any(place.inner for place in placed.values()):
            every = place_folders((f"{folder}/" for folder in folders), chosen)
            names = sorted({place.class_name for place in every.values()} - {""})
        is_confirmed = classes or bool(splits)
        by_split = _arrange(tree.shown, what, images, placed, names, left_out, is_confirmed)
    finally:
        for reason, paths in left_out.items():
            if paths:
                files = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
                log.warning("left out %s (%s): %s", files, reason, some(paths))
    if chosen != ONE_SPLIT and not splits:
        log.info("the folders %s are taken as splits", ", ".join(sorted(subfolders(filled))))
    kept = [image for found in by_split.values() for image in found]
    bare = [image.path for image in kept if image.caption is None]
    if 0 < len(bare) < len(kept):
        log.warning("no caption for %s of the %ss: %s", f"{len(bare):,}", what, some(bare))
    scan = FolderScan(by_split, names, tree, kind)
    return _with_masks(scan, masks, problems) if masks else scan


def _folder_of(image: FoundFile) -> str:
    return image.path[: image.path.rfind("/") + 1]


def _only_folder(images: list[FoundFile], splits: Sequence[SplitFolder]) -> str | None:
    tops = {image.path[: image.path.find("/") + 1] for image in images}
    top = tops.pop()[:-1] if len(tops) == 1 else ""
    is_split = split_called(top) or top in subfolders(folder for _, folder in splits)
    return top if top and not is_split else None


def _with_masks(scan: FolderScan, masks: MaskFolder, problems: Problems) -> FolderScan:
    paths = [[image.path for image in found] for found in scan.splits.values()]
    paired = masks.pair(paths, scan.tree, problems)
    has_classes = len(scan.classes) > 1  # train/images beside train/masks is no class
    splits = {
        split: [
            FoundFile(path, caption, label if has_classes else None, paired[path])
            for path, caption, label, _ in found
            if path in paired
        ]
        for split, found in scan.splits.items()
    }
    return FolderScan(splits, scan.classes if has_classes else [], scan.tree, scan.kind)


def _list_files(
    tree: FileTree, out: str, left_out: dict[str, list[str]], masks: MaskFolder | None
) -> tuple[list[Listing], list[str], list[str]]:
    """What each folder holds, the folders, as "a" and "a/b", and those that lead to shards."""
    src, out_path = tree.shown, urls.local_path(out)
    out_path = out_path and os.path.realpath(os.path.expanduser(out_path))
    listings: list[Listing] = []
    folders: list[str] = []
    outputs: list[str] = []
    for listing in tree.walk():
        if masks and masks.holds(listing.prefix):
            continue
        here = os.path.join(src, listing.prefix)
        is_out = os.path.realpath(here) == out_path
        if is_out or MANIFEST_NAME in listing.files or os.path.exists(here + UNFINISHED_NAME):
            outputs.append(listing.prefix)
            listing.files[:] = [name for name in listing.files if not _OUTPUT.search(name)]
        names = [listing.prefix + name for name in listing.folders]
        folders += [name for name in names if not (masks and masks.holds(name + "/"))]
        for name in listing.loops:
            left_out["a link back to a folder above it"].append(listing.prefix + name)
        listings.append(listing)
    if out_path:
        outputs.append(os.path.relpath(out_path, os.path.realpath(src)) + "/")
    holders = [folder for folder in folders if any(p.startswith(folder + "/") for p in outputs)]
    return listings, folders, holders


def _with_captions(
    src: str,
    listing: Listing,
    kind: str,
    problems: Problems,
    others: list[str],
    lone_texts: list[str],
) -> list[FoundFile]:
    """The files of that kind in one folder. The rest are added to `others` and `lone_texts`."""
    mains = []
    captions: dict[str, list[str]] = {}
    for name in listing.files:
        if is_of_kind(name, kind):
            mains.append(name)
        elif media_field(name) == "txt" and kind != "txt":
            captions.setdefault(name[: -len(".txt")], []).append(name)
        else:
            others.append(listing.prefix + name)
    if not captions:
        return [FoundFile(listing.prefix + name, None) for name in mains]

    found = []
    unused = dict(captions)
    for name in mains:
        stem = name if name in captions else without_extension(name)  # a.jpg.txt, else a.txt
        matches = captions.get(stem, [])
        unused.pop(stem, None)
        if len(matches) > 1:
            cause = f"it has several captions ({', '.join(matches)}). Keep one"
            problems.add(os.path.join(src, listing.prefix + name), cause)
        else:
            caption = listing.prefix + matches[0] if matches else None
            found.append(FoundFile(listing.prefix + name, caption))
    lone_texts += [listing.prefix + name for names in unused.values() for name in names]
    return found


def _arrange(
    src: str,
    what: str,
    images: list[FoundFile],
    placed: dict[str, FolderRole],
    classes: list[str],
    left_out: dict[str, list[str]],
    is_confirmed: bool,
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
        if target := targets.get(folder := _folder_of(image)):
            splits[target[0]].append(FoundFile(image.path, image.caption, target[1]))
        else:
            strays.append((image.path, "class" if folder in placed else "split"))
    kept = len(images) - len(strays)
    if len(strays) > min(kept, max(10, kept // 20)) and not is_confirmed:
        paths, kind = [path for path, _ in strays], strays[0][1]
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
