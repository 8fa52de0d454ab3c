"""A folder of files of any kind, laid out as for torchvision's ImageFolder or for YOLO."""

import argparse
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import TEXT_TYPES
from wdsload.format.split_names import VALID_SPLIT
from wdsload.pack.checking import CheckedFile, add_decode_flag, check_each, check_file
from wdsload.pack.drawn_on import Way, add_drawn_on_flag
from wdsload.pack.files import stored_field, without_extension
from wdsload.pack.items import Item, LazyItems
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.sources.folder.companions import NO_FACTS, Companion, as_utf8
from wdsload.pack.sources.folder.kinds import kind_named, noun
from wdsload.pack.sources.folder.roles import SplitFolder
from wdsload.pack.sources.folder.scan import scan_folder
from wdsload.pack.sources.folder.sorted_files import FolderFlags, FolderScan, FoundFile
from wdsload.pack.trees import FileTree, for_reading

HELP = "A folder or zip of images, videos, sounds or other files: by class, flat, or as for YOLO."
EXAMPLE = """
    wdsload pack folder photos shards
    wdsload pack folder photos shards --decode --on-error skip
    wdsload pack folder images shards --masks masks
    wdsload pack folder sharp shards --with blurred=blurred
    wdsload pack folder data shards --split train=learn --split val=holdout
    wdsload pack folder s3://my-bucket/imagenet-files s3://my-bucket/imagenet --tile-jpeg --ray
"""

_MAIN_FACTS = 4  # size, stamp, width and height


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_decode_flag(parser)
    parser.add_argument(
        "--kind",
        type=kind_named,
        help="the files that are samples: image, video, sound, or an extension such as npy",
    )
    parser.add_argument(
        "--tile-jpeg",
        action="store_true",
        help="rewrite JPEGs losslessly so that a crop decodes faster; implies --decode",
    )
    parser.add_argument(
        "--classes",
        action=argparse.BooleanOptionalAction,
        help="the folders are classes, whatever their names; or store no cls, at any depth",
    )
    parser.add_argument(
        "--split",
        action="append",
        type=_split_folder,
        metavar="NAME=FOLDER",
        help="a folder in SRC that is a split, such as val=holdout or 'val=*/val'; repeat it",
    )
    parser.add_argument(
        "--masks", metavar="DIR", help="store the file of each image's name in DIR as its mask.png"
    )
    parser.add_argument(
        "--with",
        dest="pairs",
        action="append",
        type=_paired_folder,
        metavar="NAME=DIR",
        help="store the file of each sample's name in DIR as its NAME.ext; repeat it",
    )
    parser.add_argument(
        "--yolo",
        nargs="?",
        const="",
        metavar="YAML",
        help="the .txt files are YOLO labels; YAML has the names and splits (default: SRC's own)",
    )
    add_drawn_on_flag(parser)


def _split_folder(text: str) -> SplitFolder:
    name, _, folder = text.partition("=")
    if not folder or not VALID_SPLIT.fullmatch(name):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=FOLDER with a lower-case name, such as val=holdout"
        )
    return SplitFolder(name, f"{os.path.normpath(folder)}/".removeprefix("./"))


def _paired_folder(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not folder or not re.fullmatch("[a-z][a-z0-9_]{0,19}", name):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=DIR with a short lower-case name, such as depth=depth_maps"
        )
    return name, folder


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    flags = FolderFlags(
        kind=args.kind,
        classes=args.classes,
        splits=args.split or (),
        masks=args.masks,
        pairs=args.pairs or (),
        yolo=args.yolo,
        drawn_on=args.drawn_on,
    )
    return pack_folder(
        args.src, args.out, options, flags, decode=args.decode, tile_jpeg=args.tile_jpeg
    )


