"""Open a dataset from its manifest."""

from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.shards import manifest
from wdsload.shards.dataset import Dataset, Part
from wdsload.storage import Store
from wdsload.storage.urls import Urls, expand, join, redact


def _find(urls: Urls, store: Store) -> manifest.Manifest:
    folder = expand(urls)[0]
    found, _ = manifest.find(store, folder)
    if found:
        return found
    if manifest.exists(store, join(folder, manifest.UNFINISHED_NAME)):
        raise DataError(f"{redact(folder)} is unfinished. Run the packing again.")
    raise NotFoundError(f"{redact(folder)} has no manifest.")


def split_names(urls: Urls, store: Store) -> list[str]:
    return _find(urls, store).split_names


def open_dataset(
    urls: Urls, *, split: str | None = None, store: Store, on_error: str = "raise"
) -> Dataset:
    found = _find(urls, store)
    split = split or manifest.default_split(found.split_names)
    if split is None or split not in found.split_names:
        raise UsageError(f"{redact(found.folder)} has the splits {found.split_names}. Choose one.")
    parts = [Part(found.folder, found.split(split))]
    return Dataset(
        redact(found.folder),
        parts,
        store,
        split=split,
        splits=found.split_names,
        metadata=found.metadata,
    )
