"""Find the splits, classes, samples and captions of a folder, from names alone."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdsload.dataset.class_lists import UNUSED
from wdsload.errors import DataError, UsageError
from wdsload.format.manifest import MANIFEST_NAME, UNFINISHED_NAME
from wdsload.format.split_names import split_called
from wdsload.pack.drawn_on import Way
from wdsload.pack.files import Listing, media_field, without_extension
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.folder import yolo_layout as yolo
from wdsload.pack.sources.folder.companions import Companion
from wdsload.pack.sources.folder.kinds import is_of_kind, main_kind, noun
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
from wdsload.pack.sources.folder.yolo_labels import MOST_CLASSES, YoloLabels
from wdsload.pack.trees import FileTree
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_OUTPUT = re.compile(rf"\.tar(\.|$)|^{re.escape(MANIFEST_NAME)}$")


class FoundFile(NamedTuple):
    """A sample's main file, with its caption and class. Paths are relative to the scan's tree."""

    path: str
    caption: str | None
    label: int | None = None


class FolderFlags(NamedTuple):
    """What the user said of the layout. What is left open is taken from the folders."""

    kind: str | None = None
    classes: bool | None = None
    splits: Sequence[SplitFolder] = ()
    masks: str | None = None
    pairs: Sequence[tuple[str, str]] = ()  # each --with's name and folder
    yolo: str | None = None  # its YAML file, or "" to look for one
    drawn_on: Way | None = None


@dataclass
class FolderScan:
    """The samples of each split. A label is a place in the classes, the same in every split."""

    splits: dict[str, list[FoundFile]]
    metadata: dict[str, Any]
    tree: FileTree
    kind: str
    # Each with the file that it has for a sample's main file.
    companions: list[tuple[Companion, Mapping[str, str | None]]] = field(default_factory=list)


def scan_folder(tree: FileTree, out: str, flags: FolderFlags, problems: Problems) -> FolderScan:
    """Sort what `tree` holds. Files that belong to no sample are counted in a warning.

    A layout that is not clear is refused, with a command that fits it. `out` and earlier packs
    may lie inside: they change nothing.
    """
    paired = [PairedFolder(tree, folder, name) for name, folder in flags.pairs]
    paired += [PairedFolder(tree, flags.masks)] if flags.masks else []
    left_out: dict[str, list[str]] = defaultdict(list)
    try:
        files = _Files(tree, out, flags, paired, problems, left_out)
        scan = files.as_yolo() or files.by_folders()
    finally:
        for reason, paths in left_out.items():
            if paths:
                count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
                log.warning("left out %s (%s): %s", count, reason, some(paths))
    kept = [file for found in scan.splits.values() for file in found]
    bare = [file.path for file in kept if file.caption is None]
    if 0 < len(bare) < len(kept):
        log.warning("no caption for %s of the %ss: %s", f"{len(bare):,}", files.what, some(bare))
    paths_by_split = [[file.path for file in found] for found in scan.splits.values() if paired]
    for folder in paired:
        partners = folder.pair(paths_by_split, scan.tree, problems)
        scan.companions.append((folder.companion, partners))
        for found in scan.splits.values():
            found[:] = [file for file in found if file.path in partners]
    return scan


class _Files:
    """A source's files, sorted into the samples' own, texts that are no captions, and others."""

    def __init__(
        self,
        tree: FileTree,
        out: str,
        flags: FolderFlags,
        paired: list[PairedFolder],
        problems: Problems,
        left_out: dict[str, list[str]],
    ) -> None:
        self.src, self.tree, self.out, self.flags = tree.shown, tree, out, flags
        self.paired, self.left_out = paired, left_out
        listings, self.folders, holders = _list_files(tree, out, left_out, paired)
        paths = (listing.prefix + name for listing in listings for name in listing.files)
        has_targets = flags.masks or flags.yolo is not None
        self.kind = flags.kind or ("image" if has_targets else main_kind(self.src, paths))
        self.what = what = noun(self.kind)
        if has_targets and what != "image":
            raise UsageError("--masks and --yolo are for images. For other files, use --with.")
        self.others = left_out[f"not {'an' if what == 'image' else 'a'} {what}"]
        self.texts = left_out[f"text with no {what} of its name"]
        self.mains = [
            file
            for listing in listings
            for file in _with_captions(
                self.src, listing, self.kind, problems, self.others, self.texts
            )
        ]
        if not self.mains:
            raise DataError(f"{self.src} holds no {what}s, at any depth.")
        for folder in holders:  # one that is there only to hold shards is not an empty class
            if not any(file.path.startswith(folder + "/") for file in self.mains):
                self.folders.remove(folder)

    def _enter(self, top: str) -> None:
        self.tree, start = self.tree.below(top), len(top) + 1
        self.mains = [
            FoundFile(file.path[start:], file.caption and file.caption[start:])
            for file in self.mains
        ]
        self.folders = [folder[start:] for folder in self.folders if folder.startswith(top + "/")]
        self.others[:] = [name.removeprefix(top + "/") for name in self.others]

    def _check_splits(self, filled: Collection[str]) -> None:
        for split, folder in self.flags.splits:
            if not place_folders(filled, [SplitFolder(split, folder)]):
                raise UsageError(
                    f"--split {split}={folder[:-1]}: {self.tree.shown} has no such folder of "
                    f"{self.what}s. It has: {some(sorted(subfolders(filled))) or 'no folders'}."
                )

    def by_folders(self) -> FolderScan:
        classes, splits = self.flags.classes, self.flags.splits
        # A zip is often made of a folder, and paired files lie beside the folder of their samples.
        while (self.tree.archive or self.paired) and (top := _only_folder(self.mains, splits)):
            self._enter(top)
        filled = dict.fromkeys(folder_of(file.path) for file in self.mains).keys()
        self._check_splits(filled)
        chosen = splits or known_splits(filled)
        placed = place_folders(filled, chosen)
        if classes and not splits and not any(place.inner for place in placed.values()):
            chosen, placed = ONE_SPLIT, place_folders(filled, ONE_SPLIT)
        names = []
        if classes is not False and any(place.inner for place in placed.values()):
            every = place_folders((f"{folder}/" for folder in self.folders), chosen)
            names = sorted({place.class_name for place in every.values()} - {""})
        is_wrapper = bool(self.paired) and len(names) == 1  # train/images, beside train/masks
        self._check_layout(chosen, placed, is_wrapper)

        is_confirmed = classes or bool(splits)
        by_split = _arrange(
            self.tree.shown, self.what, self.mains, placed, names, self.left_out, is_confirmed
        )
        if is_wrapper:
            names = []
            for found in by_split.values():
                found[:] = [file._replace(label=None) for file in found]
        if chosen != ONE_SPLIT and not splits:
            log.info("the folders %s are taken as splits", ", ".join(sorted(subfolders(filled))))
        return FolderScan(by_split, {"classes": names} if names else {}, self.tree, self.kind)

    def _check_layout(
        self, chosen: Sequence[SplitFolder], placed: dict[str, FolderRole], is_wrapper: bool
    ) -> None:
        flags = self.flags
        kept = ["--no-classes"] * (flags.classes is False)
        kept += [word for folder in self.paired for word in folder.flag]
        kept += ["--kind", flags.kind] if flags.kind else []
        check = LayoutCheck(
            self.src, self.out, kept, self.tree, chosen, placed, self.others, self.what
        )
        is_open = flags.classes is None and not flags.masks
        if is_open and self.what == "image":
            check.refuse_masks([file.path for file in self.mains])
        if not flags.classes and not flags.splits:
            check.refuse_missed_splits()
        if is_open and not is_wrapper:
            check.refuse_false_classes(self._paired_flag)
            check.report_labels_beside()

    def _paired_flag(self) -> list[str]:
        """The flag for a folder of other files that have the samples' names, if there is one."""
        stems = {without_extension(file.path.rpartition("/")[2]) for file in self.mains}
        own = {name for file in self.mains for name in file.path.split("/")[:-1]}
        folders = Counter(
            name
            for *above, file in (path.split("/") for path in (*self.texts, *self.others))
            if without_extension(file) in stems
            for name in above
            if name not in own
        )
        return ["--with", f"label={folders.most_common(1)[0][0]}"] if folders else []

    def as_yolo(self) -> FolderScan | None:
        """None unless --yolo says that it is a YOLO folder, or it plainly is one."""
        flags, is_told = self.flags, self.flags.yolo is not None
        names_images = any("/images/" in f"/{folder}" for _, folder in flags.splits)
        has_other_aim = flags.classes is not None or flags.masks or names_images
        if self.what != "image" or (has_other_aim and not is_told):
            return None
        images = [file.path for file in self.mains]
        if not (labels := yolo.label_files(images, self.texts)):
            labels = {file.path: file.caption for file in self.mains if file.caption}
            if not is_told:
                if yolo.look_like_labels(self.tree, [*labels.values()]):
                    log.warning("the .txt files are packed as captions. For boxes, add --yolo")
                return None
            if not labels:
                raise DataError(
                    f"--yolo: no image in {self.src} has a label file. That of images/a.jpg is "
                    "labels/a.txt or images/a.txt."
                )
            self.mains = [FoundFile(image, None) for image in images]
        root = yolo.root_of(labels)
        settings = yolo.read_settings(
            self.tree, root, {*self.others, *self.texts}, flags.yolo or ""
        )
        if not (is_told or settings.splits) and not (
            (flags.splits or yolo.lie_as_usual(labels, root))
            and (settings.names or yolo.look_like_labels(self.tree, [*labels.values()]))
        ):
            return None

        lists: list[str] = []
        if settings.splits and not flags.splits:
            split_of, lists = yolo.splits_by_settings(
                self.tree, images, root, settings, {*self.texts}
            )
        else:
            self._check_splits({*map(folder_of, images)})
            split_of = yolo.splits_by_folder(self.src, images, root, flags.splits)
        used = {*labels.values(), *settings.files, *lists}
        for names in self.others, self.texts:
            names[:] = [name for name in names if name not in used]
        self.left_out["not in a split"] += [image for image in images if image not in split_of]
        if bare := [image for image in split_of if image not in labels]:
            log.warning("no label file, so no objects, for %s image(s): %s", len(bare), some(bare))

        reader = YoloLabels(
            "labels",
            self.tree,
            len(settings.names) or MOST_CLASSES,
            settings.keypoints,
            flags.drawn_on == "stored",
        )
        is_wrapped = self.tree.archive and all(image.startswith(root) for image in images)
        start = len(root) if is_wrapped else 0
        if start:
            self._enter(root[:-1])
        by_split = defaultdict(list)
        for image, file in zip(images, self.mains, strict=True):
            if image in split_of:
                by_split[split_of[image]].append(file)
        metadata: dict[str, Any] = {"source": "coco"}
        if settings.names:
            named = [(n, name) for n, name in enumerate(settings.names) if name != UNUSED]
            metadata["categories"] = [{"id": number, "name": name} for number, name in named]
            metadata["classes"] = list(settings.names)
        labels = {image[start:]: text for image, text in labels.items()}
        return FolderScan(dict(by_split), metadata, self.tree, self.kind, [(reader, labels)])


