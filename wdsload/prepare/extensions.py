"""Where the files of one role differ in extension, naming one extension means them all.

So "jpg" takes the PNGs among the photos, but never a PNG mask that is stored beside its photo.
"""

import re
from dataclasses import replace

from wdsload.dataset import stored_facts
from wdsload.dataset.dataset import Dataset
from wdsload.errors import UsageError
from wdsload.format.media_headers import MIXED_LISTS, field_role, field_type
from wdsload.spec.definition import Branch
from wdsload.spec.stages import Decode, Slot, slots_of

_NUMBERED = re.compile(r"(^|\.)\d+\.$")


def with_other_extensions(branch: Branch, stage: Decode) -> Decode:
    if not stage.slots or (dataset := stored_facts.listed(branch.dataset)) is None:
        return stage
    named = {field for slot in slots_of([stage], branch.fields) for field in slot.fields}
    spare = [field for field in dataset.fields if field not in named and field_role(field)]
    return replace(stage, slots=tuple(_widened(slot, spare, dataset) for slot in stage.slots))


def _widened(slot: Slot, spare: list[str], dataset: Dataset) -> Slot:
    own = [field for field in dataset.fields if _takes(slot, field)] if spare else []
    types = {field_role(field): field_type(field) for field in own}
    # A user's function may know one format only.
    reads_any = slot.decoder is None or "wdsload." in str(getattr(slot.decoder, "__module__", ""))
    added, twins, counts = [], {}, dataset.field_counts
    for field in (field for field in spare if field_role(field) in types):
        role, stem = field_role(field), field.removesuffix(field_type(field))
        if not _takes(slot, twin := stem + types[role]):
            continue
        total = sum(counts[f] for f in counts if (f, field_role(f)) == (stem + field_type(f), role))
        is_one_each = total == dataset.count and total > counts[field]
        if reads_any and (is_one_each or dataset.metadata.get(MIXED_LISTS)):
            added.append(field)
        elif _NUMBERED.search(stem):
            twins[field] = twin
    is_strict = any("*" in each and not each.endswith("?") for each in slot.fields)
    if twins and is_strict and not _are_pairs(twins, dataset):
        wanted = ";".join(slot.fields)
        whole = ";".join([wanted, *sorted({f"*.{field_type(field)}" for field in twins})])
        lenient = ";".join(each + "?" * ("*" in each and each[-1] != "?") for each in slot.fields)
        raise UsageError(
            f"decode({slot.name}={wanted!r}) would leave files such as {next(iter(twins))} out of "
            f"the lists of {dataset.name}. To take them too, write {whole!r}. To leave them out, "
            f"write {lenient!r}."
        )
    return slot._replace(fields=(*slot.fields, *added))


def _are_pairs(twins: dict[str, str], dataset: Dataset) -> bool:
    """Whether the files lie beside their twins, as masks do, and not in their place."""
    counts = dataset.field_counts
    are_as_many = all(counts[field] == counts.get(twin) for field, twin in twins.items())
    return are_as_many and any(2 * counts[field] > dataset.count for field in twins)


def _takes(slot: Slot, field: str) -> bool:
    return any(field in each.fields for each in slot.among([field]))
