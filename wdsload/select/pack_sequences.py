"""`pack_sequences`: make each entry a pack of stored neighbours."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from wdsload.columns.catalog import entry_column
from wdsload.columns.entries import EntryColumn, quoted
from wdsload.common import arguments
from wdsload.common.concatenation import Concatenation
from wdsload.errors import DataError, UsageError
from wdsload.plan.packs import MAX_LENGTH, CutPacks, Packs
from wdsload.plan.selection import Picked, Selection
from wdsload.select.blend import end_to_end
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition, Merging
from wdsload.spec.stages import describe


def packed(
    definition: Definition, column: str, limit: Any, merge: Callable[..., Any] | None, cut: bool
) -> Definition:
    """Each source of a blend is packed by itself."""
    check_order("pack_sequences", definition)
    if not 0 < arguments.share("The limit of pack_sequences", limit) < 2**53:
        raise UsageError(f"The limit of pack_sequences must be more than 0, not {limit!r}.")
    if merge is not None:
        arguments.function("merge", merge)
    counts_tokens = cut or isinstance(merge, Concatenation)
    if counts_tokens and (limit % 1 or limit > MAX_LENGTH):
        raise UsageError(f"A row of tokens needs a whole limit under 2**31, not {limit!r}.")
    check_listable("pack_sequences", definition.selection)
    values = entry_column(definition, column)
    lengths = np.ascontiguousarray(values.numbers("a length"))
    if counts_tokens and len(odd := np.flatnonzero((lengths % 1 > 0) | (lengths > MAX_LENGTH))):
        cause = "but a count of tokens is a whole number under 2**31. Count them with define."
        _refuse(values, lengths, odd[0], cause)
    is_whole = entry_column(definition, "width").numbers("a width") > 0 if cut else True
    if len(over := np.flatnonzero((lengths > float(limit)) & is_whole)):
        way_out = ", and a sample with images is never cut. Make them smaller, raise"
        if not cut:
            way_out = ". To spread long texts over several packs, pass cut=True. Or raise"
        cause = (
            f"more than a pack's limit of {limit}{way_out} the limit, or drop such samples "
            f"({len(over):,} in all) first, with "
            f"where({f'{quoted(column)} <= {limit}' + ' OR width = 0' * bool(cut)!r})."
        )
        _refuse(values, lengths, over[0], cause)

    def packs(own: slice) -> Packs:
        if isinstance(is_whole, bool):
            return Packs(lengths[own], float(limit))
        return CutPacks(lengths[own], int(limit), np.flatnonzero(is_whole[own]))

    merging = Merging(merge, column=column, limit=float(limit), cuts=bool(cut))
    branches = tuple(branch._replace(merging=merging) for branch in definition.branches)
    shown = f"{column!r}, {limit}" + ("" if merge is None else f", merge={describe(merge)}")
    shown += ", cut=True" if cut else ""
    definition = definition.after(f"pack_sequences({shown})", branches=branches)
    if not definition.blend:
        return replace(
            definition, selection=_frozen(definition.selection), packs=packs(slice(None))
        )
    bounds = itertools.pairwise(
        np.cumsum([0, *(source.selection.count for source in definition.blend)])
    )
    blend = tuple(
        source._replace(selection=_frozen(source.selection), packs=packs(slice(*own)))
        for source, own in zip(definition.blend, bounds, strict=True)
    )
    return replace(definition, selection=end_to_end(blend), blend=blend)


def _refuse(values: EntryColumn, lengths: np.ndarray, entry: int, cause: str) -> NoReturn:
    place, (shard, key) = values.place(int(entry)), values.sample(int(entry))
    raise DataError(
        f"{place if repr(key) in place else f'{place}, for sample {key!r}'}: {values.name!r} is "
        f"{lengths[entry]:,.10g}, {cause}",
        shard=shard,
        key=key,
    )


def _frozen(selection: Selection) -> Selection:
    """Packs are made once, so their entries must stand for the same samples in every epoch."""
    return Picked(selection, range(selection.count)) if selection.moves else selection
