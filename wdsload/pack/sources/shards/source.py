"""Existing shards, or a saved selection, cut and shuffled anew."""

import argparse
import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

from wdsload.dataset import discover
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import ChangedError, NotFoundError, UsageError
from wdsload.format.manifest import MANIFEST_NAME, OWN_MANIFEST_NAME
from wdsload.format.origins import SEGMENT_SECONDS
from wdsload.format.shard_list import is_plain_name
from wdsload.pack.destination import InPlace
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.sources.shards.samples import SplitSamples
from wdsload.pack.stored.bucket_spool import spool_in
from wdsload.pack.stored.byte_log import ByteLog
from wdsload.pack.stored.remote_files import RemoteFiles
from wdsload.select.open import open_definition
from wdsload.spec.definition import Definition
from wdsload.storage import Store, urls
from wdsload.write.folder import Folder, WriterStore, one_folder

HELP = "Existing tar shards or a saved selection, resharded and reshuffled. OUT may be SRC."
EXAMPLE = """
    wdsload pack shards shards shards --max-bytes 1GB
    wdsload pack shards 's3://my-bucket/laion/{00000..00999}.tar' s3://my-bucket/mixed --ray
    wdsload pack shards chosen small-shards --short-side 256
"""
INPUTS = {"src": "a folder, pattern or URL of shards, or a saved selection"}

log = logging.getLogger("wdsload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split", action="append", metavar="NAME", help="pack only this split; repeat it"
    )
    parser.add_argument(
        "--group",
        choices=("last_dot", "folder"),
        help="which files of other programs' tars make one sample, as for `open`",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    remote, problems = RemoteFiles(options.storage_options), Problems()
    guard = _guard(args.out, options) if _is_same_place(args.src, args.out) else None
    opened = _opened(args, remote.store, options)
    metadata, files = _stored_with(opened)
    if options.recoding.segment and SEGMENT_SECONDS in metadata:
        raise UsageError(
            f"{urls.redact(args.src)} is in segments already. Leave out --segment, or pack the "
            "original files."
        )
    in_place = None
    if (shards := _own_shards(opened, args.out)) or guard:
        _refuse_losses(args, opened, remote.store, options, is_whole=guard is not None)
        in_place = InPlace(guard or _guard(args.out, options), shards)
        options = dataclasses.replace(options, overwrite=True)
    if urls.scheme(args.out) == "memory":  # what a worker spooled would die with it
        options = dataclasses.replace(options, workers=0, ray=None)
    with contextlib.closing(ByteLog()) as records, spool_in(args.out, remote.store) as spool:
        splits = {
            split: SplitSamples(own, remote, options).checked(records, f"{spool}{at}-", problems)
            for at, (split, own) in enumerate(opened.items())
        }
        total = sum(own.selection.count for own in opened.values())
        problems.settle(options.on_error, total - len(problems))
        return pack(splits, args.out, options, metadata=metadata, files=files, in_place=in_place)


def _opened(args: argparse.Namespace, store: Store, options: PackOptions) -> dict[str, Definition]:
    names: list[str | None] = [None]
    if args.split:
        names = [*dict.fromkeys(args.split)]
    elif isinstance(found := discover.find(store, args.src), discover.Found):
        every = {name for origin in found.origins for name in origin.split_names}
        names = [*sorted(every)] if len(every) > 1 else names
    tolerated = 1.0 if options.on_error == "skip" else None
    opened = [
        open_definition(args.src, store, split=name, tolerated=tolerated, group=args.group)
        for name in names
    ]
    return {own.branches[0].indexed().split: own for own in opened}


def _stored_with(opened: dict[str, Definition]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The metadata, and the files that it names."""
    first, *others = (own.branches[0].indexed() for own in opened.values())
    if other := next((each for each in others if each.metadata != first.metadata), None):
        raise UsageError(
            f"The splits {first.split} and {other.split} of {first.name} number their classes "
            "differently. Pack each to a folder of its own, with --split."
        )
    listed = first.metadata.get("files")
    names = listed if isinstance(listed, list) else []
    files = {}
    for name in (name for name in names if isinstance(name, str) and is_plain_name(name)):
        try:
            files[name] = DatasetReader(first).read_file(name)
        except NotFoundError:
            log.warning("%s lists the file %s, but lacks it. So will the pack", first.name, name)
    return first.metadata, files


def _is_same_place(src: str, out: str) -> bool:
    given, folder = urls.expand(src), one_folder(out)
    if len(given) > 1:
        return False
    if urls.local_path(folder) and urls.local_path(given[0]):
        return os.path.realpath(given[0]) == os.path.realpath(folder)
    return given[0].rstrip("/") == folder.rstrip("/")


def _own_shards(opened: dict[str, Definition], out: str) -> set[str]:
    """The names of the shards that lie in the folder itself."""
    datasets = [own.branches[0].indexed() for own in opened.values()]
    found = [each.shard_url(shard) for each in datasets for shard in range(each.shard_count)]
    folders = {each for each in set(map(urls.parent, found)) if _is_same_place(each, out)}
    return {urls.basename(url) for url in found if urls.parent(url) in folders}


def _guard(out: str, options: PackOptions) -> Callable[[], None]:
    """Raises if the dataset is not as it is now, since what was added meanwhile would be lost."""
    folder = Folder(WriterStore(options.storage_options), one_folder(out))

    def manifests() -> list[bytes | None]:
        with contextlib.closing(folder.store):
            return [folder.read(name) for name in (MANIFEST_NAME, OWN_MANIFEST_NAME)]

    def require_unchanged() -> None:
        if manifests() != before:
            raise ChangedError(f"{folder} changed while it was checked. Run the command again.")

    before = manifests()
    return require_unchanged


def _refuse_losses(
    args: argparse.Namespace,
    opened: dict[str, Definition],
    store: Store,
    options: PackOptions,
    *,
    is_whole: bool,
) -> None:
    """Unless it `is_whole`, SRC is a selection or a pattern of the shards in OUT."""
    place, found = urls.redact(args.out), discover.find(store, args.out)
    origins = found.origins if isinstance(found, discover.Found) else ()
    splits = {name for origin in origins for name in origin.split_names}
    if len(splits) > 1 and (others := sorted(splits - opened.keys())):
        raise UsageError(
            f"In place, all of {place} is replaced, so {', '.join(others)} would be lost. Pack to "
            f"another folder{', or leave out --split' * is_whole}."
        )
    if not is_whole and not options.overwrite:
        raise UsageError(
            f"{urls.redact(args.src)} takes its samples from {place}, whose other samples would "
            "be lost. Pack to another folder or, if that is meant, add --overwrite."
        )
    if any(options.recoding) and not options.overwrite:
        raise UsageError(
            f"Recoding {place} in place would replace the originals. Pack to another folder, or "
            "add --overwrite."
        )
