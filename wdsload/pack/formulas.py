"""Formulas: images and their LaTeX, as pairs of files or in the im2latex or pix2tex layout."""

import argparse
import codecs
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wdsload.errors import DataError, UsageError
from wdsload.pack.flags import at_least
from wdsload.pack.items import Item, safe_keys, visible_files, walk
from wdsload.pack.packer import PackOptions, check_media, pack
from wdsload.pack.problems import Problems
from wdsload.pack.splitting import split_items
from wdsload.pack.text import (
    NotUtf8Error,
    decode_text,
    extension,
    numbered_lines,
    read_document,
    read_text,
    report_ignored,
    report_left_out,
)

HELP = "Pack formula images with their LaTeX, and train a BPE tokenizer on it."
EXAMPLE = """
    wdsload pack formulas pairs shards
    wdsload pack formulas im2latex-100k shards --vocab-size 8000
"""
DEFAULT_SEED = 0

SPECIAL_TOKENS = ("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]")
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


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    if args.vocab_size <= len(SPECIAL_TOKENS):
        raise UsageError(f"--vocab-size must be above {len(SPECIAL_TOKENS)}, the special tokens.")
    folder = Path(args.src)
    files = visible_files(folder, recursive=False)
    by_name = {path.name.lower(): path for path in files}
    problems = Problems()
    listed: dict[str, str] = {}  # an image's source -> its split, where the layout says
    if formulas := _im2latex_file(by_name, "formulas"):
        layout, items = "im2latex", _read_im2latex(formulas, by_name, listed, problems)
    elif "math.txt" in by_name and _subfolder(folder, "images"):
        layout, items = "pix2tex", _read_pix2tex(by_name["math.txt"], problems)
    else:
        layout, items = "pairs", _read_pairs(folder, files, problems)

    items.sort(key=_source)
    keys = safe_keys([Path(_source(item)).stem for item in items])
    for item, key in zip(items, keys, strict=True):
        item.key = key
    items = check_media(items, problems, options)
    problems.settle(options.on_error, len(items))

    if layout == "im2latex":
        splits = {name: [i for i in items if listed[_source(i)] == name] for name in _LISTS}
    else:
        splits = split_items(items, options.seed, val=len(items) // 20, test=len(items) // 20)
    if not splits["train"]:
        raise DataError(f"{folder} has no samples for train, which the tokenizer is trained on.")
    tokenizer = train_tokenizer([item.fields["txt"] for item in splits["train"]], args.vocab_size)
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


def train_tokenizer(equations: Sequence[str], vocab_size: int) -> bytes:
    """Return the JSON of a BPE tokenizer with at most `vocab_size` ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    # The trainer keeps every character whatever the limit, and drops ties in no fixed order.
    uses = Counter("".join("".join(equations).split()))
    room = vocab_size - len(SPECIAL_TOKENS)
    limits: dict[str, Any] = {}
    if len(uses) > room:
        commonest = sorted(uses, key=lambda letter: (-uses[letter], letter))[:room]
        limits = {"initial_alphabet": commonest, "limit_alphabet": room}
        log.warning(
            "--vocab-size %d leaves %d rare characters as [UNK]; %d would hold them all",
            *(vocab_size, len(uses) - room, len(uses) + len(SPECIAL_TOKENS)),
        )
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocab_size, sum(uses.values()) + len(uses) + len(SPECIAL_TOKENS)),
        special_tokens=list(SPECIAL_TOKENS),
        show_progress=False,
        **limits,
    )
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(equations, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer.enable_padding(pad_id=3, pad_token="[PAD]")
    return tokenizer.to_str().encode()


def _source(item: Item) -> str:
    return item.fields["json"]["source"]


def _item(image: Path, folder: Path, equation: str, origin: str) -> Item:
    source = image.relative_to(folder).as_posix()
    return Item("", {"png": image, "txt": equation, "json": {"source": source}}, origin)


def _read_pairs(folder: Path, files: list[Path], problems: Problems) -> list[Item]:
    images = [path for path in files if extension(path) == "png"]
    if not images:
        raise DataError(
            f"{folder} has no samples. It needs name.png beside name.tex, or formulas.lst with "
            "train.lst and the images (im2latex), or math.txt with images/N.png (pix2tex)."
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


def _read_pix2tex(formulas: Path, problems: Problems) -> list[Item]:
    folder = formulas.parent
    lines = read_document(formulas).rstrip().split("\n")
    image_folder = _subfolder(folder, "images") or folder
    files = visible_files(image_folder, recursive=False)
    items, pictured = [], set()
    for image in filter(_is_png, files):
        try:
            if not image.stem.isdecimal():
                raise DataError(f"its name is not the number of a line of {formulas.name}")
            pictured.add(int(image.stem))
            equation = _equation_at(lines, int(image.stem), formulas)
        except DataError as error:
            problems.add(image, error)
            continue
        items.append(_item(image, folder, equation, str(image)))
    report_ignored(image_folder, "that are not PNG", [p for p in files if not _is_png(p)])
    unpictured = [
        f"line {number + 1} ({number}.png)"
        for number, line in enumerate(lines)
        if number not in pictured and line.strip()
    ]
    report_left_out(formulas, "formula(s) without an image", unpictured)
    return items
