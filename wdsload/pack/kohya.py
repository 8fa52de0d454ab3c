"""Kohya: the image and video datasets of a musubi-tuner config, with captions and controls."""

import argparse
import dataclasses
import logging
import os
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.errors import DataError
from wdsload.ops.video import FRAMES_TYPE
from wdsload.pack.items import Item, safe_keys, visible_files, walk
from wdsload.pack.kohya_config import DatasetConfig, parse_json, read_config
from wdsload.pack.kohya_rules import STEP, Settings
from wdsload.pack.packer import PackOptions, check_media, pack
from wdsload.pack.problems import Problems
from wdsload.pack.text import (
    extension,
    find_path,
    numbered_lines,
    read_document,
    read_text,
    report_ignored,
    report_misspelt,
)

HELP = "Pack the image and video datasets of a musubi-tuner config (.toml or .json)."
EXAMPLE = """
    wdsload pack kohya dataset.toml shards
    wdsload pack kohya dataset.toml shards --target-fps 16
"""
DEFAULT_SEED = 0

EXTENSIONS = {
    "image": ("png", "jpg", "jpeg", "webp", "bmp", "avif"),
    "video": ("mp4", "webm", "avi", "mkv", "mov", "flv", "wmv", "m4v", "mpg", "mpeg"),
}

log = logging.getLogger("wdsload")


class _Found(NamedTuple):
    source: str
    caption: str
    media: Path
    control: Path | None
    origin: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target-fps",
        type=_frame_rate,
        default="24",
        metavar="R",
        help="the model's frame rate, used where a dataset gives source_fps (default: 24)",
    )


def run(args: argparse.Namespace, options: PackOptions) -> dict[str, int]:
    problems = Problems()
    datasets, items = [], []
    for number, config in enumerate(read_config(Path(args.src), args.target_fps)):
        known_problems = len(problems)
        read = _read_list if config.is_list else _read_directory
        found = sorted(read(config, problems), key=lambda entry: (entry.source, entry.caption))
        if not found and len(problems) == known_problems:
            log.warning(
                "%s has no %ss: datasets[%d] is empty", config.media, config.settings.kind, number
            )
        has_control = any(entry.control for entry in found)
        datasets.append(dataclasses.replace(config.settings, has_control=has_control))
        keys = safe_keys([os.path.splitext(entry.source)[0] for entry in found])
        # The recipe plans from the index alone, so the key carries the dataset's number.
        items += [_item(f"{number}_{key}", entry) for key, entry in zip(keys, found, strict=True)]

    kept, sample_count = [], 0
    for item in check_media(items, problems, options):
        try:
            sample_count += _count_samples(item, datasets[int(item.key.partition("_")[0])])
            kept.append(item)
        except DataError as error:
            problems.add(item.origin, error)
    problems.settle(options.on_error)
    if not sample_count:
        raise DataError(f"{args.src} gives no samples, so there is nothing to pack.")
    metadata = {"source": "kohya", "datasets": [dataclasses.asdict(entry) for entry in datasets]}
    return pack({"train": kept}, args.out, options, metadata=metadata)


def _item(key: str, found: _Found) -> Item:
    fields = {
        _field(found.media): found.media,
        "txt": found.caption,
        "json": {"source": found.source},
    }
    if found.control:
        fields[f"control.{_field(found.control)}"] = found.control
    return Item(key, fields, found.origin)


def _field(path: Path) -> str:
    return FRAMES_TYPE if path.is_dir() else extension(path)


def _count_samples(item: Item, settings: Settings) -> int:
    width, height, frames = next(size for name, size in item.media.items() if "." not in name)
    if not min(settings.bucket_for(width, height)):
        raise DataError(
            f"it is {width}x{height}, and with bucket_no_upscale no side may be under {STEP}"
        )
    if settings.kind == "image":
        return 1
    windows = settings.windows(frames)
    if not windows:
        log.warning(
            "%s is too short and gives no sample: it has %d frames%s, and target_frames is %s",
            item.origin,
            settings.kept_count(frames),
            " at the target rate" if settings.source_fps else "",
            list(settings.target_frames),
        )
    return len(windows)


