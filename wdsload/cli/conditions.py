"""The flags --join, --on and --where, which select, inspect and preview share."""

import argparse
from collections.abc import Sequence

from wdsload.columns.join.in_use import refuse_idle_lists
from wdsload.select.counts import warn_if_empty
from wdsload.select.open import open_definition
from wdsload.spec.definition import Definition
from wdsload.storage import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--join",
        dest="joins",
        action="append",
        default=[],
        type=lambda table: (table, {"key": "key"}),
        metavar="TABLE",
        help="add the columns of a Parquet, CSV or JSON file, a glob or '{shard}.parquet', or the "
        "fields of other shards",
    )
    parser.add_argument(
        "--on",
        action=_On,
        metavar="COLUMNS",
        help="what the --join before it matches: NAME or OURS=THEIRS, several with commas "
        "(default: key)",
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="SQL",
        help="keep the samples for which this is true, such as 'width >= 256'; repeat for more",
    )


class _On(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        text: str | Sequence[str] | None,
        flag: str | None = None,
    ) -> None:
        if not namespace.joins:
            raise argparse.ArgumentError(self, "must follow the --join that it belongs to")
        pairs = (pair.split("=", 1) for pair in str(text).split(","))
        on = {pair[0].strip(): pair[-1].strip() for pair in pairs}
        namespace.joins[-1] = namespace.joins[-1][0], on


def are_given(args: argparse.Namespace) -> bool:
    return bool(args.joins or args.where)


def tolerated(args: argparse.Namespace) -> float | None:
    return 1.0 if args.on_error == "skip" else None


def chosen(args: argparse.Namespace, store: Store, split: str | None) -> Definition:
    """The dataset or saved selection that the command names, joined and narrowed."""
    definition = open_definition(args.url, store, split=split, tolerated=tolerated(args))
    for table, on in args.joins:
        from wdsload.columns.join.join import joined
        from wdsload.select.table_or_shards import table_or_dataset

        definition = joined(definition, table_or_dataset(table, definition.branches[0]), on)
    for text in args.where:
        from wdsload.select.where import where

        before, definition = definition.selection, where(definition, text)
        warn_if_empty(f"--where {text!r}", definition.selection, before)
    refuse_idle_lists(definition)
    return definition
