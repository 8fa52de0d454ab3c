"""A folder of images, laid out as for torchvision's ImageFolder, with optional captions."""

import argparse
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.pack.checking import add_decode_flag, check_each, measure
from wdsload.pack.folder_scan import FoundImage, scan_folder
from wdsload.pack.items import Item, SourceFile, media_field, read_file, safe_keys
from wdsload.pack.packer import PackOptions, pack
from wdsload.pack.problems import Problems
from wdsload.pack.text import decode_text, report_empty

HELP = "Images in class folders, or in one flat folder; a .txt of the same name is the caption."
EXAMPLE = """
    wdsload pack folder photos shards
    wdsload pack folder photos shards --decode --on-error skip
    wdsload pack folder imagenet s3://my-bucket/imagenet --tile-jpeg --ray
"""
DEFAULT_SEED = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_decode_flag(parser)
    parser.add_argument(
        "--tile-jpeg",
        action="store_true",
        help="rewrite JPEGs losslessly so that a crop decodes faster; implies --decode",
    )
    parser.add_argument(
        "--no-classes", action="store_true", help="take images at any depth, and store no cls"
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    return pack_folder(
        args.src,
        args.out,
        options,
        decode=args.decode,
        tile_jpeg=args.tile_jpeg,
        classes=not args.no_classes,
    )


def pack_folder(
    src: str | os.PathLike[str],
    out: str | os.PathLike[str],
    options: PackOptions,
    *,
    decode: bool = False,
    tile_jpeg: bool = False,
    classes: bool = True,
) -> dict[str, int]:
    """Pack the images under `src`, and return each split's count."""
    if tile_jpeg and not native.available():
        raise UsageError("--tile-jpeg needs the C kernel. `wdsload doctor` says how to get it.")
    src = os.fspath(src)
    problems = Problems()
    scan = scan_folder(src, os.fspath(out), problems, classes=classes)
    splits = {
        split: _check(src, found, problems, options, decode=decode, tile_jpeg=tile_jpeg)
        for split, found in scan.splits.items()
    }
    problems.settle(options.on_error, sum(map(len, splits.values())))
    if not any(splits.values()):
        raise DataError(f"{src}: none of its images can be read, so there is nothing to pack.")
    return pack(splits, out, options, metadata={"classes": scan.classes} if scan.classes else {})


def clean_caption(data: bytes) -> bytes:
    """The caption in UTF-8, with LF line ends, and with no BOM or white space around it."""
    return decode_text(data).strip().encode()


class _Images(Sequence[Item]):
    """Makes each item when it is asked for, so that only names and numbers stay in memory."""

    def __init__(
        self, root: str, found: list[FoundImage], facts: np.ndarray, tile_jpeg: bool
    ) -> None:
        self._root = root
        self._found = found
        self._facts = facts
        self._keys = safe_keys([image.path.rpartition(".")[0] for image in found])
        self._convert = native.tile_jpeg if tile_jpeg else None

    def __len__(self) -> int:
        return len(self._found)

    def __getitem__(self, row: Any) -> Any:
        name, caption, label = self._found[row]
        width, height, size, mtime_ns, caption_size, caption_mtime_ns = self._facts[row].tolist()
        path, field = self._root + name, media_field(name)
        fields: dict[str, Any] = {field: SourceFile(path, size, mtime_ns, self._convert)}
        if label is not None:
            fields["cls"] = b"%d" % label
        if caption is not None:
            fields["txt"] = SourceFile(
                self._root + caption, caption_size, caption_mtime_ns, clean_caption
            )
        return Item(self._keys[row], fields, path, {field: (width, height, 1)})


def _check(
    src: str,
    found: list[FoundImage],
    problems: Problems,
    options: PackOptions,
    *,
    decode: bool,
    tile_jpeg: bool,
) -> _Images:
    root = os.path.join(os.path.abspath(src), "")
    check = functools.partial(_examine, root, decode or tile_jpeg)
    results = check_each(check, (image[:2] for image in found), len(found), options)
    good: list[FoundImage] = []
    blank: list[str] = []
    facts = np.empty((len(found), 6), np.int64)
    for result, image in zip(results, found, strict=True):
        if isinstance(result, str):
            problems.add(os.path.join(src, image.path), result)
            continue
        facts[len(good)], has_blank_caption = result[:-1], result[-1]
        good.append(image)
        if has_blank_caption:
            blank.append(image.path)
    report_empty("caption", blank, len(good))
    return _Images(root, good, facts, tile_jpeg)


def _examine(root: str, decode: bool, names: tuple[str, str | None]) -> tuple[int, ...]:
    """Width and height, the size and time of both files, and whether the caption is blank."""
    image, caption = names
    causes = []
    try:
        data, mtime_ns = read_file(root + image)
        width, height, _ = measure(media_field(image), data, decode=decode)
    except DataError as error:
        causes.append(str(error))
    text, text_mtime_ns, is_blank = b"", 0, False
    if caption is not None:
        try:
            text, text_mtime_ns = read_file(root + caption)
            is_blank = not clean_caption(text)
        except DataError as error:
            causes.append(f"its caption {os.path.basename(caption)}: {error}")
    if causes:
        raise DataError("; ".join(causes))
    return width, height, len(data), mtime_ns, len(text), text_mtime_ns, is_blank
