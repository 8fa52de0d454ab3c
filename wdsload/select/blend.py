"""Make a blend's definition from the arguments of `blend`, and packs from `pack_sequences`'s."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsload.common import arguments
from wdsload.errors import DataError, UsageError
from wdsload.plan.packs import Packs
from wdsload.plan.selection import Mixed, Picked, Selection
from wdsload.prepare import naming
from wdsload.select import choosing
from wdsload.spec.definition import BlendPart, Branch, Definition, Merging, Shuffle
from wdsload.spec.stages import Stage

NO_LENGTH = "A blend is endless, so it has no length. Loop over loader.steps(total)."


def check_order(method: str, definition: Definition) -> None:
    """Refuse a call that cannot follow blend or pack_sequences."""
    if definition.blend and method not in ("decode", "attach", "bucket", "pack_sequences"):
        advice = "List all the sources in one blend" if method in ("mix", "blend") else None
        raise UsageError(
            f"{method} cannot follow blend, which is endless. "
            f"{advice or 'Call it on each source, before blend'}."
        )
    if method != "blend" and any(branch.merging for branch in definition.branches):
        advice = {
            "mix": "Mix first, or use blend, whose weights then count packs",
            "bucket": "Packs are nearly equal in length, so use batch",
            "pack_sequences": "Call it once for each source",
        }.get(method, "Call it before pack_sequences")
        raise UsageError(f"{method} works on samples, but these are packed already. {advice}.")


def with_stage(branch: Branch, stage: Stage) -> Branch:
    """A stage after pack_sequences works on packs."""
    if (merging := branch.merging) is None:
        return branch._replace(stages=naming.with_stage(branch.stages, stage))
    return branch._replace(merging=merging._replace(stages=(*merging.stages, stage)))


def blended(sources: Mapping[str, Definition], weights: Any, seed: int) -> Definition:
    """The sources are laid out by name, so the order of the dicts does not matter."""
    if not isinstance(weights, Mapping):
        raise UsageError(
            f"The weights of blend must be a dict with the names of its sources, such as "
            f"{dict.fromkeys(list(sources)[:2], 0.5)}, not {weights!r}."
        )
    for name in weights.keys() - sources.keys():
        hint = arguments.choices(str(name), sources)
        raise UsageError(f"blend has a weight for {name!r}, but no such source. {hint}")
    for name in sorted(sources.keys() - weights.keys()):
        raise UsageError(f"blend has no weight for {name!r}. Give it one; 0 leaves it out.")
    shares = {name: arguments.share(f"The weight of {name!r}", weights[name]) for name in sources}
    if not (total := sum(shares.values())):
        raise UsageError("blend needs a source whose weight is more than 0.")
    parts, branches = [], []
    for name, source in sorted(sources.items()):
        if shares[name] and not source.selection.count:
            raise UsageError(f"Source {name!r} of the blend is empty, so its weight cannot be met.")
        run = source.shuffle.run if source.shuffle else None
        parts.append(BlendPart(name, shares[name] / total, source.selection, run, source.packs))
        branches += [branch._replace(source=name) for branch in source.branches]
    naming.check_padding(branches)
    return Definition(tuple(branches), _joined(parts), Shuffle(seed, None), blend=tuple(parts))


def packed(
    definition: Definition, column: str, limit: Any, merge: Callable[..., Any] | None
) -> Definition:
    """Each source of a blend is packed by itself."""
    from wdsload.columns.entries import EntryColumn, quoted

    if not 0 < arguments.share("The limit of pack_sequences", limit) < 2**53:
        raise UsageError(f"The limit of pack_sequences must be more than 0, not {limit!r}.")
    if merge is not None:
        arguments.function("merge", merge)
    choosing.check_listable("pack_sequences", definition.selection)
    values = EntryColumn(definition, column)
    lengths = np.ascontiguousarray(values.numbers("a length"))
    if len(over := np.flatnonzero(lengths > float(limit))):
        first, (key,) = int(over[0]), EntryColumn(definition, "key").take(over[:1]).to_pylist()
        place = values.place(first)
        raise DataError(
            f"{place if repr(key) in place else f'{place}, for sample {key!r}'}: {column!r} is "
            f"{lengths[first]:,.10g}, more than a pack's limit of {limit}. Raise the limit, or "
            f"drop such samples ({len(over):,} in all) first, with "
            f"where({f'{quoted(column)} <= {limit}'!r})."
        )
    branches = tuple(branch._replace(merging=Merging(merge)) for branch in definition.branches)
    if not definition.blend:
        selection, packs = _frozen(definition.selection), Packs(lengths, float(limit))
        return replace(definition, branches=branches, selection=selection, packs=packs)
    stops = np.cumsum([part.selection.count for part in definition.blend])
    pairs = zip(definition.blend, np.split(lengths, stops[:-1]), strict=True)
    blend = tuple(
        part._replace(selection=_frozen(part.selection), packs=Packs(own, float(limit)))
        for part, own in pairs
    )
    return replace(definition, branches=branches, selection=_joined(blend), blend=blend)


def _frozen(selection: Selection) -> Selection:
    """Packs are made once, so their entries must stand for the same samples in every epoch."""
    return Picked(selection, range(selection.count)) if selection.moves else selection


def _joined(parts: Sequence[BlendPart]) -> Selection:
    return Mixed([part.selection for part in parts], [part.selection.count for part in parts])
