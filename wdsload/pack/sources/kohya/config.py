"""Read a musubi-tuner or sd-scripts dataset config. All its faults are reported together."""

import dataclasses
import difflib
import json
import logging
import math
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.common.text import parse_json
from wdsload.errors import DataError, UsageError
from wdsload.pack.files import extension, find_path
from wdsload.pack.problems import refuse_all
from wdsload.pack.sources.kohya import keys
from wdsload.pack.sources.kohya.keys import DATASET, GENERAL, MEDIA_KEYS, SUBSET, KeyUse
from wdsload.pack.sources.kohya.rules import STEP, Augmentation, Settings, buckets, clip_length
from wdsload.pack.text_files import read_document

log = logging.getLogger("wdsload")

_AUGMENTATION_KEYS = [field.name for field in dataclasses.fields(Augmentation)]


class DatasetConfig(NamedTuple):
    """Where the files of one dataset, or of one of sd-scripts' subsets, are."""

    name: str
    settings: Settings
    directory: Path | None
    listing: Path | None  # a JSONL file, or sd-scripts' metadata file
    control_directory: Path | None
    class_tokens: str | None = None
    validation_split: float = 0
    validation_seed: int | None = None


class _ConfigTable(NamedTuple):
    name: str
    level: str
    position: int  # among all the datasets and subsets of the file
    entries: dict[str, Any]


def read_config(path: Path, target_fps: str) -> list[DatasetConfig]:
    if extension(path) not in ("toml", "json"):
        raise UsageError(f"{path}: a dataset config must be a .toml or .json file.")
    reader = _ConfigReader(path, target_fps)
    datasets = list(reader.datasets())
    refuse_all(f"{path} has {len(reader.faults)} fault(s)", reader.faults)
    return datasets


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


def _unknown(key: str, known: list[str]) -> str:
    """Only a slip of the pen gets a suggestion: a longer name means something else."""
    alike = [name for name in known if abs(len(name) - len(key)) <= 3]
    nearest = difflib.get_close_matches(key.lower(), alike, 1, 0.8)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"The keys are {', '.join(known)}"
    return f"unknown key {key!r}. {advice}"


