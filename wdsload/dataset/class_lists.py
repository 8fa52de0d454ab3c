"""Join the metadata of datasets, and compare their `classes`, which give labels a meaning."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from wdsload.format.manifest import Manifest
from wdsload.storage.urls import redact

log = logging.getLogger("wdsload")

BY_DATASET = "classes_by_dataset"  # in place of "classes", where the datasets of an open clash
UNUSED = "N/A"  # the name of a number that is no class

_KEYS = "classes", BY_DATASET

ClassLists = Mapping[str, list[Any]]  # by dataset


def lists_of(name: str, metadata: Mapping[str, Any]) -> ClassLists:
    if isinstance(classes := metadata.get("classes"), list):
        return {name: classes}
    return lists if isinstance(lists := metadata.get(BY_DATASET), dict) else {}


def find_clash(lists: ClassLists) -> str | None:
    """A number that stands for two classes, or a class that has two numbers."""
    names: dict[int, tuple[Any, str]] = {}
    numbers: dict[str, tuple[int, str]] = {}
    for dataset, classes in lists.items():
        used = {number: name for number, name in enumerate(classes) if name != UNUSED}
        for number, name in used.items():
            if (known := names.setdefault(number, (name, dataset)))[0] != name:
                return f"class {number} is {known[0]!r} in {known[1]}, but {name!r} in {dataset}"
            first, place = numbers.setdefault(repr(name), (number, dataset))
            # One list may have a name twice, as ImageNet's has "crane".
            if used.get(first) != name:
                return f"{name!r} is class {first} in {place}, but {number} in {dataset}"
    return None


def reconciled(metadata: dict[str, Any], manifests: Sequence[Manifest]) -> dict[str, Any]:
    """`metadata`, with the classes of all these manifests in place of its own."""
    lists: dict[str, list[Any]] = {}
    for each in manifests:
        lists |= lists_of(redact(each.folder), each.metadata)
    if len(lists) < 2:
        return metadata
    rest = {key: value for key, value in metadata.items() if key not in _KEYS}
    if find_clash(lists):
        return rest | {BY_DATASET: lists}
    rows = itertools.zip_longest(*lists.values(), fillvalue=UNUSED)
    return rest | {"classes": [next((n for n in names if n != UNUSED), UNUSED) for names in rows]}


def common_metadata(name: str, manifests: Sequence[Manifest]) -> dict[str, Any]:
    """What the manifests agree on, with the classes of all."""
    classes = reconciled({}, manifests)
    first, *others = [each.metadata for each in manifests] or [{}]
    own = {key: value for key, value in first.items() if not (classes and key in _KEYS)}
    if differing := [key for key in own if any(other.get(key) != own[key] for other in others)]:
        log.warning(
            "The datasets in %s disagree on the metadata %s; it is left out.", name, differing
        )
    return {key: value for key, value in own.items() if key not in differing} | classes
