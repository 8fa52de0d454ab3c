"""Refuse a folder whose splits or classes would come out wrong, and name the command that fits."""

import itertools
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from wdsload.errors import Error, UsageError
from wdsload.format.split_names import (
    MOST_STRAYS,
    split_called,
    split_folders,
    split_in,
    split_named_in,
    usual_split,
)
from wdsload.pack.reports import some
from wdsload.pack.sources.folder.paired_layout import Pairing, find_pairings
from wdsload.pack.sources.folder.roles import (
    ONE_SPLIT,
    FolderRole,
    SplitFolder,
    named_splits,
    place_folders,
    subfolders,
)
from wdsload.pack.sources.table.cells import read_alone
from wdsload.pack.sources.table.file_columns import IMAGE_COLUMNS
from wdsload.pack.sources.table.finding import is_table
from wdsload.pack.sources.table.path_patterns import LABEL_NAMES, fitting_patterns, pattern_columns
from wdsload.pack.trees import FileTree
from wdsload.storage.urls import redact

log = logging.getLogger("wdsload")

_PICTURES = re.compile(
    r"(\*|jpeg|png)?[ _-]?(images?|imgs?)[ _-]?(\*|\d+)?|\*20\d\d", re.IGNORECASE
)
_OTHER_MEDIA = re.compile(
    r"(\*[ _-]?)?(audios?|sounds?|wavs?|clips?|videos?|files|data)[ _-]?(\*|\d+)?", re.IGNORECASE
)
_BARE = re.compile(r"(\*|[\d _-]|set|data|images?|imgs?)+")  # says no more than its split
_MASKS = re.compile(
    r"(.*[ _-])?(masks?|labels?|annotations?|segmentations?(class)?|gt|ground_?truth|trimaps?)",
    re.IGNORECASE,
)
_MASK_ENDINGS = ("_mask", "_seg", "_segmentation", "_gt", "_label")
_PART = re.compile(r"(part|fold|batch|shard|chunk)[ _-]?\d+", re.IGNORECASE)
_TABLE_NAME = re.compile(r"train|metadata|labels?|captions?", re.IGNORECASE)
_COCO_NAME = re.compile(r"(instances_|annotations/).*\.json$|coco\.json$", re.IGNORECASE)
_FEW_CLASSES = 5  # among more, a folder named "image" is a class like the others


