"""A folder of images, laid out as for torchvision's ImageFolder, with optional captions."""

import argparse
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsload import native
from wdsload.common.text import decode_text
from wdsload.errors import DataError, UsageError
from wdsload.format.split_names import VALID_SPLIT
from wdsload.pack.checking import add_decode_flag, check_each, check_file
from wdsload.pack.drawn_on import Way, add_drawn_on_flag
from wdsload.pack.files import stored_field, without_extension
from wdsload.pack.items import Item, LazyItems
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_empty
from wdsload.pack.sources.folder.kinds import kind_named, noun
from wdsload.pack.sources.folder.mask_files import converter, possible_turns, settled_turns
from wdsload.pack.sources.folder.mask_pairs import MaskFolder
from wdsload.pack.sources.folder.roles import SplitFolder
from wdsload.pack.sources.folder.scan import FoundFile, scan_folder
from wdsload.pack.trees import FileTree

HELP = "A folder or zip of images, by class or flat; a .txt of the same name is the caption."
EXAMPLE = """
    wdsload pack folder photos shards
    wdsload pack folder photos shards --decode --on-error skip
    wdsload pack folder images shards --masks masks
    wdsload pack folder data shards --split train=learn --split val=holdout
    wdsload pack folder imagenet s3://my-bucket/imagenet --tile-jpeg --ray
"""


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
    add_drawn_on_flag(parser)


def _split_folder(text: str) -> SplitFolder:
    name, _, folder = text.partition("=")
    if not folder or not VALID_SPLIT.fullmatch(name):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=FOLDER with a lower-case name, such as val=holdout"
        )
    return SplitFolder(name, f"{os.path.normpath(folder)}/".removeprefix("./"))


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    return pack_folder(
        args.src,
        args.out,
        options,
        decode=args.decode,
        tile_jpeg=args.tile_jpeg,
        kind=args.kind,
        classes=args.classes,
        split_folders=args.split or (),
        masks=args.masks,
        drawn_on=args.drawn_on,
    )


def pack_folder(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: PackOptions,
    *,
    decode: bool = False,
    tile_jpeg: bool = False,
    kind: str | None = None,
    classes: bool | None = None,
    split_folders: Sequence[SplitFolder] = (),
    masks: str | None = None,
    drawn_on: Way | None = None,
) -> dict[str, int]:
    """Pack the images under `src`, and return each split's count."""
    if tile_jpeg and not native.available():
        raise UsageError("--tile-jpeg needs the C kernel. `wdsload doctor` says how to get it.")
    tree = FileTree.at(os.fspath(src))
    mask_folder = MaskFolder(tree, masks) if masks else None
    problems = Problems()
    if len({folder for _, folder in split_folders}) < len(set(split_folders)):
        raise UsageError("--split gives one folder to two splits. Give each its own.")
    flags = ["--no-classes"] * (classes is False) + (["--masks", masks] if masks else [])
    flags += ["--kind", kind] if kind else []
    scan = scan_folder(
        tree,
        os.fspath(out),
        problems,
        kind=kind,
        classes=classes,
        splits=split_folders,
        masks=mask_folder,
        flags=flags,
    )
    trees = _Trees(scan.tree, mask_folder.tree if mask_folder else tree)
    splits = {
        split: _check(trees, found, problems, options, drawn_on, decode=decode, tile_jpeg=tile_jpeg)
        for split, found in scan.splits.items()
    }
    problems.settle(options.on_error, sum(map(len, splits.values())))
    if not any(splits.values()):
        raise DataError(
            f"{src}: none of its {noun(scan.kind)}s can be read, so there is nothing to pack."
        )
    metadata = {"classes": scan.classes, "masks": masks and ["mask.png"]}
    return pack(splits, out, options, metadata={k: v for k, v in metadata.items() if v})


def clean_caption(data: bytes) -> bytes:
    """The caption in UTF-8, with LF line ends, and with no BOM or white space around it."""
    return decode_text(data).strip().encode()


class _Trees(NamedTuple):
    images: FileTree
    masks: FileTree


def _item(
    trees: _Trees,
    convert: Callable[[bytes], bytes] | None,
    key: str,
    facts: np.ndarray,
    name: str,
    caption: str | None,
    label: int | None,
    mask: str | None,
) -> Item:
    width, height, size, stamp, *others = facts.tolist()
    field = stored_field(name)
    fields: dict[str, Any] = {field: trees.images.source(name, size, stamp, convert)}
    media = {field: (width, height, 1)} if width else {}
    if label is not None:
        fields["cls"] = b"%d" % label
    if caption is not None:
        fields["txt"] = trees.images.source(caption, others[0], others[1], clean_caption)
    if mask is not None:
        fields["mask.png"] = trees.masks.source(mask, others[2], others[3], converter(others[4]))
        media["mask.png"] = media[field]
    return Item(key, fields, name, media, name)


def _check(
    trees: _Trees,
    found: list[FoundFile],
    problems: Problems,
    options: PackOptions,
    drawn_on: Way | None,
    *,
    decode: bool,
    tile_jpeg: bool,
) -> LazyItems:
    check = functools.partial(_examine, trees, decode or tile_jpeg)
    results = check_each(check, map(tuple, found), len(found), options)
    good: list[FoundFile] = []
    blank: list[str] = []
    facts = np.empty((len(found), 11), np.int64)
    for result, image in zip(results, found, strict=True):
        if isinstance(result, str):
            problems.add(trees.images.place(image.path), result)
            continue
        facts[len(good)], has_blank_caption = result[:-1], result[-1]
        good.append(image)
        if has_blank_caption:
            blank.append(image.path)
    report_empty("caption", blank, len(good))
    turns = facts[: len(good), 8:]
    turns[:, 0] = settled_turns(turns, [image.path for image in good], drawn_on)
    keys = safe_keys([without_extension(image.path) for image in good])
    make = functools.partial(_item, trees, native.tile_jpeg if tile_jpeg else None)
    columns = ([image[at] for image in good] for at in range(len(FoundFile._fields)))
    return LazyItems(make, keys, facts[: len(good)], *columns)


def _examine(trees: _Trees, decode: bool, found: FoundFile) -> tuple[int, ...]:
    """Width, height, each file's size and stamp, the mask's turns, and if the caption is blank."""
    image, caption, _, mask = found
    causes = []
    width = height = 0
    try:
        size, stamp, media, data = check_file(trees.images, image, decode=decode)
        width, height, _ = media or (0, 0, 0)
    except DataError as error:
        causes.append(str(error))
    text, text_stamp, is_blank = b"", 0, False
    if caption is not None:
        try:
            text, text_stamp = trees.images.read(caption)
            is_blank = not clean_caption(text)
        except DataError as error:
            causes.append(f"its caption {os.path.basename(caption)}: {error}")
    ids, ids_stamp, turns = b"", 0, (1, True, True)
    if mask is not None and width:
        try:
            ids, ids_stamp = trees.masks.read(mask)
            turns = possible_turns(ids, data, (width, height), decode)
        except DataError as error:
            causes.append(f"its mask {os.path.basename(mask)}: {error}")
    if causes:
        raise DataError("; ".join(causes))
    files = size, stamp, len(text), text_stamp, len(ids), ids_stamp
    return width, height, *files, *turns, is_blank
