"""`pack_sequences`: make each entry a pack of stored neighbours."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from wdsload.columns.catalog import entry_column
from wdsload.columns.entries import quoted
from wdsload.common import arguments
from wdsload.errors import DataError, UsageError
from wdsload.plan.packs import Packs
from wdsload.plan.selection import Picked, Selection
from wdsload.select.blend import end_to_end
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition, Merging
from wdsload.spec.stages import describe


def packed(
    definition: Definition, column: str, limit: Any, merge: Callable[..., Any] | None
) -> Definition:
    """Each source of a blend is packed by itself."""
    check_order("pack_sequences", definition)
    if not 0 < arguments.share("The limit of pack_sequences", limit) < 2**53:
        raise UsageError(f"The limit of pack_sequences must be more than 0, not {limit!r}.")
    if merge is not None:
        arguments.function("merge", merge)
    check_listable("pack_sequences", definition.selection)
    values = entry_column(definition, column)
    lengths = np.ascontiguousarray(values.numbers("a length"))
    if len(over := np.flatnonzero(lengths > float(limit))):
        first = int(over[0])
        place, (shard, key) = values.place(first), values.sample(first)
        raise DataError(
            f"{place if repr(key) in place else f'{place}, for sample {key!r}'}: {column!r} is "
            f"{lengths[first]:,.10g}, more than a pack's limit of {limit}. Raise the limit, or "
            f"drop such samples ({len(over):,} in all) first, with "
            f"where({f'{quoted(column)} <= {limit}'!r}).",
            shard=shard,
            key=key,
        )
    branches = tuple(branch._replace(merging=Merging(merge)) for branch in definition.branches)
    shown = f"{column!r}, {limit}" + ("" if merge is None else f", merge={describe(merge)}")
    definition = definition.after(f"pack_sequences({shown})", branches=branches)
    if not definition.blend:
        selection, packs = _frozen(definition.selection), Packs(lengths, float(limit))
        return replace(definition, selection=selection, packs=packs)
    stops = np.cumsum([part.selection.count for part in definition.blend])
    pairs = zip(definition.blend, np.split(lengths, stops[:-1]), strict=True)
    blend = tuple(
        part._replace(selection=_frozen(part.selection), packs=Packs(own, float(limit)))
        for part, own in pairs
    )
    return replace(definition, selection=end_to_end(blend), blend=blend)


def _frozen(selection: Selection) -> Selection:
    """Packs are made once, so their entries must stand for the same samples in every epoch."""
    return Picked(selection, range(selection.count)) if selection.moves else selection
