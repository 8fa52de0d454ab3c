"""List a folder, and sort its files into samples, their captions, and the rest."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdsload.errors import DataError, UsageError
from wdsload.format.manifest import MANIFEST_NAME, UNFINISHED_NAME
from wdsload.format.origins import ORIGINS_NAME
from wdsload.pack.drawn_on import Way
from wdsload.pack.files import Listing, media_field, without_extension
from wdsload.pack.problems import Problems
from wdsload.pack.reports import some
from wdsload.pack.sources.folder.companions import Companion
from wdsload.pack.sources.folder.kinds import is_of_kind, main_kind, noun
from wdsload.pack.sources.folder.pairs import PairedFolder
from wdsload.pack.sources.folder.roles import (
    SplitFolder,
    place_folders,
    subfolders,
)
from wdsload.pack.trees import FileTree
from wdsload.storage import urls

_OUTPUT = re.compile(rf"\.tar(\.|$)|^{re.escape(MANIFEST_NAME)}$|^{re.escape(ORIGINS_NAME)}$")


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
    storage_options: dict[str, Any] | None = None  # for the URLs among these


@dataclass
class FolderScan:
    """The samples of each split. A label is a place in the classes, the same in every split."""

    splits: dict[str, list[FoundFile]]
    metadata: dict[str, Any]
    tree: FileTree
    kind: str
    # Each with the file that it has for a sample's main file.
    companions: list[tuple[Companion, Mapping[str, str | None]]] = field(default_factory=list)


class SortedFiles:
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

    def enter(self, top: str) -> None:
        self.tree, start = self.tree.below(top), len(top) + 1
        self.mains = [
            FoundFile(file.path[start:], file.caption and file.caption[start:])
            for file in self.mains
        ]
        self.folders = [folder[start:] for folder in self.folders if folder.startswith(top + "/")]
        self.others[:] = [name.removeprefix(top + "/") for name in self.others]

    def check_splits(self, filled: Collection[str]) -> None:
        for split, folder in self.flags.splits:
            if not place_folders(filled, [SplitFolder(split, folder)]):
                raise UsageError(
                    f"--split {split}={folder[:-1]}: {self.tree.shown} has no such folder of "
                    f"{self.what}s. It has: {some(sorted(subfolders(filled))) or 'no folders'}."
                )


def _list_files(
    tree: FileTree, out: str, left_out: dict[str, list[str]], paired: list[PairedFolder]
) -> tuple[list[Listing], list[str], list[str]]:
    """What each folder holds, the folders, as "a" and "a/b", and those that lead to shards."""
    inner = tree.inner_path(out)
    out_path = urls.local_path(out)
    out_path = out_path and os.path.realpath(os.path.expanduser(out_path))
    listings: list[Listing] = []
    folders: list[str] = []
    outputs: list[str] = []
    for listing in tree.walk():
        if any(folder.holds(listing.prefix) for folder in paired):
            continue
        is_out = inner == (listing.prefix[:-1] or ".")
        is_out = is_out or os.path.realpath(tree.place(listing.prefix)) == out_path  # by a link
        if is_out or MANIFEST_NAME in listing.files or tree.holds(listing.prefix + UNFINISHED_NAME):
            outputs.append(listing.prefix)
            listing.files[:] = [name for name in listing.files if not _OUTPUT.search(name)]
        names = [listing.prefix + name for name in listing.folders]
        folders += [name for name in names if not any(f.holds(name + "/") for f in paired)]
        for name in listing.loops:
            left_out["a link back to a folder above it"].append(listing.prefix + name)
        listings.append(listing)
    if inner:
        outputs.append(inner + "/")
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
