"""Show a reader only what is published in a folder, while a write is open there or was killed."""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from wdsload.errors import DataError, NotFoundError
from wdsload.format import upgrade
from wdsload.format.checked_json import is_sealed
from wdsload.format.file_names import is_tar_name
from wdsload.format.index import INDEX_SUFFIX
from wdsload.format.manifest import UNFINISHED_NAME
from wdsload.storage import Stat, Store, urls
from wdsload.storage.parallel import MAX_REQUESTS, map_threads
from wdsload.storage.refusals import unless_refused
from wdsload.write import journal, receipts, shard_names
from wdsload.write.folder import Folder

_MOST_JOURNAL_BYTES = 2**30


class _Moment(NamedTuple):
    """A folder with a journal, at one time."""

    unpublished: list[journal.OpenWrite]
    replaced: dict[str, int]
    published: set[str]

    def hides(self, folder: Folder, name: str) -> bool:
        if name in self.published:
            return False
        if (size := self.replaced.get(name)) is not None:
            return folder.sizes([name]).get(name, size) == size
        if any(write.reserves(name) for write in self.unpublished):
            return name.endswith(INDEX_SUFFIX) or not receipts.is_foreign(folder, name)
        return any(name in write.files for write in self.unpublished)


def listing(
    store: Store, list_files: Callable[[], dict[str, Stat]], *, is_whole: bool
) -> dict[str, Stat]:
    """What `list_files` gives, less the unpublished and the replaced.

    `is_whole`: it lists whole folders, so it would show their journals.
    """
    files = list_files()
    if is_whole:
        folders = [urls.parent(url) for url in files if urls.basename(url) == UNFINISHED_NAME]
    else:
        some = list(dict.fromkeys(map(urls.parent, files)))[:MAX_REQUESTS]
        folders = list(_moments(store, {*some, *_written_folders(files)}))
    if not folders:
        return files
    after = _moments(store, folders)
    while True:  # until no swap has come between the listing and the journals
        before, files = after, list_files()
        hidden = _hidden(store, before, files)
        if before == (after := _moments(store, folders)):
            return {url: stat for url, stat in files.items() if url not in hidden}


def files_in(store: Store, folder: str, *, recursive: bool = False) -> dict[str, Stat]:
    return listing(store, lambda: store.list(folder, recursive=recursive), is_whole=True)


def tars_in(store: Store, folder: str) -> tuple[list[str], dict[str, Stat]]:
    """The folder's tars or, if it has none, its subfolders'; and all the files that were listed."""
    files = files_in(store, folder)
    if not any(map(is_tar_name, files)):
        files = files_in(store, folder, recursive=True)
    root = folder.rstrip("/")
    visible = [url for url in files if not re.search(r"/(\.|__MACOSX/)", url.removeprefix(root))]
    return list(filter(is_tar_name, visible)), files


def refuse_unpublished(store: Store, shards: list[str]) -> None:
    """For shards that were named one by one, of which none may be left out."""
    if hidden := _hidden(store, _moments(store, _written_folders(shards)), shards):
        raise DataError(
            f"{urls.redact(min(hidden))} is no part of its dataset: it belongs to an unfinished "
            "write, or has just been replaced. Open its folder instead."
        )


def refuse_unfinished(store: Store, folder: str) -> None:
    """For a folder in which nothing was found to open."""
    if _journal_in(store, folder) is not None and not Folder(store, folder).manifest():
        raise _unfinished(folder)


def read_file(store: Store, folder: str, name: str) -> bytes:
    """A file that is stored with a dataset. Just after a swap, it may not be in its place yet."""
    place = Folder(store, folder)
    for write in journal.parse(place, _journal_in(store, folder)):
        if write.swap and name in write.swap.staged and write.swap.has_happened(place):
            with suppress(NotFoundError):
                return store.read(place.url_of(journal.staged_name(name)))
    return store.read(place.url_of(name))


def _written_folders(files: Iterable[str]) -> set[str]:
    """Where a writer of ours may have made some of these files."""
    named = (url for url in files if url.endswith(".tar") and not urls.is_pipe(url))
    return {urls.parent(url) for url in named if shard_names.parse(urls.basename(url))}


def _hidden(store: Store, moments: dict[str, _Moment], files: Collection[str]) -> set[str]:
    hidden = set()
    for url, moment in moments.items():
        folder = Folder(store, url)
        named = {urls.basename(file): file for file in files if urls.parent(file) == url}
        answers = folder.each(functools.partial(moment.hides, folder), named)
        hidden |= {named[name] for name, is_hidden in answers.items() if is_hidden}
    return hidden


def _moments(store: Store, folders: Iterable[str]) -> dict[str, _Moment]:
    folders = list(folders)
    found = map_threads(lambda folder: _moment(Folder(store, folder)), folders)
    return {folder: moment for folder, moment in zip(folders, found, strict=True) if moment}


def _moment(folder: Folder) -> _Moment | None:
    if (data := _journal_in(folder.store, folder.url)) is None:
        return None
    if upgrade.is_journal_1(data) and not folder.manifest():
        raise _unfinished(folder.url)
    moment = _Moment([], {}, journal.published_files(folder))
    for write in journal.parse(folder, data):
        if write.swap and write.swap.has_happened(folder):
            moment.replaced.update(write.swap.replaced)
        else:
            moment.unpublished.append(write)
    return moment


def _journal_in(store: Store, folder: str) -> bytes | None:
    with unless_refused():
        data = store.read(urls.join(folder, UNFINISHED_NAME), limit=_MOST_JOURNAL_BYTES)
        is_page = urls.is_http(folder) and not is_sealed(data)  # some sites have one for any URL
        return None if is_page else data
    return None


def _unfinished(folder: str) -> DataError:
    return DataError(
        f"{urls.redact(folder)} is unfinished: its writer is still at work or was stopped. "
        f"Run the same writing again to finish it ({UNFINISHED_NAME} marks it)."
    )
