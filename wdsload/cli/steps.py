"""One step of a run, for `wdsload preview --step`."""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from wdsload.cli import pipelines
from wdsload.cli.terminal import printable, say
from wdsload.errors import StateError, UsageError
from wdsload.pack.flags import at_least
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


def is_chosen(args: argparse.Namespace) -> bool:
    if args.step is None and (args.world_size, args.rank, args.state) != (None, None, None):
        raise UsageError("--world-size, --rank and --state go with --step, which is not given.")
    return args.step is not None


def samples(pipeline: "Pipeline", args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The step's samples in rank order, each with its `__shard__`. They are also printed."""
    batches, world = pipelines.batched(pipeline, args.count), args.world_size or 1
    state = None if args.state is None else _read_state(args)
    for rank in range(world) if args.rank is None else [args.rank]:
        with batches.load(workers=0, rank=rank, world_size=world) as loader:
            if state is not None:
                loader.load_state_dict(state)
            rows = pipelines.rows_of(loader.batch_at(args.step))
            for row, (shard, key) in zip(rows, _places(loader, args.step), strict=False):
                remark = "" if row.get("__valid__", True) else " (padding, or bad and replaced)"
                say(printable(f"rank {rank}: {shard}, sample {key!r}{remark}"))
                if not remark:
                    yield {"__key__": key, **row, "__shard__": shard}


def _places(loader: "Loader", step: int) -> Iterator[tuple[str, str]]:
    supply = loader._pick(step)
    for planned, _ in supply.windows():
        for row, key in enumerate(planned.key_list()):
            if not planned.info["continues"][row]:  # a pack goes by its first sample
                yield supply.shard_name(planned, row), key


def _read_state(args: argparse.Namespace) -> dict[str, Any]:
    try:
        return json.loads(Store(args.storage_options).read(args.state))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise StateError(
            f"{args.state} is not JSON ({error}). Write loader.state_dict() with json.dump."
        ) from error
