"""`together`: neighbouring rows of a batch form groups."""

from collections.abc import Callable
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.groups.members import AnyGroups, CopyGroups, Groups, ValueGroups
from wdsload.plan.selection import Picked, Repeated
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition, Merging
from wdsload.spec.stages import describe

_LARGEST = 2**20


def grouped(
    definition: Definition, size: int, by: str | None, merge: Callable[..., Any] | None
) -> Definition:
    from wdsload.common.concatenation import Concatenation

    check_order("together", definition)
    size = arguments.whole("The size of together", size, 1, _LARGEST)
    shown, branches, selection = str(size), definition.branches, definition.selection
    shown += "" if by is None else f", by={by!r}"
    if merge is not None:
        arguments.function("merge", merge)
        if isinstance(merge, Concatenation):
            raise UsageError(
                "concatenate pads a pack to its limit, which a group lacks, and would count the "
                "samples that only fill a group up. Use pack_sequences(column, limit, merge=...)."
            )
        shown += f", merge={describe(merge)}"
        branches = tuple(each._replace(merging=Merging(merge, is_group=True)) for each in branches)
    groups: Groups
    if by is None:
        groups = AnyGroups(selection.count, size, merge is not None)
    elif by == "index" and isinstance(selection, Repeated) and selection.copies == size:
        groups = CopyGroups(selection.count, size, merge is not None)
    else:
        groups = _by_value(definition, size, by, merge is not None)
        if selection.moves:  # the values are those of epoch 0
            selection = Picked(selection, range(selection.count))
    call = f"together({shown})"
    return definition.after(call, branches=branches, selection=selection, groups=groups)


def _by_value(definition: Definition, size: int, by: str, is_merged: bool) -> ValueGroups:
    from wdsload.columns.catalog import entry_column

    selection = definition.selection
    if thinning := selection.thinning:
        raise UsageError(
            f"together(by=) would fix the samples of epoch 0, but {thinning.method} takes only "
            f"some of them each epoch, so the rest would never come. Pass size={thinning.size} to "
            f"{thinning.method}, which then takes them all."
        )
    if by == "index" and selection.branches > 1:
        raise UsageError(
            "Each part of a mix counts its index from 0, so by='index' would group strangers. "
            "Use by='key', or another column that tells the samples apart."
        )
    check_listable("together", selection)
    owners, _ = entry_column(definition, by).classes("together")
    return ValueGroups(owners, size, is_merged)
