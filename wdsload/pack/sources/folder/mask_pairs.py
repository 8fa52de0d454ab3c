"""Pair the images of a folder with the masks of the same name."""

import logging
import os
import re
from collections import Counter, defaultdict

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES
from wdsload.format.split_names import split_called
from wdsload.pack.files import media_field
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_left_out, some
from wdsload.pack.trees import FileTree

log = logging.getLogger("wdsload")

_ENDING = re.compile(
    r"[_-](mask|label|seg|segmentation|gt|gtFine_labelIds)$|\.(jpe?g|png|tiff?)$", re.IGNORECASE
)


class MaskFolder:
    """What --masks names: a folder or zip, or the folders of that name inside the source."""

    def __init__(self, source: FileTree, written: str) -> None:
        self._written = written
        self._inside: str | None = None
        if not os.path.exists(written):
            self._inside = f"/{written.strip('/')}/"
        elif os.path.exists(source.shown) and os.path.samefile(written, source.shown):
            raise UsageError(
                f"--masks {written} is SRC itself. Move the masks to their own folder."
            )
        elif os.path.isdir(written):
            relative = os.path.relpath(os.path.realpath(written), os.path.realpath(source.shown))
            self._inside = None if relative.startswith("..") else f"/{relative}/"
        self.tree = source if self._inside else FileTree.at(written)

    def holds(self, folder: str) -> bool:
        """Whether this folder of the source, such as "train/masks/", is one of masks."""
        return self._inside is not None and self._inside in f"/{folder}"

    def pair(
        self, splits: list[list[str]], source: FileTree, problems: Problems
    ) -> dict[str, str | None]:
        """Each good image's mask. A split with no masks at all, like a test set, has None."""
        by_stem = self._by_stem()
        matches = {image: _matches(image, by_stem) for images in splits for image in images}
        uses = Counter(mask for masks in matches.values() for mask in masks)
        if not uses:
            every = sorted({name for masks in by_stem.values() for name, _ in masks})
            raise DataError(
                f"--masks {self._written}: no mask ({some(every[:2])}) has the name and folders "
                f"of an image ({some(list(matches)[:2])}). That of a.jpg is a.png or a_mask.png."
            )
        paired: dict[str, str | None] = {}
        for images in splits:
            if not any(matches[image] for image in images):
                log.warning("no mask for any image of a split, so it has none: %s", some(images))
                paired |= dict.fromkeys(images)
                continue
            for image in images:
                if not (masks := matches[image]):
                    problems.add(source.place(image), f"{self._written} has no mask of its name")
                elif len(masks) > 1:
                    problems.add(source.place(image), f"it has several masks, {masks}. Keep one")
                elif uses[masks[0]] > 1:
                    problems.add(source.place(image), f"its mask {masks[0]} fits another image too")
                else:
                    paired[image] = masks[0]
        unused = {name for masks in by_stem.values() for name, _ in masks} - uses.keys()
        report_left_out(self._written, "mask(s) with no image", sorted(unused))
        if lossy := [name for name in uses if media_field(name) == "jpg"]:
            log.warning("JPEG blurs a mask's values, so they are no exact ids: %s", some(lossy))
        return paired

    def _by_stem(self) -> dict[str, list[tuple[str, set[str]]]]:
        """The masks, with their folders, by stem, and by "/" and the stem without its ending."""
        by_stem = defaultdict(list)
        listings = [
            listing._replace(files=[n for n in listing.files if media_field(n) in IMAGE_TYPES])
            for listing in self.tree.walk()
            if self._inside is None or self.holds(listing.prefix)
        ]
        listings = [listing for listing in listings if listing.files]
        if not listings:
            raise NotFoundError(f"--masks {self._written}: no folder of that name holds images.")
        folders = [{*f"/{e.prefix}".replace(self._inside or "/", "/").split("/")} for e in listings]
        common = set.intersection(*folders) if self.tree.archive else {""}  # a zip's own top folder
        common = {name for name in common if not split_called(name)}
        for listing, own in zip(listings, folders, strict=True):
            for name in listing.files:
                stem = name.rpartition(".")[0]
                for key in {stem, "/" + _ENDING.sub("", stem)}:
                    by_stem[key].append((listing.prefix + name, own - common))
        return by_stem


def _matches(image: str, by_stem: dict[str, list[tuple[str, set[str]]]]) -> list[str]:
    """The masks of its name that share most of its folders, and lie in no other."""
    *folders, name = image.split("/")
    stem = name.rpartition(".")[0]
    for key in stem, "/" + stem.removesuffix("_leftImg8bit"):  # as Cityscapes names its images
        if fitting := [(len(own), mask) for mask, own in by_stem.get(key, ()) if own <= {*folders}]:
            return [mask for depth, mask in fitting if depth == max(fitting)[0]]
    return []
