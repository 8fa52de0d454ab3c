"""Kohya: the datasets of a musubi-tuner or sd-scripts config, with captions and controls."""

import argparse
import dataclasses
import json
import logging
import math
import os
from fractions import Fraction
from pathlib import Path

from wdsload.errors import DataError
from wdsload.ops.decode.video import FRAMES_TYPE
from wdsload.pack.checking import check_media
from wdsload.pack.files import extension
from wdsload.pack.items import Item
from wdsload.pack.keys import safe_keys
from wdsload.pack.options import PackOptions
from wdsload.pack.pack import pack
from wdsload.pack.problems import Problems
from wdsload.pack.random_splits import split_items
from wdsload.pack.reports import report_empty, some
from wdsload.pack.sources.kohya.config import DatasetConfig, read_config
from wdsload.pack.sources.kohya.files import CaptionedMedia, find_media
from wdsload.pack.sources.kohya.rules import CONTROL_SIZES_FILE, STEP, Settings, Size

HELP = "Pack the images and videos of a musubi-tuner or sd-scripts config (.toml or .json)."
EXAMPLE = """
    wdsload pack kohya dataset.toml shards
    wdsload pack kohya dataset.toml shards --target-fps 16
"""

log = logging.getLogger("wdsload")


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
    configs = read_config(Path(args.src), args.target_fps)
    datasets, items = [], []
    for number, config in enumerate(configs):
        found = _find(config, problems)
        has_control = any(entry.controls for entry in found)
        datasets.append(dataclasses.replace(config.settings, has_control=has_control))
        keys = safe_keys([os.path.splitext(entry.source)[0] for entry in found])
        # The recipe reads only the index, so the key carries the dataset's number.
        items += [_item(f"{number}_{key}", entry) for key, entry in zip(keys, found, strict=True)]

    kept: list[list[Item]] = [[] for _ in configs]
    control_sizes, sample_count = {}, 0
    for item in check_media(items, problems, options):
        number = int(item.key.partition("_")[0])
        try:
            if datasets[number].sizes_controls_apart:
                control_sizes[item.key] = _control_sizes(item, datasets[number])
            sample_count += _count_samples(item, datasets[number])
            kept[number].append(item)
        except DataError as error:
            problems.add(item.origin, error)
    problems.settle(options.on_error, sum(map(len, kept)))
    if not sample_count:
        raise DataError(f"{args.src} gives no samples, so there is nothing to pack.")

    splits: dict[str, list[Item]] = {"train": [], "val": []}
    for config, own in zip(configs, kept, strict=True):
        val = math.floor(Fraction(str(config.validation_split)) * len(own))
        seed = options.seed if config.validation_seed is None else config.validation_seed
        for name, chosen in split_items(own, seed, val=val).items():
            splits[name] += chosen
    _refuse_leak(splits)
    metadata = {"source": "kohya", "datasets": [settings.stored() for settings in datasets]}
    stored_sizes = json.dumps({"version": 1, "sizes": control_sizes}).encode()
    files = {CONTROL_SIZES_FILE: stored_sizes} if control_sizes else None
    return pack(splits, args.out, options, metadata=metadata, files=files)


def _refuse_leak(splits: dict[str, list[Item]]) -> None:
    """Datasets may share a folder, as for two resolutions, but must hold out the same images."""
    if not splits["val"]:
        return
    train, val = (
        {os.path.realpath(next(iter(item.fields.values()))) for item in splits[name]}
        for name in ("train", "val")
    )
    if shared := sorted(train & val):
        raise DataError(
            f"{len(shared):,} image(s) would be in both train and val: {some(shared)}. Give the "
            "datasets that share them the same validation_split and validation_seed."
        )


def _find(config: DatasetConfig, problems: Problems) -> list[CaptionedMedia]:
    known_problems, place = len(problems), config.listing or config.directory
    found = sorted(find_media(config, problems), key=lambda entry: (entry.source, entry.caption))
    if not found and len(problems) == known_problems:
        log.warning("%s has no %ss: %s is empty", place, config.settings.kind, config.name)
    blank = [entry.source for entry in found if not entry.caption.strip()]
    report_empty(f"caption in {place}", blank, len(found))
    return found


def _item(key: str, found: CaptionedMedia) -> Item:
    fields = {
        _field(found.media): found.media,
        "txt": found.caption,
        "json": {"source": found.source},
    }
    for number, control in enumerate(found.controls):
        fields[f"control{f'_{number}' if number else ''}.{_field(control)}"] = control
    return Item(key, fields, found.origin, path=found.source)


def _control_sizes(item: Item, settings: Settings) -> list[Size]:
    sizes = [settings.control_size(*size[:2]) for name, size in item.media.items() if "." in name]
    if not all(map(min, sizes)):
        raise DataError(f"a side of its control would be under {STEP} pixels")
    return sizes


def _field(path: Path) -> str:
    return FRAMES_TYPE if path.is_dir() else extension(path)


def _count_samples(item: Item, settings: Settings) -> int:
    width, height, frames = next(size for name, size in item.media.items() if "." not in name)
    if not min(settings.bucket_for(width, height)):
        raise DataError(
            f"it is {width}x{height}, and with bucket_no_upscale "
            f"no side may be under {settings.step}"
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


def _frame_rate(text: str) -> str:
    try:
        if (rate := Fraction(text)) > 0:
            return str(rate)
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a rate above 0, such as 16 or 24000/1001")