def _read_directory(config: DatasetConfig, problems: Problems) -> Iterator[_Found]:
    kind, ending = config.settings.kind, config.settings.caption_extension
    files = visible_files(config.media, recursive=False)
    captions = {p.name[: -len(ending)]: p for p in files if p.name.lower().endswith(ending.lower())}
    controls = _Controls(config.control_directory, kind) if config.control_directory else None
    media = [path for path in files if extension(path) in EXTENSIONS[kind]]
    for path in media:
        causes, caption = [], ""
        if path.stem not in captions:
            causes.append(f"its caption {path.stem}{ending} is missing")
        else:
            try:
                caption = read_text(captions[path.stem]).strip()
            except DataError as error:
                causes.append(f"its caption {captions[path.stem].name}: {error}")
        control = controls.match(path) if controls else None
        if controls and not control:
            causes.append(f"{config.control_directory} has no control named {path.stem}")
        for cause in causes:
            problems.add(path, cause)
        if not causes:
            yield _Found(path.name, caption, path, control, str(path))
    used = {*media, *(captions.get(path.stem) for path in media)}
    unused = [path for path in files if path not in used]
    report_ignored(config.media, f"that are no {kind} or its caption", unused)
    if folders := next(walk(config.media)).folders:
        log.warning("%s: ignored %d folder(s), as a directory is flat", config.media, len(folders))


class _Controls:
    def __init__(self, folder: Path, kind: str) -> None:
        listing = next(walk(folder))
        files = [folder / name for name in listing.files if extension(name) in EXTENSIONS[kind]]
        self._by_name = {(path.stem, extension(path)): path for path in files}
        self._by_stem = {path.stem: path for path in reversed(files)}
        if kind == "video":
            self._by_stem |= {name: folder / name for name in listing.folders}

    def match(self, path: Path) -> Path | None:
        return self._by_name.get((path.stem, extension(path))) or self._by_stem.get(path.stem)


def _read_list(config: DatasetConfig, problems: Problems) -> Iterator[_Found]:
    path, kind = config.media, config.settings.kind
    entries = {}
    for number, line in numbered_lines(read_document(path)):
        try:
            entry = parse_json(line.lstrip("\ufeff"))  # joined files keep their marks
            if not isinstance(entry, dict):
                raise ValueError("it is another kind of value")
            entries[number] = {key.lower(): value for key, value in entry.items()}
            if len(entries[number]) < len(entry):
                del entries[number]
                raise ValueError("two of its keys differ only in letter case")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            problems.add(f"{path}, line {number}", f"a line must be one JSON object: {cause}")
    keys = (key for entry in entries.values() for key in entry if key != f"{kind}_path")
    report_misspelt(path, keys, ["control_path"])
    with_control = next((n for n, e in entries.items() if e.get("control_path") is not None), None)
    for number, entry in entries.items():
        origin = f"{path}, line {number}"
        try:
            source, caption = _text_in(entry, f"{kind}_path"), _text_in(entry, "caption")
            media, control = _locate(source, path, kind), None
            if with_control and entry.get("control_path") is None:
                raise DataError(
                    f"it has no 'control_path', but line {with_control} has: all or none must"
                )
            if with_control:
                control = _locate(_text_in(entry, "control_path"), path, kind)
        except DataError as error:
            problems.add(origin, error)
        else:
            yield _Found(source, caption, media, control, f"{origin}, {source}")


def _text_in(entry: dict[str, Any], key: str) -> str:
    if key not in entry:
        raise DataError(f"there is no {key!r} among its keys, {list(entry)}")
    value = entry[key]
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise DataError(f"{key!r} must be text, not {value!r}")
    return value


def _locate(written: str, listing: Path, kind: str) -> Path:
    path = find_path(written, [listing.parent, Path()])
    if path is None:
        raise DataError(f"{written!r} is neither in {listing.parent} nor in the working directory")
    if kind == "video" and path.is_dir():
        return path
    if path.is_dir() or extension(path) not in EXTENSIONS[kind]:
        raise DataError(f"{written!r} is no {kind} file ({', '.join(EXTENSIONS[kind])})")
    return path


def _frame_rate(text: str) -> str:
    try:
        if (rate := Fraction(text)) > 0:
            return str(rate)
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate above 0, such as 16 or 24000/1001")
