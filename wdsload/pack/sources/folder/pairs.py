"""Pair the samples of a folder with the files of the same name in another, such as their masks."""

import logging
import os
import re
from collections import Counter, defaultdict
from typing import Any

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.split_names import split_called
from wdsload.pack.files import media_field, without_extension
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_left_out, some
from wdsload.pack.sources.folder.companions import Companion, MaskImage
from wdsload.pack.sources.folder.kinds import is_note, is_of_kind
from wdsload.pack.trees import FileTree
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_MASK_ENDINGS = "mask|label|seg|segmentation|gt|gtFine_labelIds"
_OWN_ENDINGS = "leftImg8bit|rgb|image|img|hr|lr|gt"  # of a main file, beside --with
_SCALE = re.compile(r"(?:(?<=\d)|[_-])x\d[a-z]?$", re.IGNORECASE)  # as in DIV2K's 0001x4

_ByStem = dict[str, list[tuple[str, set[str]]]]


def without_scale(stem: str) -> str:
    return _SCALE.sub("", stem)


class PairedFolder:
    """What --with or --masks names: a folder or zip, or the folders of that name in the source."""

    def __init__(
        self,
        source: FileTree,
        written: str,
        storage_options: dict[str, Any] | None,
        name: str | None = None,
    ) -> None:
        """Without a `name`, it holds masks."""
        self._written, self._name, self._is_masks = (
            urls.redact(written),
            name or "mask",
            name is None,
        )
        self.flag = ["--with", f"{name}={self._written}"] if name else ["--masks", self._written]
        self._shown = " ".join(self.flag)
        self._inside: re.Pattern[str] | None = None
        path = urls.local_path(written)
        if path == written and not os.path.exists(path):
            pieces = map(re.escape, f"/{written.strip('/')}/".split("*"))
            self._inside = re.compile("[^/]*".join(pieces))
        elif (relative := source.inner_path(written)) == ".":
            raise UsageError(f"{self._shown} is SRC itself. Move those files to their own folder.")
        elif relative and not relative.lower().endswith(".zip"):
            self._inside = re.compile(re.escape(f"/{relative}/"))
        self._tree = source if self._inside else FileTree.at(written, storage_options)
        self.companion = (Companion if name else MaskImage)(self._name, self._tree)
        more = f"|{name}|hr|lr" if name else ""
        self._ending = re.compile(rf"[_-]({_MASK_ENDINGS}{more})$|\.(jpe?g|png|tiff?)$", re.I)
        self._own_ending = re.compile(f"(?i)[_-]({_OWN_ENDINGS})$" if name else "_leftImg8bit$")

    def holds(self, folder: str) -> bool:
        """Whether this folder of the source, such as "train/masks/", is one of its own."""
        return bool(self._inside and self._inside.search(f"/{folder}"))

    def pair(
        self, splits: list[list[str]], source: FileTree, problems: Problems
    ) -> dict[str, str | None]:
        """Each good sample's file. A split with none at all, like a test set, has None."""
        by_stem, what = self._by_stem(), "mask" if self._is_masks else f"{self._name} file"
        every = {name for files in by_stem.values() for name, _ in files}
        matches = {main: self._matches(main, by_stem) for mains in splits for main in mains}
        uses = Counter(file for files in matches.values() for file in files)
        if not uses:
            raise DataError(
                f"{self._shown}: no {what} ({some(sorted(every)[:2])}) has the name and folders "
                f"of a sample ({some(list(matches)[:2])}). "
                f"That of a.jpg is such as a.png or a_{self._name}.png."
            )
        paired: dict[str, str | None] = {}
        for mains in splits:
            if not any(matches[main] for main in mains):
                log.warning(
                    "no %s for any sample of a split, so it has none: %s", what, some(mains)
                )
                paired |= dict.fromkeys(mains)
                continue
            for main in mains:
                if not (files := matches[main]):
                    problems.add(source.place(main), f"{self._written} has no {what} of its name")
                elif len(files) > 1:
                    problems.add(source.place(main), f"it has several {what}s, {files}. Keep one")
                elif uses[files[0]] > 1:
                    problems.add(source.place(main), f"its {what} {files[0]} fits another one too")
                else:
                    paired[main] = files[0]
        report_left_out(self._written, f"{what}(s) with no sample", sorted(every - uses.keys()))
        if self._is_masks and (lossy := [name for name in uses if media_field(name) == "jpg"]):
            log.warning("JPEG blurs a mask's values, so they are no exact ids: %s", some(lossy))
        return paired

    def _by_stem(self) -> _ByStem:
        """The files, with their folders, by stem, and by "/" and the stem without its ending."""
        listings, others = [], []
        for listing in self._tree.walk():
            if self._inside is None or self.holds(listing.prefix):
                others += [listing.prefix + n for n in listing.files if not self._may_pair(n)]
                if files := [*filter(self._may_pair, listing.files)]:
                    listings.append(listing._replace(files=files))
        if not listings:
            holds = "images" if self._is_masks else "files"
            raise NotFoundError(f"{self._shown}: no folder of that name holds {holds}.")
        report_left_out(self._written, "file(s) of another kind", others)
        folders = [{*re.sub(self._inside or "/", "/", f"/{e.prefix}").split("/")} for e in listings]
        common = set.intersection(*folders) if self._tree.archive else {""}  # a zip's own top
        common = {name for name in common if not split_called(name)}
        by_stem = defaultdict(list)
        for listing, all_own in zip(listings, folders, strict=True):
            own = all_own - common
            for name in listing.files:
                stem = without_extension(name)
                keys = {stem, "/" + self._ending.sub("", stem)}
                for key in keys if self._is_masks else keys | {"/" + without_scale(stem)}:
                    by_stem[key].append((listing.prefix + name, own))
        return by_stem

    def _may_pair(self, name: str) -> bool:
        return is_of_kind(name, "image") if self._is_masks else not is_note(name)

    def _matches(self, main: str, by_stem: _ByStem) -> list[str]:
        """The files of its name that share most of its folders, and lie in no other."""
        *folders, name = main.split("/")
        stem = without_extension(name)
        keys = [stem, "/" + self._own_ending.sub("", stem)]
        # A scale is dropped on one side only, since tile_3x4 is not tile_3x5.
        for key in keys if self._is_masks else [*keys, f"/{stem}", name, without_scale(stem)]:
            fitting = [(len(own), file) for file, own in by_stem.get(key, ()) if own <= {*folders}]
            if fitting:
                return [file for depth, file in fitting if depth == max(fitting)[0]]
        return []