@dataclass
class LayoutCheck:
    """Each check refuses on evidence only, since any name at all may be a class's."""

    src: str  # as the user wrote it
    out: str
    flags: list[str]  # those that an advised command keeps
    tree: FileTree
    splits: Sequence[SplitFolder]
    placed: dict[str, FolderRole]  # the folders that hold images
    others: Sequence[str]  # the files that are no samples
    what: str  # a sample's main file, such as "image"

    def refuse_masks(self, images: Sequence[str]) -> None:
        """Masks would become samples of their own."""
        siblings = defaultdict(set)
        for folder in self.placed:
            parts = folder.split("/")[:-1]
            for depth, name in enumerate(parts):
                siblings["/".join(parts[:depth])].add(name)
        for parent, names in siblings.items():
            masks = _train_first(filter(_MASKS.fullmatch, names))
            pictures = _train_first(n for n in names if _is_named(_PICTURES, n) or split_called(n))
            if masks and pictures and len(names) - len(masks) - len(pictures) < _FEW_CLASSES:
                source, mask, start = self.src, masks[0], f"{parent}/".lstrip("/")
                masked = self._inside(f"{start}{mask}/")  # perhaps only the test images have any
                pictures.sort(key=lambda name: masked.isdisjoint(self._inside(f"{start}{name}/")))
                if not parent and not self.tree.archive:
                    source, mask = self.tree.place(pictures[0]), self.tree.place(mask)
                cause = f"{masks[0]} looks like the masks of {pictures[0]}"
                self._refuse(
                    cause, ["folder", source, redact(self.out), *self.flags, "--masks", mask]
                )
        masks = [stem for p in images if (stem := p.rpartition(".")[0]).endswith(_MASK_ENDINGS)]
        stems = {path.rpartition(".")[0] for path in images} if masks else set()
        masks = [stem for stem in masks if stem.rpartition("_")[0] in stems]
        if 3 * len(masks) >= len(images):
            self._refuse(
                f"{len(masks):,} of its images look like the masks of others, such as {min(masks)}",
                self._command((), "--masks", "masks"),
                "Move those to a folder named masks, and run",
            )

    def refuse_missed_splits(self) -> None:
        """Held-out images would be trained on."""
        if self.splits != ONE_SPLIT:
            return
        tops, named = subfolders(self.placed), named_splits(self.placed)
        nested = [split for split, folder in named if len(self._inside(folder)) > 1]
        stands_out = len(tops) > 1 and len(tops) - len(named) <= MOST_STRAYS
        if len(nested) > 1 or (stands_out and (len(named) > 1 or nested == ["train"])):
            cause = f"of the folders {some(sorted(tops))}, only some are splits"
            if len(named) == len(tops):
                cause = f"several of the folders {some(sorted(tops))} are named for one split"
            self._refuse(
                cause, self._command(named), "To pack the splits alone, run", of_splits=True
            )
        if len(tops) <= _FEW_CLASSES and (paired := self._held_out_pairs(tops)):
            cause = f"the folders {some(list(paired))} look like splits"
            command = self._command(SplitFolder(s, f"{n}/") for n, s in paired.items())
            self._refuse(cause, command, of_splits=True)
        inside = defaultdict(set)
        for folder in self.placed:
            if folder.count("/") > 1:
                top, name, _ = folder.split("/", 2)
                inside[top].add(name)
        below = [found for names in inside.values() if len(found := split_folders(names)) > 1]
        names = {name: split for found in below for name, split in found.items()}
        if 2 * sum(not own.isdisjoint(names) for own in inside.values()) > len(tops):
            command = self._command([SplitFolder(names[name], f"*/{name}/") for name in names])
            if len(tops) == 1:
                command = self._one_level_down(tops.pop())
            cause = f"the splits {some(list(names))} lie below its top folders"
            self._refuse(cause, command, of_splits=True)

    def _held_out_pairs(self, tops: set[str]) -> dict[str, str]:
        """The split of each folder that is named as held out, and of the one it is held from."""
        named = {top: split_in(top) or ("", "") for top in sorted(tops)}
        held = [top for top, (split, _) in named.items() if usual_split(split) in ("val", "test")]
        paired: dict[str, str] = {}
        for top, other in itertools.product(held, sorted(tops.difference(held))):
            (split, rest), classes = named[top], self._inside(f"{other}/")
            shares_classes = len(classes & self._inside(f"{top}/")) > 1
            is_namesake = rest != "*" and bool(classes) and fnmatchcase(other.lower(), rest)
            are_bare = _BARE.fullmatch(rest) and _BARE.fullmatch(named[other][1])
            is_opposite = other.lower().endswith(top.lower())  # as invalid is of valid
            if (shares_classes or is_namesake or are_bare) and not is_opposite:
                paired |= {other: "train", top: split}
        return paired

    def refuse_false_classes(self, paired_flag: Callable[[], list[str]]) -> None:
        """`paired_flag` gives the flag that keeps the files of a folder such as labels."""
        classes: dict[str, set[str]] = defaultdict(set)
        for place in self.placed.values():
            classes[place.split] |= {place.class_name} - {""}
        names = sorted(set().union(*classes.values()))
        cause = f"the folders {some(names)} do not look like classes"
        are_pictures = len(names) <= _FEW_CLASSES and any(map(self._only_holds, names))
        if are_pictures and (labelled := self._command_for_labels(any_table=True)):
            self._refuse(cause, *labelled)
        if are_pictures and (flag := paired_flag()):
            self._refuse(cause, self._command(self._given_splits(), *flag))
        trained = [place for place in self.placed.values() if place.split == "train"]
        inner = {place.inner for place in trained or self.placed.values()}
        only = f"{names[0]}/" if len(names) == 1 else None
        if only and only not in inner and len(subfolders(inner, only)) > 1:
            cause = f"{names[0]} would be the only class, though it holds folders of {self.what}s"
            self._refuse(cause, self._one_level_down(names[0]))
        are_parts = len(names) > 1 and self.splits == ONE_SPLIT and all(map(_PART.fullmatch, names))
        if are_parts and len(self._inside(f"{names[0]}/") & self._inside(f"{names[1]}/")) > 1:
            self._refuse(cause, self._command([SplitFolder("train", f"{n}/") for n in names]))
        self._refuse_unmatched_classes(classes)
        if are_pictures:
            self._refuse(cause, self._command(self._given_splits(), "--no-classes"))

    def _given_splits(self) -> Sequence[SplitFolder]:
        return () if self.splits == ONE_SPLIT else self.splits

    def report_labels_beside(self) -> None:
        """The images are right without them, and a table may be joined later."""
        has_classes = any(place.inner for place in self.placed.values())
        any_table = any(map(self._only_holds, subfolders(self.placed)))
        if has_classes and not any(Path(name).stem == "metadata" for name in self._near()):
            return
        if labelled := self._command_for_labels(any_table=any_table):
            command, step = labelled
            line = shlex.join(["wdsload", "pack", *command, "--overwrite"])
            log.warning("the labels beside the %ss are not packed. %s: %s", self.what, step, line)

    def refuse_pairs(self, files: Sequence[str]) -> None:
        """A photo's blurred copy would be a sample of another class."""
        if not (found := find_pairings(self.placed, files)):
            return
        firsts = sorted({each.first for each in found})
        seconds = sorted({each.second for each in found})
        if len(firsts) > 1:
            seconds = sorted({*map(_for_any_split, seconds)})
        flags = []
        for number, second in enumerate(seconds, self.flags.count("--with")):
            flags += ["--with", f"pair{number or ''}={second}"]
        are_namesakes = all(each.are_namesakes for each in found)
        self._refuse(
            f"the files of {found[0].second} look like the partners of those in {firsts[0][:-1]}",
            self._command(self._splits_without(found), *flags),
            "Instead, run" if are_namesakes else "Give partners the same file name, and run",
        )

    def _splits_without(self, pairings: Sequence[Pairing]) -> Iterator[SplitFolder]:
        """The splits once the partners are no samples: train/HR, and nothing for test/LR alone."""
        tops = {each.second.partition("/")[0] for each in pairings}
        names = {each.first.split("/")[-2] for each in pairings}
        kept = {folder for folder in self.placed if tops.isdisjoint(folder.split("/"))}
        for split in self._given_splits():
            own = {place.class_name for place in place_folders(kept, [split]).values()}
            if len(own) == 1 and own <= names:
                form = split.folder if split.folder.startswith("*/") else f"{split.folder}*/"
                yield split._replace(folder=form.replace("*", own.pop(), 1))
            elif own:
                yield split

    def _refuse_unmatched_classes(self, classes: dict[str, set[str]]) -> None:
        """A held-out split may have classes of its own, but not by a slip or as a mere wrapper."""
        trained = classes.get("train", set())
        spelled = {_letters(name): name for name in trained}
        wrappers = {}
        for split, own in classes.items():
            for name in sorted(own - trained):
                if (twin := spelled.get(_letters(name))) and twin not in own:
                    cause = f"{name} in {split} and {twin} in train would be two classes"
                    self._refuse(cause, self._command(self.splits), "Rename one, and run")
                if len(own) == 1 and len(trained) > 1:
                    wrappers[split] = f"{name}/"
        if wrappers:
            split, name = min(wrappers.items())
            deeper = [SplitFolder(s, folder + wrappers.get(s, "")) for s, folder in self.splits]
            self._refuse(
                f"all of {split} is in {name}, which is no class of train",
                self._command(deeper),
                f"Sort its {self.what}s into class folders or, to pack them with no cls, run",
            )

    def _only_holds(self, name: str) -> bool:
        return _is_named(_PICTURES if self.what == "image" else _OTHER_MEDIA, name)

    def _inside(self, folder: str) -> set[str]:
        return subfolders(self.placed, folder)

    def _near(self) -> list[str]:
        return [name for name in self.others if name.count("/") <= 1]

    def _one_level_down(self, name: str) -> list[str]:
        if self.splits == ONE_SPLIT and not self.tree.archive:
            return ["folder", self.tree.place(name), redact(self.out), *self.flags]
        return self._command(
            [
                SplitFolder(split, f"{folder}{name}/" if self._inside(folder) else folder)
                for split, folder in self.splits
            ]
        )

    def _command(self, splits: Iterable[SplitFolder], *more: str) -> list[str]:
        flags = [word for s, folder in splits for word in ("--split", f"{s}={folder[:-1] or '.'}")]
        return ["folder", self.src, redact(self.out), *self.flags, *flags, *more]

    def _command_for_labels(self, *, any_table: bool) -> tuple[list[str], str] | None:
        """The command for a table or COCO file beside the images, and what to say before it."""
        named = (name for name in self._near() if any_table or _TABLE_NAME.search(Path(name).stem))
        tables = list(filter(is_table, named))
        place, step, out = self.tree.place, "To pack its labels too, run", redact(self.out)
        if self.tree.archive:
            unzipped = os.path.splitext(redact(self.tree.archive))[0]
            unzipped = os.path.basename(unzipped) if self.tree.remote else unzipped
            place = FileTree(os.path.join(unzipped, self.tree.root), "").place
            step = f"To pack its labels too, unzip it into {shlex.quote(unzipped)} and run"
        coco = [name for name in self._near() if _COCO_NAME.search(name)]
        if coco and self.what == "image":
            annotations = min(coco, key=lambda name: ("train" not in name, "instances" not in name))
            return ["coco", place(annotations), place(_train_first(self.placed)[0]), out], step
        if not tables:
            return None
        table = min(tables, key=lambda name: ("train" not in name, "submission" in name))
        if Path(table).stem == "metadata":
            return ["table", place("").rstrip("/"), out], step
        return ["table", place(table), out, *_table_flags(Path(place(table)))], step

    def _refuse(
        self, cause: str, command: list[str], step: str = "Instead, run", *, of_splits: bool = False
    ) -> NoReturn:
        keep = "If its folders really are your classes, add --classes."
        if self.flags and of_splits:
            keep = f"If all its {self.what}s are for training, add --split train=. to your command."
        raise UsageError(
            f"{self.src}: {cause}, so nothing was written. {keep}\n"
            f"{step}: {shlex.join(['wdsload', 'pack', *command])}"
        )