class _ConfigReader:
    """Resolves one config. It goes on after a fault, so that `faults` ends up with them all."""

    def __init__(self, path: Path, target_fps: str) -> None:
        self._path, self._target_fps = path, target_fps
        self._text = read_document(path)
        self._rules = keys.MUSUBI_TUNER
        self.faults: list[str] = []

    def datasets(self) -> Iterator[DatasetConfig]:
        top = _ConfigTable("", "", 0, _parse(self._path, self._text))
        for key in top.entries:
            if key in keys.MUSUBI_TUNER | keys.SD_SCRIPTS:
                self._add(top, key, f"{key!r} must stand under [general] or [[datasets]]")
            elif key not in ("general", "datasets"):
                self._add(top, key, _unknown(key, ["general", "datasets"]))
        if not isinstance(general := top.entries.get("general", {}), dict):
            self._add(top, "general", "'general' must be one table, written [general]")
            general = {}
        tables = self._tables(top, "datasets", "[[datasets]]")
        has_subsets = any("subsets" in entries for entries in tables)
        if has_subsets:
            self._rules = keys.SD_SCRIPTS
        general = self._valid(_ConfigTable("general", GENERAL, 0, general))
        position = 0
        for number, entries in enumerate(tables):
            table = _ConfigTable(f"datasets[{number}]", DATASET, position, entries)
            subsets = self._tables(table, "subsets", "[[datasets.subsets]]") if has_subsets else []
            values = general | self._valid(table)
            if has_subsets:
                yield from self._subsets(table, number, values, subsets)
            else:
                yield from self._dataset(table, values)
            position += 1 + len(subsets)

    def _tables(self, table: _ConfigTable, key: str, header: str) -> list[dict[str, Any]]:
        tables = table.entries.get(key)
        if isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables):
            return tables
        self._add(table, key, f"{key!r} must be a list of tables, each {header}")
        return []

    def _dataset(self, table: _ConfigTable, values: dict[str, Any]) -> Iterator[DatasetConfig]:
        given = [key for key in MEDIA_KEYS if key in table.entries]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            self._add(
                table, "", f"it needs exactly one of {', '.join(MEDIA_KEYS)}, but has {found}"
            )
            return
        media, control = self._find(table, given[0], values), None
        is_list = given[0].endswith("jsonl_file")
        if is_list and "control_directory" in values:
            cause = "'control_directory' goes with a directory; JSONL lines take 'control_path'"
            self._add(table, "control_directory", cause)
        else:
            control = self._find(table, "control_directory", values)
        if values.get("multiple_target"):
            cause = (
                "wdsload cannot honour 'multiple_target': its layers need their alpha, and the "
                "recipe gives RGB. Write them with wdsload.ShardWriter, a field for each layer"
            )
            self._add(table, "multiple_target", cause)
        settings = self._settings(table, given[0][:5], values)
        if settings.enable_bucket and not buckets(math.prod(settings.resolution)):
            self._add(table, "resolution", f"'resolution' must be at least {STEP} for buckets")
        directory, listing = (None, media) if is_list else (media, None)
        yield DatasetConfig(table.name, settings, directory, listing, control)

    def _subsets(
        self, dataset: _ConfigTable, number: int, shared: dict[str, Any], subsets: list[Any]
    ) -> Iterator[DatasetConfig]:
        shared = keys.SD_SCRIPTS_DEFAULTS | shared
        if "resolution" not in shared | dataset.entries:
            cause = "it has no 'resolution'. Add what --resolution was, as in resolution = 512"
            self._add(dataset, "", cause)
        if shared["min_bucket_reso"] > shared["max_bucket_reso"]:
            self._add(dataset, "min_bucket_reso", "'min_bucket_reso' is above 'max_bucket_reso'")
        seen = set()
        for at, entries in enumerate(subsets):
            name = f"{dataset.name}.subsets[{at}]"
            table = _ConfigTable(name, SUBSET, dataset.position + 1 + at, entries)
            values = shared | self._valid(table)
            if "image_dir" not in entries and "metadata_file" not in entries:
                self._add(table, "", "it needs 'image_dir' or 'metadata_file'")
            directory, listing, control = (
                self._find(table, key, values)
                for key in ("image_dir", "metadata_file", "conditioning_data_dir")
            )
            if (files := listing or directory) is None:
                continue
            if files.resolve() in seen or values.get("num_repeats") == 0:
                why = "an earlier subset has it" if files.resolve() in seen else "num_repeats is 0"
                log.warning("%s: %s is left out, as %s", self._place(table, ""), files, why)
                continue
            seen.add(files.resolve())
            settings = self._settings(table, "image", values)
            yield DatasetConfig(
                name,
                dataclasses.replace(settings, subset_of=number),
                directory,
                listing,
                control,
                values.get("class_tokens"),
                0 if settings.is_reg else values.get("validation_split", 0),
                values.get("validation_seed"),
            )

    def _valid(self, table: _ConfigTable) -> dict[str, Any]:
        kinds = {key[:5] for key in MEDIA_KEYS if key in table.entries}
        valid = {}
        for key, value in table.entries.items():
            rule = self._rules.get(key)
            if key == "subsets" and table.level == DATASET:
                continue
            if rule is None:
                self._add(table, key, self._foreign(key, table))
            elif table.level not in rule.places:
                cause = f"{key!r} belongs in {rule.places[-1]}, not in {table.level}"
                self._add(table, key, cause)
            elif rule.kind and kinds and rule.kind not in kinds:
                self._add(table, key, f"{key!r} is for {rule.kind} datasets only")
            elif not rule.accepts(value):
                self._add(table, key, f"{key!r} must be {rule.expected}, not {value!r}")
            elif rule.use is KeyUse.UNHONOURED and value:
                self._add(table, key, f"wdsload cannot honour {key!r}. Remove it to train without")
            else:
                valid[keys.FORMER_NAMES.get(key, key)] = value
        return valid

    def _foreign(self, key: str, table: _ConfigTable) -> str:
        if key in keys.SD_SCRIPTS:
            return (
                f"{key!r} is a key of sd-scripts, but without [[datasets.subsets]] this is a "
                "musubi-tuner config. Remove the key, or name each image_dir in a subset"
            )
        if key in keys.MUSUBI_TUNER:
            return (
                f"{key!r} is a key of musubi-tuner, but with [[datasets.subsets]] this is an "
                "sd-scripts config, where a subset's folder is its image_dir"
            )
        fitting = (name for name, rule in self._rules.items() if table.level in rule.places)
        return _unknown(key, [name for name in fitting if name not in keys.FORMER_NAMES])

    def _settings(self, table: _ConfigTable, kind: str, values: dict[str, Any]) -> Settings:
        uses = {key: self._rules[key].use for key in values}
        chosen = {key: values[key] for key in values if uses[key] is KeyUse.HONOURED}
        kept = {key: values[key] for key in values if uses[key] in (KeyUse.KEPT, KeyUse.UNHONOURED)}
        augmentation = {key: chosen.pop(key) for key in _AUGMENTATION_KEYS if key in chosen}
        for key in "resolution", "control_resolution":
            if isinstance(chosen.get(key), int):
                chosen[key] = [chosen[key]] * 2
        if "caption_extension" in chosen:
            chosen["caption_extension"] = "." + chosen["caption_extension"].removeprefix(".")
        if "frame_extraction" in chosen:
            chosen["frame_extraction"] = chosen["frame_extraction"].lower()
        if typed := chosen.get("target_frames"):
            rounded = [clip_length(length) for length in typed]
            if rounded != typed and chosen.get("frame_extraction") != "full":
                place = self._place(table, "target_frames")
                log.warning(
                    "%s: target_frames %s are rounded down to %s (4n+1)", place, typed, rounded
                )
            chosen["target_frames"] = sorted(set(rounded))
        kept = json.loads(json.dumps(kept, default=str))  # TOML has dates, and JSON has none
        return Settings(
            kind, **chosen, augmentation=augmentation, kept=kept, target_fps=self._target_fps
        )

    def _find(self, table: _ConfigTable, key: str, values: dict[str, Any]) -> Path | None:
        if key not in values:
            return None
        found = find_path(values[key], [self._path.parent, Path()])
        kind = "file" if key.endswith("file") else "folder"
        if found is None or found.is_dir() != (kind == "folder"):
            where = f"{self._path.parent.absolute()} or the working directory"
            self._add(table, key, f"{key!r}: there is no {kind} {values[key]!r} in {where}")
            return None
        return found

    def _add(self, table: _ConfigTable, key: str, cause: str) -> None:
        self.faults.append(f"{self._place(table, key)}: {cause}")

    def _place(self, table: _ConfigTable, key: str) -> str:
        # Neither parser gives positions, so look for the key after the table's start.
        at = self._start_of(table)
        pattern = rf"""(?m)^(?:[^#\n]*?[ \t{{,.\["'])?{re.escape(key)}["']?\s*[=:\]]"""
        if key in table.entries and (match := re.search(pattern, self._text[at:])):
            at += match.start()
        line = self._text.count("\n", 0, at) + 1
        return ", ".join(filter(None, (str(self._path), f"line {line}", table.name)))

    def _start_of(self, table: _ConfigTable) -> int:
        if not table.level:
            return 0
        name = "general" if table.level == GENERAL else r"datasets(\.subsets)?"
        headers = re.finditer(rf"""(?m)^[ \t]*\[+\s*["']?{name}["']?\s*\]""", self._text)
        starts = [header.start() for header in headers]
        if not starts and (named := re.search(rf"""{name}["']?\s*[=:]""", self._text)):
            tokens = re.compile(r'"(?:\\.|[^"\\])*"|\{').finditer(self._text, named.end())
            starts = [token.start() for token in tokens if token[0] == "{"]
        return starts[table.position] if table.position < len(starts) else 0
