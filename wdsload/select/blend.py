"""`blend`: an endless draw from named sources."""

from collections.abc import Mapping, Sequence
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Mixed, Selection
from wdsload.select.mix import check_tokens_pad_alike
from wdsload.select.shuffle import NO_STICKY_BLEND
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition, Shuffle, WeightedSource


def blended(sources: Mapping[str, Definition], weights: Any, seed: int) -> Definition:
    """The sources are laid out by name, so the order of the dicts does not matter."""
    for source in sources.values():
        check_order("blend", source)
        if source.shuffle and source.shuffle.is_sticky:
            raise UsageError(NO_STICKY_BLEND)
    seed = arguments.whole("seed", seed)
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
    blend, branches = [], []
    for name, source in sorted(sources.items()):
        if shares[name] and not source.selection.count:
            raise UsageError(f"Source {name!r} of the blend is empty, so its weight cannot be met.")
        run = source.shuffle.run if source.shuffle else None
        blend.append(
            WeightedSource(name, shares[name] / total, source.selection, run, source.packs)
        )
        branches += [branch._replace(source=name) for branch in source.branches]
    check_tokens_pad_alike(branches)
    whole = Definition(tuple(branches), end_to_end(blend), Shuffle(seed, None), blend=tuple(blend))
    lines = (f"{name!r}: {'.'.join(source.calls)}" for name, source in sources.items())
    inner = ",\n".join(lines).replace("\n", "\n    ")
    return whole.after(f"blend({{\n    {inner}}}, {dict(weights)}, seed={seed})")


def end_to_end(sources: Sequence[WeightedSource]) -> Selection:
    selections = [source.selection for source in sources]
    return Mixed(selections, [each.count for each in selections])