def pack_folder(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: PackOptions,
    flags: FolderFlags = FolderFlags(),  # noqa: B008 (a tuple)
    *,
    decode: bool = False,
    tile_jpeg: bool = False,
) -> dict[str, int]:
    """Pack the files under `src`, and return each split's count."""
    if tile_jpeg and not native.available():
        raise UsageError("--tile-jpeg needs the C kernel. `wdsload doctor` says how to get it.")
    if len({folder for _, folder in flags.splits}) < len(set(flags.splits)):
        raise UsageError("--split gives one folder to two splits. Give each its own.")
    names = [name for name, _ in flags.pairs] + ["mask"] * bool(flags.masks)
    if len(set(names)) < len(names):
        raise UsageError("Two folders of --with or --masks have one NAME. Give each its own.")
    tree, problems = FileTree.at(os.fspath(src), options.storage_options), Problems()
    flags = flags._replace(storage_options=options.storage_options)
    scan = scan_folder(tree, os.fspath(out), flags, problems)
    options = for_reading(options, tree, *(companion.tree for companion, _ in scan.companions))
    sample = _SampleFiles(
        scan.tree,
        "" if tree.archive else scan.tree.root.removeprefix(tree.root),
        [companion for companion, _ in scan.companions],
        decode or tile_jpeg,
        native.tile_jpeg if tile_jpeg and noun(scan.kind) == "image" else None,
    )
    splits = {
        split: _checked(sample, scan, found, problems, options, flags.drawn_on)
        for split, found in scan.splits.items()
    }
    problems.settle(options.on_error, sum(map(len, splits.values())))
    if not any(splits.values()):
        raise DataError(
            f"{tree.shown}: none of its {noun(scan.kind)}s can be read, so there is nothing "
            "to pack."
        )
    metadata = scan.metadata | ({"masks": ["mask.png"]} if flags.masks else {})
    del scan
    return pack(splits, out, options, metadata=metadata)


class _SampleFiles(NamedTuple):
    """Checks a sample's files, and later makes its item from the numbers that the check gave."""

    tree: FileTree
    start: str  # the tree's place in the source
    companions: Sequence[Companion]
    decode: bool
    convert: Callable[[bytes], bytes] | None

    def check(self, paths: Sequence[Any]) -> list[int]:
        causes = []
        try:
            main = check_file(self.tree, paths[0], decode=self.decode)
        except DataError as error:
            main = CheckedFile(0, 0, None, b"")
            causes.append(str(error))
        facts = [main.size, main.stamp, *(main.media or (0, 0))[:2]]
        for companion, path in zip(self.companions, paths[1:], strict=True):
            try:
                facts += NO_FACTS if path is None else companion.check(path, main, self.decode)
            except DataError as error:
                causes.append(f"its {companion.name} {os.path.basename(path)}: {error}")
        if causes:
            raise DataError("; ".join(causes))
        return facts

    def item(
        self, key: str, numbers: np.ndarray, label: int | None, path: str, *others: str | None
    ) -> Item:
        facts, field = numbers.tolist(), stored_field(path)
        size, stamp, width, height = facts[:_MAIN_FACTS]
        convert = as_utf8 if field in TEXT_TYPES else self.convert
        fields: dict[str, Any] = {field: self.tree.source(path, size, stamp, convert)}
        if label is not None:
            fields["cls"] = b"%d" % label
        item = Item(
            key, fields, path, {field: (width, height, 1)} if width else {}, self.start + path
        )
        for at, other in enumerate(others):
            self.companions[at].add(item, other, facts[_own_facts(at)])
        return item


@functools.cache
def _own_facts(companion: int) -> slice:
    start = _MAIN_FACTS + companion * len(NO_FACTS)
    return slice(start, start + len(NO_FACTS))


def _checked(
    sample: _SampleFiles,
    scan: FolderScan,
    found: list[FoundFile],
    problems: Problems,
    options: PackOptions,
    drawn_on: Way | None,
) -> LazyItems:
    mains = [file.path for file in found]
    columns: list[list[Any]] = [[file.label for file in found], mains]
    columns += [[*map(paths.get, mains)] for _, paths in scan.companions]
    results = check_each(sample.check, zip(*columns[1:], strict=True), len(found), options)
    facts = np.empty((len(found), _own_facts(len(sample.companions)).start), np.int64)
    is_good, count = [], 0
    for result, main in zip(results, mains, strict=True):
        is_good.append(not isinstance(result, str))
        if is_good[-1]:
            facts[count] = result
            count += 1
        else:
            problems.add(scan.tree.place(main), result)
    facts = facts[:count]
    columns = [[*itertools.compress(column, is_good)] for column in columns]
    for at, companion in enumerate(sample.companions):
        companion.settle(facts[:, _own_facts(at)], columns[1], drawn_on)
    keys = safe_keys([*map(without_extension, columns[1])])
    return LazyItems(sample.item, keys, facts, *columns)
