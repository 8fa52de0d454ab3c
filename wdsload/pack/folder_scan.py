"""Find the splits, classes, images and captions of an image folder, from names alone."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from wdsload.errors import DataError
from wdsload.pack.items import Listing, media_field, walk
from wdsload.pack.problems import Problems
from wdsload.pack.text import some
from wdsload.shards.manifest import MANIFEST_NAME, UNFINISHED_NAME
from wdsload.shards.probe import IMAGE_TYPES
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_SPLIT_NAMES = frozenset({"train", "val", "valid", "validation", "test"})
_SPLIT_LIKE = _SPLIT_NAMES | {"training", "testing", "eval", "dev"}


class FoundImage(NamedTuple):
    """An image and what goes with it. Paths are relative to the source folder."""

    path: str
    caption: str | None
    label: int | None = None


@dataclass
class FolderScan:
    """The images of each split. A label is a place in `classes`, the same in every split."""

    splits: dict[str, list[FoundImage]]
    classes: list[str]


def scan_folder(src: str, out: str, problems: Problems, *, classes: bool) -> FolderScan:
    """Sort what `src` holds. Whatever is neither an image nor its caption is counted in a warning.

    `out` and earlier packs may lie inside `src`: they change nothing.
    """
    left_out: dict[str, list[str]] = defaultdict(list)
    images, folders = _find_images(src, out, problems, left_out)
    try:
        if not images:
            kinds = "jpg, png, webp, bmp, tif, gif and others"
            raise DataError(f"{src} holds no images ({kinds}), at any depth.")
        scan = _arrange(src, images, folders, classes, left_out)
    finally:
        for reason, names in left_out.items():
            files = "1 file" if len(names) == 1 else f"{len(names):,} files"
            log.warning("left out %s (%s): %s", files, reason, some(names))
    kept = [image for found in scan.splits.values() for image in found]
    bare = [image.path for image in kept if image.caption is None]
    if 0 < len(bare) < len(kept):
        log.warning("no caption for %s of the images: %s", f"{len(bare):,}", some(bare))
    return scan


def _find_images(
    src: str, out: str, problems: Problems, left_out: dict[str, list[str]]
) -> tuple[list[FoundImage], list[str]]:
    """The images, and the folders of the first two levels, as "a" and "a/b"."""
    out_path = urls.local_path(out)
    out_path = out_path and os.path.realpath(os.path.expanduser(out_path))
    images: list[FoundImage] = []
    folders: list[str] = []
    outputs: list[str] = []
    for listing in walk(src):
        here = os.path.join(src, listing.prefix)
        is_out = os.path.realpath(here) == out_path
        if is_out or MANIFEST_NAME in listing.files or os.path.exists(here + UNFINISHED_NAME):
            outputs.append(listing.prefix)
            listing.files[:] = [name for name in listing.files if _is_sample_file(name)]
        if listing.prefix.count("/") < 2:
            folders += [listing.prefix + name for name in listing.folders]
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
            left_out["not an image"].append(listing.prefix + name)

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
    src: str,
    images: list[FoundImage],
    folders: list[str],
    classes: bool,
    left_out: dict[str, list[str]],
) -> FolderScan:
    tops = {image.path.partition("/")[0] for image in images if "/" in image.path}
    split_of = {top: top.lower() for top in tops}
    names = set(split_of.values())
    has_splits = "train" in names and names <= _SPLIT_NAMES and len(names) == len(tops)
    depth = int(has_splits)
    if has_splits:
        log.info("the folders %s are taken as splits", ", ".join(sorted(tops)))
        images = _at_depth(src, images, 1, "split", left_out)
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
        images = _at_depth(src, images, depth + 1, "class", left_out)
        class_names = sorted({folder for folder in folders if "/" not in folder})
        label_of = {name: label for label, name in enumerate(class_names)}
        images = [
            FoundImage(path, text, label_of[path.split("/")[depth]]) for path, text, _ in images
        ]
        used = {image.label for image in images}
        if empty := [name for name, label in label_of.items() if label not in used]:
            log.warning("these class folders hold no images but keep their ids: %s", some(empty))
        images += unlabelled

    splits = defaultdict(list)
    for image in images:
        splits[split_of[image.path.partition("/")[0]] if has_splits else "train"].append(image)
    return FolderScan(dict(splits), class_names)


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
