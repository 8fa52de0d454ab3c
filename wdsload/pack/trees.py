"""A folder or a zip, on a disk or at a URL, as one kind of thing to list and to read."""

import dataclasses
import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple

from wdsload.errors import NotFoundError, UsageError
from wdsload.pack.files import Listing, is_hidden, open_file, read_file, walk
from wdsload.pack.items import SourceFile
from wdsload.pack.options import PackOptions
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.pack.zips import read_member, zip_members
from wdsload.storage import urls


class FileTree(NamedTuple):
    """Names are relative to `root`. It travels to workers, so it holds nothing open."""

    shown: str  # as the user wrote it, without any secret
    root: str  # absolute, or within the zip or the remote folder; "" or ending in "/"
    archive: str | None = None
    remote: RemoteFiles | None = None
    url: str = ""  # of the remote folder

    @classmethod
    def at(cls, place: str, storage_options: Mapping[str, Any] | None = None) -> "FileTree":
        if (path := urls.local_path(place)) is None:
            shown, remote = urls.redact(place), RemoteFiles(storage_options)
            if urls.basename(place).lower().endswith(".zip") and not place.endswith("/"):
                return cls(shown, "", place, remote)
            return cls(shown, "", None, remote, place)
        if path.lower().endswith(".zip") and os.path.isfile(path):
            return cls(path, "", os.path.abspath(path))
        return cls(path, os.path.join(os.path.abspath(path), ""))

    def below(self, folder: str) -> "FileTree":
        return self._replace(shown=self.place(folder), root=f"{self.root}{folder}/")

    def place(self, name: str) -> str:
        return os.path.join(self.shown, name)

    def inner_path(self, place: str) -> str | None:
        """Where another folder lies in this one: "." if it is this one, and None if outside."""
        if path := urls.local_path(place):
            if self.remote:
                return None
            real = os.path.realpath(os.path.expanduser(path))
            relative = os.path.relpath(real, os.path.realpath(self.shown))
            return None if relative.split("/")[0] == ".." else relative
        own, other = (urls.redact(each).rstrip("/") + "/" for each in (self.shown, place))
        return other[len(own) : -1] or "." if other.startswith(own) else None

    def walk(self) -> Iterator[Listing]:
        if self.archive:
            return _listings(zip_members(self.archive, self.remote), self.root)
        if self.remote:
            return _listings(_names(self.remote, self.url), self.root)
        return walk(self.shown)

    def holds(self, name: str) -> bool:
        """Whether it has this file, which may be a hidden one."""
        if self.archive:
            return self.root + name in zip_members(self.archive, self.remote)
        if self.remote:
            return self.root + name in _names(self.remote, self.url)
        return os.path.exists(self.root + name)

    def read(self, name: str) -> tuple[bytes, int]:
        """The bytes, and a number that changes when they do."""
        if self.archive:
            return read_member(self.archive, self.root + name, self.remote)
        return self.remote.read(self.address(name)) if self.remote else read_file(self.root + name)

    def open(self, name: str) -> AbstractContextManager[tuple[BinaryIO, int, int]]:
        """As `open_file`. Not for a zip."""
        return (self.remote.open if self.remote else open_file)(self.address(name))

    def source(
        self,
        name: str,
        size: int,
        stamp: int,
        convert: Callable[[bytes], bytes] | None,
        growth: int = 0,
    ) -> SourceFile:
        return SourceFile(
            self.address(name), size, stamp, convert, self.archive, self.remote, growth
        )

    def address(self, name: str) -> str:
        """Its absolute path, its URL, or its name in the zip."""
        if not self.url:
            return self.root + name
        folder, name = self.url, self.root + name
        if "./" in name:  # as a table may write it
            name = posixpath.normpath(name)
        while name.startswith("../"):
            folder, name = urls.parent(folder), name[3:]
        return urls.join(folder, name)


def for_reading(options: PackOptions, *trees: FileTree) -> PackOptions:
    """The options of a pack that reads these."""
    reads_urls = options.reads_urls or any(tree.remote for tree in trees)
    return dataclasses.replace(options, reads_urls=reads_urls)


@functools.lru_cache(maxsize=2)  # images and masks
def _names(remote: RemoteFiles, url: str) -> frozenset[str]:
    if names := frozenset(remote.names(url)):
        return names
    try:
        remote.store.stat(url.rstrip("/"))
    except (NotFoundError, UsageError):
        raise NotFoundError(f"{urls.redact(url)}: there are no files there.") from None
    raise UsageError(f"{urls.redact(url)} is a file, but this source is a folder of files.")


def _listings(names: Iterable[str], root: str) -> Iterator[Listing]:
    files: dict[str, list[str]] = defaultdict(list)
    folders: dict[str, set[str]] = defaultdict(set)
    for name in sorted(names):
        *above, last = parts = name.removeprefix(root).split("/")
        if name.startswith(root) and not any(map(is_hidden, parts)):
            prefix = ""
            for folder in above:
                folders[prefix].add(folder)
                prefix += folder + "/"
            files[prefix] += [last] if last else []
    prefixes = sorted({*files, *folders}, key=lambda prefix: prefix.split("/"))
    return (Listing(prefix, files[prefix], sorted(folders[prefix]), []) for prefix in prefixes)
