"""Compare the `classes` of datasets, which give their labels a meaning."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from wdsload.format.manifest import Manifest
from wdsload.storage.urls import redact

BY_DATASET = "classes_by_dataset"  # in place of "classes", where the datasets of an open clash
UNUSED = "N/A"  # the name of a number that is no class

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


def reconciled(manifests: Sequence[Manifest]) -> list[dict[str, Any]]:
    """Each one's metadata, with the classes of all in place of its own."""
    lists: dict[str, list[Any]] = {}
    for each in manifests:
        lists |= lists_of(redact(each.folder), each.metadata)
    if len(lists) < 2:
        return [each.metadata for each in manifests]
    if find_clash(lists):
        common: dict[str, Any] = {BY_DATASET: lists}
    else:
        rows = itertools.zip_longest(*lists.values(), fillvalue=UNUSED)
        common = {"classes": [next((n for n in names if n != UNUSED), UNUSED) for names in rows]}
    return [
        {k: v for k, v in each.metadata.items() if k != "classes"} | common for each in manifests
    ]
