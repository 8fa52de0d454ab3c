"""`wdsload pack`: turn raw files into shards."""

import argparse
import importlib

from wdsload.cli import arguments
from wdsload.cli.terminal import counted, say, say_json
from wdsload.pack.destination import Destination
from wdsload.pack.flags import at_least, seconds
from wdsload.pack.options import PackOptions, Recoding
from wdsload.pack.stored.remote_files import require_local
from wdsload.storage.urls import redact

HELP = "Pack raw files into shuffled, indexed tar shards."
EXAMPLE = """
    wdsload pack folder photos shards
    wdsload pack folder photos s3://my-bucket/photos --ray
    wdsload pack captcha --help
"""
SOURCES = ("folder", "table", "coco", "shards", "captcha", "emnist", "formulas", "kohya", "prompts")
_WITH_ANY_MEDIA = ("folder", "table", "shards")
_WITH_PHOTOS = (*_WITH_ANY_MEDIA, "coco")
_ONE_INPUT = {"src": "the files to pack"}
_WITH_URLS = ("folder", "table", "coco", "shards")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = parser.add_subparsers(title="sources", metavar="SOURCE", required=True)
    for name in SOURCES:
        module = importlib.import_module(f"wdsload.pack.sources.{name}.source")
        source = arguments.add_command(sources, name, module)
        inputs = getattr(module, "INPUTS", _ONE_INPUT)
        source.set_defaults(pack_source=module.run, pack_source_name=name, pack_inputs=[*inputs])
        for argument, meaning in inputs.items():
            source.add_argument(argument, metavar=argument.upper(), help=meaning)
        source.add_argument("out", metavar="OUT", help="the folder or URL to write to")
        module.add_arguments(source)
        _add_recoding_arguments(source, name)
        _add_common_arguments(source, getattr(module, "DEFAULT_SEED", 0))


def _add_recoding_arguments(parser: argparse.ArgumentParser, source: str) -> None:
    parser.set_defaults(**Recoding()._asdict())
    if source in _WITH_ANY_MEDIA:
        parser.add_argument(
            "--segment",
            type=seconds,
            metavar="SECONDS",
            help="cut videos and sounds into samples of about this length",
        )
        parser.add_argument(
            "--transcode",
            action="store_true",
            help="re-encode videos as H.264 that is quick to take clips from",
        )
    if source in _WITH_PHOTOS:
        parser.add_argument(
            "--short-side",
            type=at_least(2),
            metavar="N",
            help="shrink larger images and videos to this, with their masks and boxes",
        )


def _add_common_arguments(parser: argparse.ArgumentParser, seed: int) -> None:
    parser.add_argument(
        "--seed",
        type=at_least(0),
        default=seed,
        metavar="N",
        help=f"decides the splits and the stored order (default: {seed})",
    )
    arguments.add_on_error(parser, "on bad samples, stop (default) or list and leave them out")
    parser.add_argument("--overwrite", action="store_true", help="replace another dataset in OUT")
    parser.add_argument(
        "--max-count", type=at_least(1), metavar="N", help="most samples in a shard"
    )
    parser.add_argument(
        "--max-bytes",
        type=arguments.size_in_bytes,
        metavar="SIZE",
        help="most bytes in a shard, such as 1GB (with neither limit: 4 to 256 MiB)",
    )
    arguments.add_parallelism(parser)
    arguments.add_storage_options(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    options = PackOptions(
        seed=args.seed,
        on_error=args.on_error,
        overwrite=args.overwrite,
        workers=args.workers,
        ray=args.ray,
        max_count=args.max_count,
        max_bytes=args.max_bytes,
        recoding=Recoding(args.segment, args.transcode, args.short_side),
        storage_options=args.storage_options,
    )
    if args.pack_source_name not in _WITH_URLS:
        for name in args.pack_inputs:
            what = f"the source of `pack {args.pack_source_name}`"
            setattr(args, name, require_local(getattr(args, name), what))
    Destination(args.out, args.storage_options).check_access()  # before hours of checking
    counts = args.pack_source(args, options)
    if args.json:
        say_json({"out": redact(args.out), "splits": counts})
        return
    for split, count in counts.items():
        say(f"{split}: {counted(count, 'sample')}")
