"""`wdsload select`: save the samples that meet a condition, without rewriting a tar."""

import argparse

from wdsload.cli import arguments, conditions
from wdsload.cli.terminal import counted, say, say_json
from wdsload.errors import UsageError
from wdsload.storage import urls

HELP = "Save a selection of samples, chosen by their columns. wdsload.open(OUT) then opens it."
EXAMPLE = """
    wdsload select pool good --join '{shard}.parquet' --where 'similarity > 0.3'
    wdsload select pool cats --where "txt ILIKE '%cat%' AND width >= 256"
    wdsload select pool top --join ids.csv --on json.uid=id --where 'id IS NOT NULL' --ray
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_url(parser)
    parser.add_argument("out", metavar="OUT", help="the folder or URL to write to")
    parser.add_argument("--split", help="default: the only one, else train")
    conditions.add_arguments(parser)
    arguments.add_on_error(parser, "on a damaged value, stop (default) or take it as null")
    arguments.add_parallelism(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from wdsload.cli.select_tasks import SelectRequest, select
    from wdsload.columns.join.join import table_url
    from wdsload.select.open import absolute

    if not conditions.are_given(args):
        raise UsageError("select needs --where, --join or both.")
    request = SelectRequest(
        tuple(url for given in args.url for url in absolute(given)),
        args.split,
        tuple((table_url(table), tuple(on.items())) for table, on in args.joins),
        tuple(args.where),
        conditions.tolerated(args),
        args.storage_options,
    )
    kept, count = select(request, args.out, args.workers, args.ray)
    if args.json:
        say_json({"out": urls.redact(args.out), "samples": kept, "of": count})
    else:
        say(f"Saved {kept:,} of {counted(count, 'sample')} in {urls.redact(args.out)}")
