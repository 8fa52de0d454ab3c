"""`wdsload index`: index other programs' tars once, for everyone."""

import argparse
import functools

from wdsload.cli import arguments
from wdsload.cli.terminal import counted, say, say_json
from wdsload.dataset.index import index_dataset
from wdsload.format.tar.names import GROUPS
from wdsload.pack.tasks import run_tasks
from wdsload.storage import Store
from wdsload.storage.urls import redact

HELP = "Index existing tars, and store the indexes and a manifest. The tars stay unchanged."
EXAMPLE = """
    wdsload index s3://my-bucket/laion
    wdsload index 'shards/train-{000000..000099}.tar'
    wdsload index s3://read-only/data --out s3://my-bucket/data-index --ray
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_url(parser)
    parser.add_argument(
        "-o", "--out", help="write to this folder, not beside the tars, and open it from then on"
    )
    parser.add_argument(
        "--force", action="store_true", help="read every tar, even where its index looks current"
    )
    parser.add_argument(
        "--group",
        choices=GROUPS,
        help="where a file name's key ends: at its first dot (default), its last, or its folder",
    )
    arguments.add_on_error(parser, "on a damaged tar, stop (default) or keep its good samples")
    arguments.add_parallelism(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    summary = index_dataset(
        args.url,
        out=args.out,
        store=Store(args.storage_options),
        run_tasks=functools.partial(run_tasks, workers=args.workers, ray=args.ray),
        on_error=args.on_error,
        force=args.force,
        group=args.group,
    )
    if args.json:
        say_json(
            {
                "manifest": redact(summary.manifest),
                "splits": summary.splits,
                "shards": summary.shards,
                "scanned": summary.scanned,
                "losses": summary.losses,
            }
        )
        return
    for split, count in summary.splits.items():
        say(f"{split}: {counted(count, 'sample')}")
    say(f"Read {summary.scanned:,} of {counted(summary.shards, 'shard')}.")
    say(f"The manifest is {redact(summary.manifest)}")
