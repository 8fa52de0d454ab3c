"""`mix`: one epoch that several pipelines share by weight."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.selection import Mixed, Selection, apportion
from wdsload.select.counts import MAX_ENTRIES
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Branch, Definition
from wdsload.spec.stages import Padding, Tokenize


def mixed(
    parts: Sequence[Definition], weights: Iterable[Any] | None, size: int | None
) -> Definition:
    for part in parts:
        check_order("mix", part)
    selection = _shared([part.selection for part in parts], weights, size)
    shuffle = next((part.shuffle for part in parts if part.shuffle), None)
    if shuffle and any(part.shuffle and part.shuffle.is_sticky for part in parts):
        shuffle = shuffle._replace(is_sticky=True)
    branches = tuple(branch for part in parts for branch in part.branches)
    check_tokens_pad_alike(branches)
    inner = ",\n".join(".".join(part.calls) for part in parts).replace("\n", "\n    ")
    return Definition(branches, selection, shuffle).after(f"mix([\n    {inner}])")


def _shared(
    parts: Sequence[Selection], weights: Iterable[Any] | None, size: int | None
) -> Selection:
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable | None):
        raise UsageError(f"The weights of mix must be a list of numbers, not {weights!r}.")
    lengths = [part.count for part in parts]
    total = sum(lengths) if size is None else arguments.whole("size", size, 0, MAX_ENTRIES)
    if total > MAX_ENTRIES:
        raise UsageError("This mix would have more than 2**62 samples. Give it a smaller size.")
    if weights is None and size is None:
        return Mixed(parts, lengths)
    shares = [
        arguments.share("A weight", each) for each in (lengths if weights is None else weights)
    ]
    if len(shares) != len(parts) or not (whole := sum(shares)):
        raise UsageError(
            f"mix was given {len(parts)} pipelines and {len(shares)} weights. It needs one weight "
            "for each, not all of them 0."
        )
    for number, (length, weight) in enumerate(zip(lengths, shares, strict=True)):
        if weight and not length:
            raise UsageError(f"Pipeline {number} of the mix is empty, so its weight cannot be met.")
    counts = apportion(total, shares)
    pairs = zip(lengths, shares, strict=True)
    full_size = max(math.ceil(length * whole / share) for length, share in pairs if share)
    for number, (count, weight) in enumerate(zip(counts, shares, strict=True)):
        if weight and total and not count:
            raise UsageError(
                f"Pipeline {number} of the mix gets none of its {total:,} entries, so it would "
                "never come. Give it more weight, or pass "
                f"size={math.ceil(whole / weight)} or more."
            )
    return Mixed(parts, counts, full_size)


def check_tokens_pad_alike(branches: Sequence[Branch]) -> None:
    paddings: dict[str, Padding] = {}
    for stage in (stage for branch in branches for stage in branch.stages):
        for name, own in stage.paddings.items() if isinstance(stage, Tokenize) else ():
            if (first := paddings.setdefault(name, own)).value != own.value:
                how = f"with different ids ({first.value} and {own.value})"
            elif first.is_left != own.is_left:
                how = "on different sides"
            else:
                continue
            raise UsageError(
                f"The parts of this mix pad {name!r} {how}. Use one tokenizer, or give each its "
                "own name with into=."
            )
