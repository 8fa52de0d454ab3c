"""Refuse a write that would hide, double or relabel what its folder holds."""

from contextlib import suppress
from typing import Any

from wdsload.errors import DataError, UsageError
from wdsload.format.file_names import SELECTION_NAME, is_numbered_tar, is_tar_name
from wdsload.format.manifest import Split
from wdsload.format.shard_list import is_plain_name
from wdsload.storage import Stat, urls
from wdsload.storage.refusals import unless_refused
from wdsload.write import published, shard_names
from wdsload.write.folder import Folder


def refuse_hiding_selection(folder: Folder) -> None:
    document = folder.read(SELECTION_NAME)
    if b'"selection_version"' in (document or b""):  # another program may use that name
        raise UsageError(
            f"{folder} holds a saved selection, which shards would hide. Write them to another "
            "folder."
        )


def refuse_hiding_tars(folder: Folder, split: str, *, append: bool, overwrite: bool) -> None:
    """Before a folder's first manifest, which hides the tars that it does not list."""
    hidden = _tar_names(folder, recursive=append)
    if overwrite:
        hidden -= shard_names.of_split(split, hidden).keys()
    if not append:
        hidden = {n for n in hidden if is_numbered_tar(n) or n.startswith(f"{split}.")}
        hidden = hidden or _tar_names(Folder(folder.store, folder.url_of(split)))
    if hidden:
        raise UsageError(
            f"{folder} has tars, such as {min(hidden)}, but no manifest, and a new manifest would "
            "hide them. Write to another folder. Or, to keep them in the dataset, first run "
            f"`wdsload index {folder}`."
        )


def refuse_leaving_tars(folder: Folder, split: str, old: Split) -> None:
    """An overwrite removes only the tars that are named as we name them."""
    names = {entry.name for entry in old.table.entries() if is_plain_name(entry.name)}
    if staying := names - shard_names.of_split(split, names).keys():
        raise UsageError(
            f"The split {split!r} of {folder} has another program's tars, such as {min(staying)}. "
            "They would stay beside the new shards, and a glob would take both. Write to another "
            "folder."
        )


def refuse_published_job(folder: Folder, split: str, old: Split, job: str | None) -> None:
    if job in old.jobs:
        raise UsageError(
            f"The job {job!r} has already published the split {split!r} of {folder}. A task that "
            "is tried again has nothing left to do. Give any other write a new job=."
        )


def renumbers(before: Any, after: Any) -> bool:
    """Whether one list of classes gives the numbers of another a new meaning."""
    return isinstance(before, list) and isinstance(after, list) and after[: len(before)] != before


def refuse_renumbering(folder: Folder, before: Any, after: Any) -> None:
    if renumbers(before, after):
        raise UsageError(
            f"The samples in {folder} are numbered by other classes than these, so their labels "
            'would change. Number yours by its metadata["classes"], adding any new class at the '
            "end, or write to another folder."
        )


def _tar_names(folder: Folder, *, recursive: bool = False) -> set[str]:
    files: dict[str, Stat] = {}
    with suppress(DataError), unless_refused():  # it is unfinished, missing, or may not be listed
        files = published.files_in(folder.store, folder.url, recursive=recursive)
    visible = (each for each in files if "/." not in each.removeprefix(folder.url))
    return set(filter(is_tar_name, map(urls.basename, visible)))
