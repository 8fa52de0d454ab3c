"""Read and check a musubi-tuner dataset config. All its faults are reported together."""

import difflib
import json
import logging
import math
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.errors import DataError, UsageError
from wdsload.pack.kohya_rules import EXTRACTIONS, STEP, Settings, buckets, clip_length
from wdsload.pack.text import extension, find_path, read_document, refuse_all

log = logging.getLogger("wdsload")

_MOST_SIDE = 1 << 16


class DatasetConfig(NamedTuple):
    settings: Settings
    media: Path  # a directory, or a JSONL file if `is_list`
    is_list: bool
    control_directory: Path | None


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_resolution(value: Any) -> bool:
    sides = value if isinstance(value, list) else [value, value]
    return len(sides) == 2 and all(_is_count(side) and side <= _MOST_SIDE for side in sides)


_Rule = tuple[Callable[[Any], bool], str]
_COUNT: _Rule = (_is_count, "a whole number above 0")
_SWITCH: _Rule = (lambda value: isinstance(value, bool), "true or false, without quotes")
_TEXT: _Rule = (lambda value: isinstance(value, str) and bool(value.strip()), "text in quotes")

_SHARED: dict[str, _Rule] = {
    "resolution": (_is_resolution, f"[width, height] or one whole number, 1 to {_MOST_SIDE}"),
    "batch_size": _COUNT,
    "num_repeats": _COUNT,
    "caption_extension": _TEXT,
    "enable_bucket": _SWITCH,
    "bucket_no_upscale": _SWITCH,
}
_MEDIA = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_PATHS: dict[str, _Rule] = {
    **dict.fromkeys((*_MEDIA, "control_directory"), _TEXT),
    "cache_directory": (lambda value: isinstance(value, str), "text in quotes"),
}
_VIDEO_ONLY: dict[str, _Rule] = {
    "target_frames": (
        lambda value: isinstance(value, list) and bool(value) and all(map(_is_count, value)),
        "a list of whole numbers above 0",
    ),
    "frame_extraction": (
        lambda value: isinstance(value, str) and value.lower() in EXTRACTIONS,
        f"one of {', '.join(EXTRACTIONS)}",
    ),
    "frame_stride": _COUNT,
    "frame_sample": _COUNT,
    "max_frames": _COUNT,
    "source_fps": (lambda v: type(v) in (int, float) and 0 < v < math.inf, "a number above 0"),
}
_RULES = _SHARED | _PATHS | _VIDEO_ONLY


def read_config(path: Path, target_fps: str) -> list[DatasetConfig]:
    if extension(path) not in ("toml", "json"):
        raise UsageError(f"{path}: a dataset config must be a .toml or .json file.")
    text = read_document(path)
    document = _parse(path, text)
    checker = _Checker(path, text)
    for key in document:
        if key in _RULES:
            checker.add(None, key, f"{key!r} must stand under [general] or [[datasets]]")
        elif key not in ("general", "datasets"):
            checker.add(None, key, _unknown(key, ["general", "datasets"]))
    general, tables = document.get("general", {}), document.get("datasets")
    if not isinstance(general, dict):
        checker.add(None, "general", "'general' must be one table, written [general]")
        general = {}
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        checker.add(None, "datasets", "'datasets' must be a list of tables, each [[datasets]]")
        tables = []
    if any("subsets" in table for table in tables):
        raise DataError(
            f"{path} is in sd-scripts' dialect ([[datasets.subsets]]), not musubi-tuner's. Make "
            "each subset a [[datasets]] table of its own, with image_directory in place of "
            f"image_dir. The other keys to use are {', '.join(_SHARED)}."
        )

    general = checker.valid_entries("general", general)
    datasets = [checker.dataset(n, table, general, target_fps) for n, table in enumerate(tables)]
    refuse_all(f"{path} has {len(checker.faults)} fault(s)", checker.faults)
    return [dataset for dataset in datasets if dataset]


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text) if extension(path) == "toml" else parse_json(text)
    except (ValueError, RecursionError) as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else ""
        hint = f" The line is {line[:200]!r}." if line else ""
        hint += " Write a Windows path with / in place of \\." if "\\" in line else ""
        hint += " Use plain quotes, not curly ones." if re.search("[“”‘’]", line) else ""
        raise DataError(f"{path} is not valid {extension(path).upper()}: {error}.{hint}") from error
    if not isinstance(document, dict):
        raise DataError(f"{path} must hold one object, with a 'datasets' list.")
    return document


