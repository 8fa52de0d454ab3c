"""One step of a run, for `wdsload preview --step`."""

import argparse
import json
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.cli import pipelines
from wdsload.cli.terminal import printable, say
from wdsload.errors import Error, StateError, UsageError
from wdsload.format.state import position_in
from wdsload.pack.flags import at_least
from wdsload.plan.blend.position import BlendPosition
from wdsload.plan.position import Position
from wdsload.read.exclusions import excluding
from wdsload.storage import Store

if TYPE_CHECKING:  # they import torch
    from wdsload.loader import Loader
    from wdsload.pipeline import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", type=at_least(0), metavar="N", help="show the batch that a run has at this step")
    add("--world-size", type=at_least(1), metavar="N", help="the ranks of that run; default: 1")
    add("--rank", type=at_least(0), metavar="N", help="show only this one")
    add("--state", metavar="FILE", help="a loader's state from that run, as JSON")
    add("--exclude", metavar="FILE", help="the samples that the run excludes, as a JSON list")


def is_chosen(args: argparse.Namespace) -> bool:
    if args.step is None and {args.world_size, args.rank, args.state, args.exclude} != {None}:
        raise UsageError(
            "--world-size, --rank, --state and --exclude go with --step, which is not given."
        )
    return args.step is not None


def samples(pipeline: "Pipeline", args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The step's entries in rank order, each with its `__shard__`. Every sample is printed."""
    batches, world = pipelines.batched(pipeline, args.count), args.world_size or 1
    state = _read_json(args, args.state, StateError, "loader.state_dict()")
    keys = _read_json(args, args.exclude, UsageError, "the list of keys")
    batches = type(batches)(excluding([batches._definition], keys)[0])  # once for all ranks
    ranks = range(world) if args.rank is None else [args.rank]
    for rank in ranks:
        with batches.load(workers=0, rank=rank, world_size=world) as loader:
            if state is not None:
                loader.load_state_dict(state)
                if rank == ranks[0]:
                    _compare_sizes(loader, state, args)
            rows = pipelines.rows_of(loader.batch_at(args.step))
            is_packed = any(branch.merging for branch in batches._definition.branches)
            entries = zip(rows, _entries(loader, args.step), strict=False)
            for number, (row, members) in enumerate(entries):
                place = f"rank {rank}, pack {number}" if is_packed else f"rank {rank}"
                for member in members:
                    named = f"{place}: {member.shard}, sample {member.key!r}"
                    say(printable(named + _remark(member, row)))
                if (substitute := _substitute(members, row)) is not None:
                    say(printable(f"{place}: sample {substitute!r} (the substitute)"))
                    yield row
                elif shown := [member for member in members if not _remark(member, row)]:
                    shards = ", ".join(dict.fromkeys(member.shard for member in shown))
                    marks = {"__key__": ", ".join(member.key for member in shown)}
                    yield {**row, **marks, "__shard__": shards}


def _compare_sizes(loader: "Loader", state: Any, args: argparse.Namespace) -> None:
    """A state resumes at any size, but its steps are then others. So the size must be meant."""
    start, sizes = loader._feed.start, loader._feed.share.sizes
    saved = _last_sizes(position_in(state, start, sizes, loader._length))
    own = _last_sizes(start) or sizes
    if not saved or saved == own:
        return
    theirs, ours = (", ".join(map(str, dict.fromkeys(each))) for each in (saved, own))
    problem = f"{args.state} was saved at a global batch size of {theirs}, but this one is {ours}."
    if args.world_size is None:
        raise UsageError(
            f"{problem} Give --world-size, the ranks that the run had at that step, and "
            "--count for a pipeline without a batch size."
        )
    logging.getLogger("wdsload").warning("%s This is the run as if resumed at that size.", problem)


def _last_sizes(position: Position) -> tuple[int, ...]:
    """The global batch sizes that led there. Empty if the position does not tell."""
    if isinstance(position, BlendPosition):
        drawn = (source for source in position.setting.sources if source.share)
        return tuple(sorted({pool.size for source in drawn for pool in source.pools}))
    if position.history:
        return position.history[-1].sizes
    return position.origin.sizes if position.origin else ()


class _PlannedSample(NamedTuple):
    shard: str
    key: str
    is_excluded: bool


def _entries(loader: "Loader", step: int) -> list[list[_PlannedSample]]:
    """The samples of each row of the step's batch: one, or those of a pack."""
    supply = loader._pick(step)
    entries: list[list[_PlannedSample]] = []
    for planned, _ in supply.windows():
        for row, (key, info) in enumerate(zip(planned.key_list(), planned.info, strict=True)):
            if not info["continues"]:
                entries.append([])
            entries[-1].append(
                _PlannedSample(supply.shard_name(planned, row), key, info["excluded"])
            )
    return entries


def _substitute(members: list[_PlannedSample], row: dict[str, Any]) -> str | None:
    """The key of the sample that the model got in their place, if it got one."""
    is_planned = any(member.key == row.get("__key__") for member in members)
    return None if is_planned or row.get("__valid__", True) else row.get("__key__")


def _remark(member: _PlannedSample, row: dict[str, Any]) -> str:
    """Why the model did not see it, if it did not."""
    if member.is_excluded:
        return " (excluded)"
    if not row.get("__valid__", True):
        return " (padding, or bad and replaced)"
    return "" if member.key in row.get("__keys__", [member.key]) else " (bad, and left out)"


def _read_json(args: argparse.Namespace, url: str | None, refusal: type[Error], what: str) -> Any:
    try:
        return None if url is None else json.loads(Store(args.storage_options).read(url))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise refusal(f"{url} is not JSON ({error}). Write {what} with json.dump.") from error
