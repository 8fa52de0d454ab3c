"""What a folder holds without a manifest, and a new manifest would hide."""

import re

from wdsload.errors import UsageError
from wdsload.format.checked_json import read_if_there
from wdsload.format.file_names import SELECTION_NAME, is_tar_name
from wdsload.storage import Stat, Store, urls
from wdsload.write import published


def tars_in(store: Store, folder: str) -> tuple[list[str], dict[str, Stat]]:
    """The folder's tars or, if it has none, its subfolders'; and all the files that were listed."""
    files = published.listing(store, lambda: store.list(folder), is_whole=True)
    if not any(map(is_tar_name, files)):
        files = published.listing(store, lambda: store.list(folder, recursive=True), is_whole=True)
    root = folder.rstrip("/")
    visible = [url for url in files if not re.search(r"/(\.|__MACOSX/)", url.removeprefix(root))]
    return list(filter(is_tar_name, visible)), files


def refuse_hiding_selection(store: Store, folder: str) -> None:
    document = read_if_there(store, urls.join(folder, SELECTION_NAME))
    if b'"selection_version"' in (document or b""):  # another program may use that name
        raise UsageError(
            f"{urls.redact(folder)} holds a saved selection, which shards would hide. Write them "
            "to another folder."
        )
