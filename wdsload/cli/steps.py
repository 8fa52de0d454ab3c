"""One step of a run, for `wdsload preview --step`."""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from wdsload.cli import pipelines
from wdsload.cli.terminal import printable, say
from wdsload.errors import Error, StateError, UsageError
from wdsload.pack.flags import at_least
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
    for rank in range(world) if args.rank is None else [args.rank]:
        with batches.load(workers=0, rank=rank, world_size=world) as loader:
            if state is not None:
                loader.load_state_dict(state)
            rows = pipelines.rows_of(loader.batch_at(args.step))
            is_packed = any(branch.merging for branch in batches._definition.branches)
            entries = zip(rows, _entries(loader, args.step), strict=False)
            for number, (row, members) in enumerate(entries):
                place = f"rank {rank}, pack {number}" if is_packed else f"rank {rank}"
                for member in members:
                    named = f"{place}: {member.shard}, sample {member.key!r}"
                    say(printable(named + _remark(member, row)))
                if shown := [member for member in members if not _remark(member, row)]:
                    shards = ", ".join(dict.fromkeys(member.shard for member in shown))
                    marks = {"__key__": ", ".join(member.key for member in shown)}
                    yield {**row, **marks, "__shard__": shards}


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
