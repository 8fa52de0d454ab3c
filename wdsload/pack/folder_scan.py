"""Find the splits, classes, images and captions of an image folder, from names alone."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from wdsload.errors import DataError
from wdsload.pack.folder_advice import warn_of_other_layout
from wdsload.pack.folder_masks import MaskFolder
from wdsload.pack.items import Listing, media_field
from wdsload.pack.problems import Problems
from wdsload.pack.splitting import SPLIT_NAMES
from wdsload.pack.text import some
from wdsload.pack.trees import FileTree
from wdsload.shards.manifest import MANIFEST_NAME, UNFINISHED_NAME
from wdsload.shards.probe import IMAGE_TYPES
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_SPLIT_LIKE = SPLIT_NAMES.keys() | {"training", "testing", "eval", "dev"}
_LONG_NAMES = {"training": "train", "testing": "test"}
_NO_IMAGE = "not an image"


class FoundImage(NamedTuple):
    """An image and what goes with it. Paths are relative to the source folder."""

    path: str
    caption: str | None
    label: int | None = None
    mask: str | None = None  # relative to the masks' own tree


@dataclass
class FolderScan:
    """The images of each split. A label is a place in `classes`, the same in every split."""

    splits: dict[str, list[FoundImage]]
    classes: list[str]
    tree: FileTree


def scan_folder(
    tree: FileTree, out: str, problems: Problems, *, classes: bool, masks: MaskFolder | None
) -> FolderScan:
    """Sort what `tree` holds. Whatever is neither an image nor its caption is counted in a warning.

    `out` and earlier packs may lie inside it: they change nothing.
    """
    left_out: dict[str, list[str]] = defaultdict(list)
    images, folders = _find_images(tree, out, problems, left_out, masks)
    # Without masks these stay classes, since shards have been packed so.
    aliases = _LONG_NAMES if masks else {}
    # A zip is often made of a folder, and masks lie beside the folder of their images.
    while (tree.archive or masks) and (top := _only_folder(images, aliases)):
        tree, start = tree.below(top), len(top) + 1
        images = [FoundImage(i.path[start:], i.caption and i.caption[start:]) for i in images]
        folders = [folder[start:] for folder in folders if folder.startswith(top + "/")]
        others = left_out.get(_NO_IMAGE, [])
        others[:] = [name.removeprefix(top + "/") for name in others]
    folders = [folder for folder in folders if folder.count("/") < 2]
    try:
        if not images:
            kinds = "jpg, png, webp, bmp, tif, gif and others"
            raise DataError(f"{tree.shown} holds no images ({kinds}), at any depth.")
        scan = _arrange(tree, images, folders, classes, left_out, aliases)
    finally:
        for reason, names in left_out.items():
            files = "1 file" if len(names) == 1 else f"{len(names):,} files"
            log.warning("left out %s (%s): %s", files, reason, some(names))
    kept = [image for found in scan.splits.values() for image in found]
    bare = [image.path for image in kept if image.caption is None]
    if 0 < len(bare) < len(kept):
        log.warning("no caption for %s of the images: %s", f"{len(bare):,}", some(bare))
    if masks:
        return _with_masks(scan, masks, problems)
    if classes:
        parents = list(dict.fromkeys(image.path.rpartition("/")[0] for image in kept))
        warn_of_other_layout(tree, out, scan.classes, parents, left_out.get(_NO_IMAGE, []))
    return scan


def _only_folder(images: list[FoundImage], aliases: dict[str, str]) -> str | None:
    tops = {image.path[: image.path.find("/") + 1] for image in images}
    top = tops.pop()[:-1] if len(tops) == 1 else ""
    return top if top and top.lower() not in SPLIT_NAMES | aliases else None


def _with_masks(scan: FolderScan, masks: MaskFolder, problems: Problems) -> FolderScan:
    paths = [[image.path for image in found] for found in scan.splits.values()]
    paired = masks.pair(paths, scan.tree, problems)
    has_classes = len(scan.classes) > 1  # train/images beside train/masks is no class
    splits = {
        split: [
            FoundImage(path, caption, label if has_classes else None, paired[path])
            for path, caption, label, _ in found
            if path in paired
        ]
        for split, found in scan.splits.items()
    }
    return FolderScan(splits, scan.classes if has_classes else [], scan.tree)


def _find_images(
    tree: FileTree,
    out: str,
    problems: Problems,
    left_out: dict[str, list[str]],
    masks: MaskFolder | None,
) -> tuple[list[FoundImage], list[str]]:
    """The images, and the folders, as "a" and "a/b"."""
    src, out_path = tree.shown, urls.local_path(out)
    out_path = out_path and os.path.realpath(os.path.expanduser(out_path))
    images: list[FoundImage] = []
    folders: list[str] = []
    outputs: list[str] = []
    for listing in tree.walk():
        if masks and masks.holds(listing.prefix):
            continue
        here = os.path.join(src, listing.prefix)
        is_out = os.path.realpath(here) == out_path
        if is_out or MANIFEST_NAME in listing.files or os.path.exists(here + UNFINISHED_NAME):
            outputs.append(listing.prefix)
            listing.files[:] = [name for name in listing.files if _is_sample_file(name)]
        names = [listing.prefix + name for name in listing.folders]
        folders += [name for name in names if not (masks and masks.holds(name + "/"))]
        for name in listing.loops:
            left_out["a link back to a folder above it"].append(listing.prefix + name)
        images += _pair_files(src, listing, problems, left_out)
    if out_path:
        outputs.append(os.path.relpath(out_path, os.path.realpath(src)) + "/")
    # A folder that is there only to hold shards is not an empty class.
    for folder in {f for f in folders for path in outputs if path.startswith(f + "/")}:
        if not any(image.path.startswith(folder + "/") for image in images):
            folders.remove(folder)
    return images, folders


def _is_sample_file(name: str) -> bool:
    return media_field(name) in IMAGE_TYPES or media_field(name) == "txt"


def _pair_files(
    src: str, listing: Listing, problems: Problems, left_out: dict[str, list[str]]
) -> list[FoundImage]:
    images = []
    captions: dict[str, list[str]] = {}
    for name in listing.files:
        field = media_field(name)
        if field in IMAGE_TYPES:
            images.append(name)
        elif field == "txt":
            captions.setdefault(name[: -len(".txt")], []).append(name)
        else:
            left_out[_NO_IMAGE].append(listing.prefix + name)

    found = []
    unused = dict(captions)
    for name in images:
        stem = name if name in captions else name.rpartition(".")[0]  # a.jpg.txt, else a.txt
        matches = captions.get(stem, [])
        unused.pop(stem, None)
        if len(matches) > 1:
            cause = f"it has several captions ({', '.join(matches)}). Keep one"
            problems.add(os.path.join(src, listing.prefix + name), cause)
        else:
            caption = listing.prefix + matches[0] if matches else None
            found.append(FoundImage(listing.prefix + name, caption))
    for names in unused.values():
        left_out["text with no image of its name"] += [listing.prefix + name for name in names]
    return found


def _arrange(
    tree: FileTree,
    images: list[FoundImage],
    folders: list[str],
    classes: bool,
    left_out: dict[str, list[str]],
    aliases: dict[str, str],
) -> FolderScan:
    tops = {image.path.partition("/")[0] for image in images if "/" in image.path}
    split_of = {top: aliases.get(top.lower(), top.lower()) for top in tops}
    names = set(split_of.values())
    has_splits = "train" in names and names <= SPLIT_NAMES.keys() and len(names) == len(tops)
    depth = int(has_splits)
    if has_splits:
        log.info("the folders %s are taken as splits", ", ".join(sorted(tops)))
        images = _at_depth(tree.shown, images, 1, "split", left_out)
        folders = [f.partition("/")[2] for f in folders if f.partition("/")[0] in tops and "/" in f]

    class_names: list[str] = []
    labelled = {image.path.partition("/")[0] for image in images if image.path.count("/") > depth}
    if classes and labelled:
        bare = sorted(tops - labelled)  # splits, such as a competition's test set
        if bare:
            log.warning("these splits have no class folders, and so no cls: %s", some(bare))
        if not has_splits:
            _warn_of_missed_splits(images, tops)
        unlabelled = [image for image in images if image.path.partition("/")[0] in bare]
        images = [image for image in images if image.path.partition("/")[0] not in bare]
        images = _at_depth(tree.shown, images, depth + 1, "class", left_out)
        class_names = sorted({folder for folder in folders if "/" not in folder})
        label_of = {name: label for label, name in enumerate(class_names)}
        images = [
            FoundImage(path, text, label_of[path.split("/")[depth]]) for path, text, *_ in images
        ]
        used = {image.label for image in images}
        if empty := [name for name, label in label_of.items() if label not in used]:
            log.warning("these class folders hold no images but keep their ids: %s", some(empty))
        images += unlabelled

    splits = defaultdict(list)
    for image in images:
        splits[split_of[image.path.partition("/")[0]] if has_splits else "train"].append(image)
    return FolderScan(dict(splits), class_names, tree)


def _warn_of_missed_splits(images: list[FoundImage], tops: set[str]) -> None:
    """One folder of images named "train" may well be a class of trains; more than that is not."""
    alike = {top for top in tops if top.lower() in _SPLIT_LIKE}
    nested = (image.path.partition("/")[0] for image in images if image.path.count("/") > 1)
    if len(alike) > 1 or (alike and not alike.isdisjoint(nested)):
        log.warning(
            "the folders %s are taken as classes of one split. To be splits they must be train "
            "and any of val, valid, validation and test, with no other folder of images beside",
            some(sorted(tops)),
        )


def _at_depth(
    src: str, images: list[FoundImage], depth: int, kind: str, left_out: dict[str, list[str]]
) -> list[FoundImage]:
    """Leave out the strays that lie above the split or class folders, as ImageFolder does."""
    inside = [image for image in images if image.path.count("/") >= depth]
    strays = [image.path for image in images if image.path.count("/") < depth]
    if len(strays) > len(inside):
        advice = ", or pack them all without labels: --no-classes" if kind == "class" else ""
        raise DataError(
            f"{src}: {len(inside):,} of its images are in {kind} folders, but {len(strays):,} "
            f"are not ({some(strays)}). Move those into {kind} folders{advice}."
        )
    if strays:
        left_out[f"not in a {kind} folder"] += strays
    return inside