def _only_folder(files: list[FoundFile], splits: Sequence[SplitFolder]) -> str | None:
    tops = {file.path[: file.path.find("/") + 1] for file in files}
    top = tops.pop()[:-1] if len(tops) == 1 else ""
    is_split = split_called(top) or top in subfolders(folder for _, folder in splits)
    return top if top and not is_split else None


def _list_files(
    tree: FileTree, out: str, left_out: dict[str, list[str]], paired: list[PairedFolder]
) -> tuple[list[Listing], list[str], list[str]]:
    """What each folder holds, the folders, as "a" and "a/b", and those that lead to shards."""
    src, out_path = tree.shown, urls.local_path(out)
    out_path = out_path and os.path.realpath(os.path.expanduser(out_path))
    listings: list[Listing] = []
    folders: list[str] = []
    outputs: list[str] = []
    for listing in tree.walk():
        if any(folder.holds(listing.prefix) for folder in paired):
            continue
        here = os.path.join(src, listing.prefix)
        is_out = os.path.realpath(here) == out_path
        if is_out or MANIFEST_NAME in listing.files or os.path.exists(here + UNFINISHED_NAME):
            outputs.append(listing.prefix)
            listing.files[:] = [name for name in listing.files if not _OUTPUT.search(name)]
        names = [listing.prefix + name for name in listing.folders]
        folders += [name for name in names if not any(f.holds(name + "/") for f in paired)]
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
        if target := targets.get(folder := folder_of(image.path)):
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
