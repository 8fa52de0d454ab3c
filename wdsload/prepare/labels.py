"""Refuse labels that would reach one value from datasets which number their classes differently."""

from collections import defaultdict
from typing import Any

from wdsload.dataset import class_lists, stored_facts
from wdsload.errors import UsageError
from wdsload.format.media_headers import MULTI_HOT_FIELD
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, Attach, Decode, Stage, is_own_code

COCO_TARGET = "target"
_FIELDS = {"cls", MULTI_HOT_FIELD}
_COCO_WAY_OUT = "Pack them with the same categories, or renumber each one's labels in a map."


def check_numbering(definition: Definition) -> None:
    """For a finished pipeline, since any later stage may still renumber."""
    lists: dict[str, dict[str, list[Any]]] = defaultdict(dict)  # by value, then by dataset
    for branch in definition.branches:
        dataset = branch.dataset
        if not dataset.may_mix_classes:
            continue
        for name in filter(definition.delivers, _stored_labels(definition.stages_of(branch))):
            lists[name] |= class_lists.lists_of(dataset.name, stored_facts.metadata(dataset))
    for name, own in lists.items():
        if len(own) > 1 and (clash := class_lists.find_clash(own)):
            raise UsageError(
                f"{name!r} has labels of datasets that number their classes differently: {clash}. "
                f"{_COCO_WAY_OUT if name == COCO_TARGET else _way_out(name)}"
            )


def _way_out(name: str) -> str:
    return (
        "Open and decode each by itself, and before mix or blend give it the numbers of one list "
        f"of names: part.transform({name!r}, lambda n, own=part.metadata['classes']: "
        "names.index(own[n])). For multi-hot labels, move the columns "
        "in the same way. To keep the stored numbers, as for a head for each dataset, add "
        f"transform({name!r}, int, threads=True)."
    )


def _stored_labels(stages: list[Stage]) -> set[str]:
    """The values that hold the stored numbers to the end. Code that sees one may renumber it."""
    names: set[str] = set()
    for stage in stages:
        if isinstance(stage, Decode):
            slots = (slot for slot in stage.slots if slot.decoder is None)
            names |= {s.name for s in slots if _FIELDS & {f.removesuffix("?") for f in s.fields}}
            names |= set() if stage.slots else {"cls"}
        elif isinstance(stage, Attach):
            names |= {n for n, c in zip(stage.names, stage.columns, strict=True) if c == "cls"}
        elif isinstance(stage, Apply) and stage.names is None:
            names = set(getattr(stage.fn, "stored_labels", ()))  # a recipe's own map says so
        elif isinstance(stage, Apply) and (is_own_code(stage.fn) or len(stage.names or ()) == 1):
            names -= set(stage.names or ())
    return names