def _is_named(words: re.Pattern[str], name: str) -> bool:
    """Such as images, train_imgs or val2017."""
    return bool(words.fullmatch(found[1] if (found := split_in(name)) else name))


def _train_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (split_named_in(name) != "train", name))


def _for_any_split(folder: str) -> str:
    """DIV2K_train_LR/X4 gives DIV2K_*_LR/X4."""
    if not (found := split_in(folder)):
        return folder
    before, _, after = found[1].partition("*")
    return f"{folder[: len(before)]}*{folder[len(folder) - len(after) :]}"


def _letters(name: str) -> str:
    return re.sub(r"[ _-]", "", name.casefold())


def _table_flags(table: Path) -> list[str]:
    unknown = ["--image", "FOLDER/{COLUMN}.jpg", "--label", "COLUMN"]
    try:
        columns = read_alone(table, IMAGE_COLUMNS)
    except Error:  # pack table will say what is wrong with it
        return unknown
    patterns = fitting_patterns(table, columns)
    if len(patterns) != 1:
        return unknown
    others = [name for name in columns if name != pattern_columns(patterns[0])[-1]]
    labels = [name for name in others if name.lower() in LABEL_NAMES or len(others) == 1]
    return ["--image", patterns[0], *(["--label", labels[0]] if labels else [])]
