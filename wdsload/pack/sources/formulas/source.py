"""Formulas: images and their LaTeX, as pairs of files or in the im2latex or pix2tex layout."""

import argparse
import codecs
import logging
import re
from collections import defaultdict
from pathlib import Path

from wdsload.common.text import NotUtf8Error, decode_text, numbered_lines
from wdsload.errors import DataError, UsageError
from wdsload.format.split_names import usual_split
from wdsload.pack.checking import check_media
from wdsload.pack.files import extension, visible_files, walk
from wdsload.pack.flags import at_least
from wdsload.pack.items import Item
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.random_splits import split_items
from wdsload.pack.reports import report_ignored, report_left_out, some
from wdsload.pack.sources.formulas.tokenizers import LEAST_VOCAB_SIZE, train_tokenizer
from wdsload.pack.text_files import read_document, read_text

HELP = "Pack formula images with their LaTeX, and train a BPE tokenizer on it."
EXAMPLE = """
    wdsload pack formulas pairs shards
    wdsload pack formulas im2latex-100k shards --vocab-size 8000
"""

_LISTS = {"train": "train", "val": "validate", "test": "test"}

log = logging.getLogger("wdsload")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vocab-size",
        type=at_least(1),
        default=30000,
        metavar="N",
        help="upper limit for the BPE vocabulary (default: 30000)",
    )
    parser.add_argument(
        "--tokenizer",
        choices=tuple(LEAST_VOCAB_SIZE),
        default="lossless",
        help="lossless (default) decodes to the very text; whitespace loses spaces",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    kind = args.tokenizer
    if args.vocab_size < (least := LEAST_VOCAB_SIZE[kind]):
        raise UsageError(f"--vocab-size must be at least {least} for the {kind} tokenizer.")
    folder = Path(args.src)
    files = visible_files(folder, recursive=False)
    by_name = {path.name.lower(): path for path in files}
    problems = Problems()
    listed: dict[str, str] = {}  # an image's source -> its split, where the layout says
    if formulas := _im2latex_file(by_name, "formulas"):
        layout, items = "im2latex", _read_im2latex(formulas, by_name, listed, problems)
    elif "math.txt" in by_name and (image_folders := _pix2tex_folders(folder)):
        layout = "pix2tex"
        items = _read_pix2tex(by_name["math.txt"], image_folders, listed, problems)
    else:
        layout, items = "pairs", _read_pairs(folder, files, problems)

    items.sort(key=_source)
    keys = safe_keys([Path(_source(item)).stem for item in items])
    for item, key in zip(items, keys, strict=True):
        item.key = key
    items = check_media(items, problems, options)
    problems.settle(options.on_error, len(items))

    if listed:
        splits = {name: [i for i in items if listed[_source(i)] == name] for name in _LISTS}
    else:
        splits = split_items(items, options.seed, val=len(items) // 20, test=len(items) // 20)
    if not splits["train"]:
        raise DataError(f"{folder} has no samples for train, which the tokenizer is trained on.")
    equations = [item.fields["txt"] for item in splits["train"]]
    tokenizer = train_tokenizer(equations, args.vocab_size, kind)
    metadata = {"source": "formulas", "layout": layout}
    return pack(splits, args.out, options, metadata=metadata, files={"tokenizer.json": tokenizer})


def extract_equation(document: str) -> str:
    start, end = document.find("\\["), document.rfind("\\]")
    if start < 0 or end < start:
        raise DataError("it has no equation between \\[ and \\]")
    return _tidy(document[start + 2 : end])


def _tidy(equation: str) -> str:
    if not equation.strip():
        raise DataError("the equation is empty")
    return re.sub(" +", " ", equation.strip())


def _source(item: Item) -> str:
    return item.fields["json"]["source"]


def _item(image: Path, folder: Path, equation: str, origin: str) -> Item:
    source = image.relative_to(folder).as_posix()
    fields = {"png": image, "txt": equation, "json": {"source": source}}
    return Item("", fields, origin, path=source)


def _read_pairs(folder: Path, files: list[Path], problems: Problems) -> list[Item]:
    images = [path for path in files if extension(path) == "png"]
    if not images:
        raise DataError(
            f"{folder} has no samples. It needs name.png beside name.tex, or formulas.lst with "
            "train.lst and the images (im2latex), or math.txt with N.png in images/ or in "
            "train/, val/ and test/ (pix2tex)."
        )
    documents = {path.stem: path for path in files if extension(path) == "tex"}
    items = []
    for image in images:
        if (document := documents.get(image.stem)) is None:
            cause = f"there is no {image.stem}.tex beside it"
            problems.add(image, cause, kind="there is no .tex file of the same name")
            continue
        try:
            item = _item(image, folder, extract_equation(read_text(document)), str(image))
        except DataError as error:
            problems.add(document, error)
            continue
        item.fields["tex"] = document
        items.append(item)
    used = {*images, *(documents.get(image.stem) for image in images)}
    report_ignored(folder, "outside any pair", [path for path in files if path not in used])
    return items


def _im2latex_file(by_name: dict[str, Path], name: str) -> Path | None:
    spellings = (f"{prefix}{name}{end}" for prefix in ("", "im2latex_") for end in (".lst", ""))
    return next((by_name[spelling] for spelling in spellings if spelling in by_name), None)


def _subfolder(folder: Path, *names: str) -> Path | None:
    present = {name.lower(): name for name in next(walk(folder)).folders}
    return next((folder / present[name] for name in names if name in present), None)


def _read_im2latex_file(path: Path) -> str:
    """UTF-8, or the Latin-1 that the published im2latex-100k is in."""
    try:
        return read_document(path)
    except DataError as error:
        if not isinstance(error.__cause__, NotUtf8Error):
            raise
    log.warning("%s is not UTF-8, so it is read as Latin-1, like the published im2latex", path)
    return decode_text(path.read_bytes().removeprefix(codecs.BOM_UTF8).decode("latin-1").encode())


def _equation_at(lines: list[str], number: int, path: Path) -> str:
    if number >= len(lines):
        raise DataError(
            f"it needs formula {number}, but {path.name} has {len(lines):,} lines, counted from 0"
        )
    try:
        return _tidy(lines[number])
    except DataError as error:
        raise DataError(f"formula {number} ({path.name}, line {number + 1}) is empty") from error


def _read_im2latex(
    formulas: Path, by_name: dict[str, Path], listed: dict[str, str], problems: Problems
) -> list[Item]:
    folder = formulas.parent
    lines = _read_im2latex_file(formulas).rstrip().split("\n")
    image_folder = _subfolder(folder, "images", "formula_images") or folder
    images = {p.stem: p for p in visible_files(image_folder, recursive=False) if _is_png(p)}
    first_seen: dict[str, str] = {}
    items = []
    for split, list_name in _LISTS.items():
        if (path := _im2latex_file(by_name, list_name)) is None:
            if split == "train":
                raise DataError(f"{formulas} has no train.lst or im2latex_train.lst beside it.")
            log.warning("%s has no %s.lst, so there is no %s split", folder, list_name, split)
            continue
        if not (entries := numbered_lines(_read_im2latex_file(path))):
            log.warning("%s is empty, so there is no %s split", path, split)
        for number, line in entries:
            origin = f"{path}, line {number}"
            try:
                formula, name = _list_entry(line)
                if first_seen.setdefault(name, origin) != origin:
                    raise DataError(f"image {name} is already listed at {first_seen[name]}")
                if name not in images:
                    raise DataError(f"there is no such image as {image_folder / name}.png")
                equation = _equation_at(lines, formula, formulas)
            except DataError as error:
                problems.add(origin, error)
                continue
            items.append(_item(images[name], folder, equation, f"{origin}, image {name}.png"))
            listed[_source(items[-1])] = split
    unlisted = [path.name for name, path in images.items() if name not in first_seen]
    report_left_out(image_folder, "image(s) that no list names", unlisted)
    return items


def _list_entry(line: str) -> tuple[int, str]:
    match = re.match(r"\s*(\d{1,18})\s+(\S+?)(?:\.png)?(?:\s|$)", line, re.IGNORECASE)
    if not match:
        raise DataError(f"expected 'line image render', as in '0 60ee7 basic', not {line[:60]!r}")
    return int(match[1]), match[2]


def _is_png(path: Path) -> bool:
    return extension(path) == "png"


def _pix2tex_folders(folder: Path) -> list[tuple[Path, str | None]]:
    """The folders of images, each with the split that its name gives."""
    images = _subfolder(folder, "images")
    if images and any(map(_is_png, visible_files(images, recursive=False))):
        for name in next(walk(folder)).folders:
            files = visible_files(folder / name, recursive=False) if usual_split(name) else []
            if any(map(_is_png, files)):
                raise DataError(
                    f"{folder} has images in both {images.name}/ and {name}/. Move one of the two "
                    f"away: {images.name}/ is split at random, and folders of splits are kept."
                )
        return [(images, None)]
    return [
        (parent / name, usual_split(name))
        for parent in filter(None, (folder, images))
        for name in next(walk(parent)).folders
        if usual_split(name)
    ]


def _read_pix2tex(
    formulas: Path,
    image_folders: list[tuple[Path, str | None]],
    listed: dict[str, str],
    problems: Problems,
) -> list[Item]:
    lines = read_document(formulas).rstrip().split("\n")
    items = []
    splits_of: dict[int, set[str | None]] = defaultdict(set)
    for image_folder, split in image_folders:
        files = visible_files(image_folder, recursive=False)
        for image in filter(_is_png, files):
            try:
                if not image.stem.isdecimal():
                    raise DataError(f"its name is not the number of a line of {formulas.name}")
                splits_of[int(image.stem)].add(split)
                equation = _equation_at(lines, int(image.stem), formulas)
            except DataError as error:
                problems.add(image, error)
                continue
            items.append(_item(image, formulas.parent, equation, str(image)))
            if split:
                listed[_source(items[-1])] = split
        report_ignored(image_folder, "that are not PNG", [p for p in files if not _is_png(p)])
    if shared := [f"{number}.png" for number, splits in splits_of.items() if len(splits) > 1]:
        raise DataError(
            f"{len(shared):,} formula(s) are in several splits: {some(shared)}. Every folder "
            f"counts the lines of the one {formulas}, so keep each number in one folder."
        )
    unpictured = [
        f"line {number + 1} ({number}.png)"
        for number, line in enumerate(lines)
        if number not in splits_of and line.strip()
    ]
    report_left_out(formulas, "formula(s) without an image", unpictured)
    return items
