"""A folder or a zip, as one kind of thing to list and to read."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from wdsload.pack.files import Listing, is_hidden, read_file, walk
from wdsload.pack.items import SourceFile
from wdsload.pack.zips import read_member, zip_members


class FileTree(NamedTuple):
    """Names are relative to `root`. It travels to workers, so it holds nothing open."""

    shown: str  # as the user wrote it
    root: str  # absolute, or within the zip; "" or ending in "/"
    archive: str | None = None

    @classmethod
    def at(cls, path: str) -> "FileTree":
        if path.lower().endswith(".zip") and os.path.isfile(path):
            return cls(path, "", os.path.abspath(path))
        return cls(path, os.path.join(os.path.abspath(path), ""))

    def below(self, folder: str) -> "FileTree":
        return self._replace(shown=self.place(folder), root=f"{self.root}{folder}/")

    def place(self, name: str) -> str:
        return os.path.join(self.shown, name)

    def walk(self) -> Iterator[Listing]:
        if self.archive is None:
            return walk(self.shown)
        files: dict[str, list[str]] = defaultdict(list)
        folders: dict[str, set[str]] = defaultdict(set)
        for name in sorted(zip_members(self.archive)):
            *above, last = parts = name.removeprefix(self.root).split("/")
            if name.startswith(self.root) and not any(map(is_hidden, parts)):
                prefix = ""
                for folder in above:
                    folders[prefix].add(folder)
                    prefix += folder + "/"
                files[prefix] += [last] if last else []
        prefixes = sorted({*files, *folders}, key=lambda prefix: prefix.split("/"))
        return (Listing(prefix, files[prefix], sorted(folders[prefix]), []) for prefix in prefixes)

    def read(self, name: str) -> tuple[bytes, int]:
        """The bytes, and a number that changes when they do."""
        if self.archive is None:
            return read_file(self.root + name)
        return read_member(self.archive, self.root + name)

    def source(
        self, name: str, size: int, stamp: int, convert: Callable[[bytes], bytes] | None
    ) -> SourceFile:
        return SourceFile(self.root + name, size, stamp, convert, self.archive)
