"""Where the files of one role differ in extension, naming one extension means them all.

So "jpg" takes the PNGs among the photos, but never a PNG mask that is stored beside its photo.
"""

import logging
import re
from dataclasses import replace

from wdsload.dataset import stored_facts
from wdsload.dataset.dataset import Dataset
from wdsload.format.media_headers import MIXED_LISTS, field_role, field_type
from wdsload.spec.definition import Branch
from wdsload.spec.stages import Decode, Slot, slots_of

log = logging.getLogger("wdsload")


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
    added, doubtful = [], []
    for field in (field for field in spare if field_role(field) in types):
        role, stem = field_role(field), field.removesuffix(field_type(field))
        if not _takes(slot, twin := stem + types[role]):
            continue
        counts = dataset.field_counts
        total = sum(counts[f] for f in counts if (f, field_role(f)) == (stem + field_type(f), role))
        is_one_each = total == dataset.count and total > counts[field]
        if reads_any and (is_one_each or dataset.metadata.get(MIXED_LISTS)):
            added.append(field)
        elif re.search(r"(^|\.)\d+\.$", stem) and counts.get(twin) != counts[field]:
            doubtful.append(field)
    if doubtful and any("*" in each and not each.endswith("?") for each in slot.fields):
        wanted = ";".join(slot.fields)
        log.warning(
            "decode(%s=%r) leaves out %s. To take such files too, write %r. If that is meant, "
            "write %r.",
            *(slot.name, wanted, doubtful[0], f"{wanted};*.{field_type(doubtful[0])}"),
            wanted + "?",
        )
    return slot._replace(fields=(*slot.fields, *added))


def _takes(slot: Slot, field: str) -> bool:
    return any(field in each.fields for each in slot.among([field]))
