"""What the ranks of a job must have in common, as plain data for `job.agreement`."""

import math

from wdsload.job.agreement import Facts
from wdsload.plan.position import Position
from wdsload.read.exclusions import describe_excluded
from wdsload.read.feed import Feed


def loader_facts(feed: Feed) -> Facts:
    definition, sizes, start = feed.definition, feed.share.sizes, feed.start
    return {
        "data and selection": f"{definition.selection.count:,} samples ({start.fingerprint})",
        "the blend": {source.name: str(source.share) for source in definition.blend},
        "shuffle": _shuffle(start),
        "global batch size": _sizes(sizes),
        "drop_last": definition.drop_last,
        "exclude": describe_excluded(definition),
    }


def pass_facts(feed: Feed, start: Position, wanted: int | None) -> tuple[Facts, bool]:
    """Those of a pass of `wanted` steps, and whether it reaches the end of its epoch."""
    is_whole = wanted is None or wanted >= (feed.steps_left(start) or math.inf)
    return _position_facts(start, wanted), is_whole


def _position_facts(start: Position, wanted: int | None) -> Facts:
    if start.order == "blend":
        place = f"step {start.step:,} ({start.fingerprint})"
        return {"position": place, "the length of the loop": wanted or "endless"}
    steps = (f"{steps} steps of {_sizes(sizes)}" for sizes, steps in start.history)
    return {
        "shuffle": _shuffle(start),
        "epoch": None if start.seed is None else start.epoch,  # stored order has no epochs
        "position": f"after {' and '.join(steps)}" if start.history else "the epoch's start",
        "the length of the loop": "an epoch" if wanted is None else f"{wanted} steps",
    }


def _shuffle(position: Position) -> str:
    order = f", {position.order}" if position.is_permuted or position.is_sticky else ""
    return "off" if position.seed is None else f"(seed={position.seed}, run={position.run}{order})"


def _sizes(sizes: tuple[int, ...]) -> str:
    return "/".join(map(str, sizes))
