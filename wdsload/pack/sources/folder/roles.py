"""Which folders of a source are splits, and which are classes.

A folder is a path that ends in "/", and the source itself is "".
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from wdsload.format.split_names import are_all_splits, split_folders


class SplitFolder(NamedTuple):
    """Where a split's files are. `*/train/` is the folder train of every class."""

    split: str
    folder: str


ONE_SPLIT = (SplitFolder("train", ""),)


class FolderRole(NamedTuple):
    """A folder's split, and its path within that, which starts with its class."""

    split: str
    inner: str

    @property
    def class_name(self) -> str:
        return self.inner.partition("/")[0]


def folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def subfolders(folders: Iterable[str], parent: str = "") -> set[str]:
    """The names in `parent` that lead to any of `folders`."""
    return {f[len(parent) :].partition("/")[0] for f in folders if f.startswith(parent)} - {""}


def named_splits(filled: Collection[str]) -> list[SplitFolder]:
    """The top folders that are named as splits, of those that are `filled` with images."""
    found = []
    for name, split in split_folders(subfolders(filled)).items():
        folder = f"{name}/"
        is_doubled = folder not in filled and subfolders(filled, folder) == {name}  # by unzipping
        found.append(SplitFolder(split, folder * 2 if is_doubled else folder))
    return found


def known_splits(filled: Collection[str]) -> Sequence[SplitFolder]:
    return named_splits(filled) if are_all_splits(subfolders(filled)) else ONE_SPLIT


def place_folders(folders: Iterable[str], splits: Sequence[SplitFolder]) -> dict[str, FolderRole]:
    """Those that lie in a split. Of two splits that hold a folder, the deeper one has it."""
    placed = {}
    deepest_first = sorted(splits, key=lambda split: -len(split.folder))
    for folder in folders:
        top, _, rest = folder.partition("/")
        for split, start in deepest_first:
            if start.startswith("*/") and rest.startswith(start[2:]):
                placed[folder] = FolderRole(split, f"{top}/{rest[len(start) - 2 :]}")
                break
            if folder.startswith(start):
                placed[folder] = FolderRole(split, folder[len(start) :])
                break
    return placed