def parse_json(text: str) -> Any:
    """`json.loads`, except that a key given twice is an error and not a silent overwrite."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ValueError(f"the key {key!r} is given twice")
            table[key] = value
        return table

    return json.loads(text, object_pairs_hook=unique)


def _unknown(key: str, known: list[str]) -> str:
    nearest = difflib.get_close_matches(key.lower(), known, 1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"The keys are {', '.join(known)}"
    return f"unknown key {key!r}. {advice}"


_Table = int | str | None  # a dataset's number, "general", or the top level


class _Checker:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self.faults: list[str] = []

    def add(self, table: _Table, key: str | None, cause: str) -> None:
        self.faults.append(f"{self._place(table, key)}: {cause}")

    def _place(self, table: _Table, key: str | None) -> str:
        # Neither parser gives positions, so look for the key after the table's start.
        at = self._start_of(table)
        pattern = rf"""(?m)^(?:[^#\n]*?[ \t{{,.\["'])?{re.escape(key or "")}["']?\s*[=:\]]"""
        if key and (match := re.search(pattern, self._text[at:])):
            at += match.start()
        line = self._text.count("\n", 0, at) + 1
        name = f"datasets[{table}]" if isinstance(table, int) else table
        return ", ".join(filter(None, (str(self._path), f"line {line}", name)))

    def _start_of(self, table: _Table) -> int:
        if table is None:
            return 0
        name, number = ("datasets", table) if isinstance(table, int) else (table, 0)
        headers = re.finditer(rf"""(?m)^[ \t]*\[+\s*["']?{name}["']?\s*\]""", self._text)
        starts = [header.start() for header in headers]
        if not starts and (named := re.search(rf"""{name}["']?\s*[=:]""", self._text)):
            tokens = re.compile(r'"(?:\\.|[^"\\])*"|\{').finditer(self._text, named.end())
            starts = [token.start() for token in tokens if token[0] == "{"]
        return starts[number] if number < len(starts) else 0

    def valid_entries(self, table: int | str, entries: dict[str, Any]) -> dict[str, Any]:
        is_image = not any(key in entries for key in _MEDIA[2:]) and any(
            key in entries for key in _MEDIA[:2]
        )
        valid = {}
        for key, value in entries.items():
            if key not in _RULES:
                self.add(table, key, _unknown(key, list(_RULES)))
            elif table == "general" and key not in _SHARED:
                self.add(table, key, f"{key!r} belongs in a dataset, not in general")
            elif is_image and key in _VIDEO_ONLY:
                self.add(table, key, f"{key!r} is for video datasets only")
            elif not _RULES[key][0](value):
                self.add(table, key, f"{key!r} must be {_RULES[key][1]}, not {value!r}")
            else:
                valid[key] = value
        return valid

    def dataset(
        self, number: int, entries: dict[str, Any], general: dict[str, Any], target_fps: str
    ) -> DatasetConfig | None:
        values = general | self.valid_entries(number, entries)
        given = [key for key in _MEDIA if key in entries]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            self.add(number, None, f"it needs exactly one of {', '.join(_MEDIA)}, but has {found}")
            return None
        is_list = given[0].endswith("jsonl_file")
        media = self._find(number, given[0], values)
        control = None
        if is_list and "control_directory" in values:
            cause = "'control_directory' goes with a directory; JSONL lines take 'control_path'"
            self.add(number, "control_directory", cause)
        else:
            control = self._find(number, "control_directory", values)
        chosen = self._normalised(number, {k: v for k, v in values.items() if k not in _PATHS})
        settings = Settings(given[0][:5], control is not None, **chosen, target_fps=target_fps)
        if settings.enable_bucket and not buckets(math.prod(settings.resolution)):
            self.add(number, "resolution", f"'resolution' must be at least {STEP} for buckets")
        return DatasetConfig(settings, media, is_list, control) if media else None

    def _find(self, number: int, key: str, values: dict[str, Any]) -> Path | None:
        if key not in values:
            return None
        found = find_path(values[key], [self._path.parent, Path()])
        kind = "folder" if key.endswith("directory") else "file"
        if found is None or found.is_dir() != (kind == "folder"):
            where = f"{self._path.parent.absolute()} or the working directory"
            self.add(number, key, f"{key!r}: there is no {kind} {values[key]!r} in {where}")
            return None
        return found

    def _normalised(self, number: int, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(values.get("resolution"), int):
            values["resolution"] = [values["resolution"]] * 2
        if "caption_extension" in values:
            values["caption_extension"] = "." + values["caption_extension"].removeprefix(".")
        if "frame_extraction" in values:
            values["frame_extraction"] = values["frame_extraction"].lower()
        if "target_frames" in values:
            typed = values["target_frames"]
            rounded = [clip_length(length) for length in typed]
            if rounded != typed and values.get("frame_extraction") != "full":
                place = self._place(number, "target_frames")
                log.warning(
                    "%s: target_frames %s are rounded down to %s (4n+1)", place, typed, rounded
                )
            values["target_frames"] = sorted(set(rounded))
        return values
