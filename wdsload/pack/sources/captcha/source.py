"""Captchas: images whose file name is the answer."""

import argparse
import math
import os
import unicodedata
from collections import Counter
from fractions import Fraction
from pathlib import Path

from wdsload.errors import DataError, UsageError
from wdsload.format.split_names import split_folders, usual_split
from wdsload.pack.checking import check_media
from wdsload.pack.files import extension, visible_files
from wdsload.pack.flags import share
from wdsload.pack.items import Item
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.random_splits import split_items
from wdsload.pack.reports import report_ignored
from wdsload.transforms import character_tokenizer

HELP = "Pack PNG or JPEG captchas, at any depth, whose file name is the answer."
EXAMPLE = """
    wdsload pack captcha captchas shards
    wdsload pack captcha captchas shards --alphabet auto --val-dir captchas/held_out
"""

ALPHABET = "0248ADGHJKMNPRSTVWXY"
SPECIAL_SYMBOLS = (" ", "<s>", "</s>")
_OTHER_ALPHABET = (
    "Add --alphabet auto to take the characters from the names, or list them with --alphabet CHARS"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--val-fraction",
        type=share,
        default=Fraction(1, 10),
        metavar="F",
        help="the share of the files that goes to val (default: 0.1)",
    )
    parser.add_argument(
        "--val-dir", type=Path, metavar="DIR", help="a folder that is all of val, in place of that"
    )
    parser.add_argument(
        "--alphabet",
        type=_alphabet,
        metavar="CHARS",
        help="the characters, in id order from 3, or 'auto' for those in the names; "
        f"answers then stay as written (default: {ALPHABET}, in upper case with O read as 0)",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    train, val = _find_images(Path(args.src), args.val_dir)
    found = [*train, *val]
    keys = safe_keys([os.path.splitext(source)[0] for _, source in found])
    places = [*_splits_of([source for _, source in train]), *["val"] * len(val)]
    split_of = dict(zip(keys, places, strict=True))

    problems = Problems()
    items = []
    characters = args.alphabet or ALPHABET
    allowed = characters + " "
    for key, (path, source) in zip(keys, found, strict=True):
        name = unicodedata.normalize("NFC", path.stem)  # macOS stores accents apart
        answer = name if args.alphabet else name.upper().replace("O", "0")
        unknown = [letter for letter in dict.fromkeys(answer) if letter not in allowed]
        if any("\ud800" <= letter <= "\udfff" for letter in answer):
            problems.add(path, "the file name is not UTF-8. Rename the file")
        elif unknown and characters != "auto":
            outside = f"{''.join(unknown)!r}, outside the vocabulary {characters}"
            problems.add(path, f"the answer {answer!r} has {outside}", cure=_OTHER_ALPHABET)
        else:
            fields = {extension(path): path, "txt": answer, "json": {"source": source}}
            items.append(Item(key, fields, str(path), path=source))
    items = check_media(items, problems, options)
    problems.settle(options.on_error, len(items))

    splits: dict[str, list[Item]] = {"train": [], "val": [], "test": []}
    for item in items:
        splits[split_of[item.key]].append(item)
    if "val" not in places:
        count = math.floor(args.val_fraction * len(splits["train"]))
        splits |= split_items(splits["train"], options.seed, val=count)
    if characters == "auto":
        characters = sorted({letter for item in items for letter in item.fields["txt"]} - {" "})
    vocabulary = [*SPECIAL_SYMBOLS, *characters]
    tokenizer = character_tokenizer(vocabulary, start="<s>", end="</s>", pad=" ")
    return pack(
        splits,
        args.out,
        options,
        metadata={"source": "captcha", "vocabulary": vocabulary},
        files={"tokenizer.json": tokenizer.to_str().encode()},
    )


def _splits_of(sources: list[str]) -> list[str]:
    """Beside train/, the folders val/ and test/ are held out. All else is train."""
    tops = [source.partition("/")[0] if "/" in source else "" for source in sources]
    splits = {top: usual_split(split) for top, split in split_folders(set(tops)).items()}
    return [("train" in splits.values() and splits.get(top)) or "train" for top in tops]


def _find_images(
    folder: Path, val_folder: Path | None
) -> tuple[list[tuple[Path, str]], list[tuple[Path, str]]]:
    train, val = _images_in(folder), []
    if val_folder is not None:
        val = _images_in(val_folder)
        held_out = val_folder.resolve()
        if folder.resolve().is_relative_to(held_out):
            raise UsageError(f"--val-dir {val_folder} holds all of {folder}, leaving no train.")
        val_parents = {parent.resolve() for parent in {path.parent for path, _ in val}}
        in_val = {p for p in {path.parent for path, _ in train} if p.resolve() in val_parents}
        train = [(path, source) for path, source in train if path.parent not in in_val]
        if not val:
            raise DataError(
                f"--val-dir {val_folder} has no PNG or JPEG files. For no val split, give "
                "--val-fraction 0 in its place."
            )
    if not train and not val:
        raise DataError(f"{folder} has no PNG or JPEG files, so there are no samples to pack.")
    return train, val


def _images_in(folder: Path) -> list[tuple[Path, str]]:
    """Each image's path, and that path relative to the folder."""
    images, others = [], []
    for path in visible_files(folder, recursive=True):
        if extension(path) in ("png", "jpg", "jpeg"):
            images.append((path, path.relative_to(folder).as_posix()))
        else:
            others.append(path)
    report_ignored(folder, "that are not PNG or JPEG", others)
    return images


def _alphabet(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    if not text:
        raise argparse.ArgumentTypeError("give at least one character, or 'auto'")
    if " " in text:
        raise argparse.ArgumentTypeError("leave out the space, which always has id 0")
    if repeated := [letter for letter, count in Counter(text).items() if count > 1]:
        raise argparse.ArgumentTypeError(f"{repeated[0]!r} is given more than once")
    return text
