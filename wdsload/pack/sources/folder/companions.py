"""The files that are stored with a sample's main file: how each is checked, and its field."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wdsload.common.text import decode_text
from wdsload.format.media_headers import TEXT_TYPES
from wdsload.pack.checking import CheckedFile, check_file
from wdsload.pack.drawn_on import Way
from wdsload.pack.files import stored_field
from wdsload.pack.items import Item
from wdsload.pack.reports import report_empty
from wdsload.pack.sources.folder.mask_files import converter, possible_turns, settled_turns
from wdsload.pack.trees import FileTree

# All that is kept of a file between its check and its shard: size, stamp and three of its own.
Facts = tuple[int, int, int, int, int]
NO_FACTS: Facts = (0, 0, 0, 0, 0)


def as_utf8(data: bytes) -> bytes:
    """A text in UTF-8, with LF line ends and no BOM. It has been checked."""
    is_so = b"\r" not in data and data[:1] not in b"\0\xef\xfe\xff"  # what starts each BOM
    return data if is_so else decode_text(data).encode()


def clean_caption(data: bytes) -> bytes:
    """As `as_utf8`, and with no white space around it."""
    return decode_text(data).strip().encode()


@dataclass(frozen=True)
class Companion:
    """A file of any kind, stored as NAME.ext. It travels to workers."""

    name: str
    tree: FileTree

    def check(self, path: str, main: CheckedFile, decode: bool) -> Facts:
        size, stamp, media, _ = check_file(self.tree, path, decode=decode)
        return size, stamp, *(media or (0, 0, 0))

    def settle(self, facts: np.ndarray, mains: Sequence[str], drawn_on: Way | None) -> None:
        """Decide what takes a whole split's facts, and change them to suit."""

    def add(self, item: Item, path: str | None, facts: Sequence[int]) -> None:
        if path is not None:
            size, stamp, width, height, frames = facts
            field = f"{self.name}.{(kind := stored_field(path))}"
            convert = as_utf8 if kind in TEXT_TYPES else None
            item.fields[field] = self.tree.source(path, size, stamp, convert)
            if width:
                item.media[field] = width, height, frames


class Caption(Companion):
    """Its own fact is whether it is blank."""

    def check(self, path: str, main: CheckedFile, decode: bool) -> Facts:
        text, stamp = self.tree.read(path)
        return len(text), stamp, not clean_caption(text), 0, 0

    def settle(self, facts: np.ndarray, mains: Sequence[str], drawn_on: Way | None) -> None:
        report_empty("caption", [*itertools.compress(mains, facts[:, 2])], len(mains))

    def add(self, item: Item, path: str | None, facts: Sequence[int]) -> None:
        if path is not None:
            item.fields["txt"] = self.tree.source(path, facts[0], facts[1], clean_caption)


class MaskImage(Companion):
    """Its own facts are its possible turns, of which the first becomes the settled one."""

    def check(self, path: str, main: CheckedFile, decode: bool) -> Facts:
        if main.media is None:  # the image is bad, so there is nothing to fit
            return NO_FACTS
        data, stamp = self.tree.read(path)
        return len(data), stamp, *possible_turns(data, main.data, main.media[:2], decode)

    def settle(self, facts: np.ndarray, mains: Sequence[str], drawn_on: Way | None) -> None:
        facts[:, 2] = settled_turns(facts[:, 2:], mains, drawn_on)

    def add(self, item: Item, path: str | None, facts: Sequence[int]) -> None:
        if path is not None:
            convert = converter(facts[2])
            item.fields["mask.png"] = self.tree.source(path, facts[0], facts[1], convert)
            item.media["mask.png"] = item.media[stored_field(item.path)]
