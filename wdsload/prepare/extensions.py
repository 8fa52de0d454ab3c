"""Where the files of one role differ in extension, naming one extension means them all.

So "jpg" takes the PNGs among the photos, but never a PNG mask that is stored beside its photo.
"""

import re
from dataclasses import replace

from wdsload.dataset import stored_facts
from wdsload.dataset.dataset import Dataset
from wdsload.format.media_headers import MIXED_LISTS, field_role, field_type
from wdsload.spec.definition import Branch
from wdsload.spec.stages import Decode, Slot, slots_of
from wdsload.spec.whole_lists import check_lists


def with_other_extensions(branch: Branch, stage: Decode) -> Decode:
    if not stage.slots or (dataset := stored_facts.listed(branch.dataset)) is None:
        return stage
    named = {field for slot in slots_of([stage], branch.fields) for field in slot.fields}
    spare = [field for field in dataset.fields if field not in named and field_role(field)]
    stage = replace(stage, slots=tuple(_widened(slot, spare, dataset) for slot in stage.slots))
    if stage.has_pattern:
        check_lists(stage, dataset.field_counts, dataset.count, dataset.name)
    return stage


def _widened(slot: Slot, spare: list[str], dataset: Dataset) -> Slot:
    # A user's function may know one format only.
    if slot.decoder is not None and "wdsload." not in str(getattr(slot.decoder, "__module__", "")):
        return slot
    own = [*filter(slot.takes, dataset.fields)] if spare else []
    types = {field_role(field): field_type(field) for field in own}
    is_list = any("*" in each for each in slot.fields)
    added = []
    for field in (field for field in spare if field_role(field) in types):
        role, stem = field_role(field), field.removesuffix(field_type(field))
        if not slot.takes(stem + types[role]):
            continue
        counts = dataset.field_counts
        total = sum(counts[f] for f in counts if (f, field_role(f)) == (stem + field_type(f), role))
        is_one_each = total == dataset.count and total > counts[field]
        is_in_list = is_list and re.search(r"\d", stem)
        if dataset.metadata.get(MIXED_LISTS) or (is_one_each and not is_in_list):
            added.append(field)
    return slot._replace(fields=(*slot.fields, *added))
