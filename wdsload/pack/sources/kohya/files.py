"""Find the media, captions and controls of one kohya dataset."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.errors import DataError
from wdsload.pack.files import extension, find_path, visible_files, walk
from wdsload.pack.problems import Problems
from wdsload.pack.reports import report_ignored, report_left_out
from wdsload.pack.sources.kohya.config import DatasetConfig
from wdsload.pack.sources.kohya.rules import EXTENSIONS, Augmentation
from wdsload.pack.text_files import json_lines, read_json, read_text

log = logging.getLogger("wdsload")

_CONTROL_KEY = re.compile(r"control_path(?:_(\d{1,9}))?")
_NUMBERED = re.compile(r"(.*)_(\d+)", re.DOTALL)


class CaptionedMedia(NamedTuple):
    source: str
    caption: str
    media: Path
    controls: list[Path]
    origin: str


def find_media(config: DatasetConfig, problems: Problems) -> Iterator[CaptionedMedia]:
    if config.listing is None:
        assert config.directory
        return _read_directory(config.directory, config, problems)
    if config.settings.subset_of is None:
        return _read_list(config.listing, config.settings.kind, problems)
    return _read_metadata_file(config.listing, config, problems)


def _read_directory(
    folder: Path, config: DatasetConfig, problems: Problems
) -> Iterator[CaptionedMedia]:
    kind, ending = config.settings.kind, config.settings.caption_extension
    files = visible_files(folder, recursive=False)
    captions = {p.name[: -len(ending)]: p for p in files if p.name.lower().endswith(ending.lower())}
    others = {p.stem: p.suffix for p in files if extension(p) in ("txt", "caption")}
    media = [path for path in files if extension(path) in EXTENSIONS[kind]]
    controls = _match_controls(config, media, problems)
    for path in media:
        caption = None
        if path.stem in captions:
            try:
                caption = read_text(captions[path.stem]).strip()
            except DataError as error:
                problems.add(path, f"its caption {captions[path.stem].name}: {error}")
        elif (caption := config.class_tokens) is None:
            other = others.get(path.stem)
            problems.add(
                path,
                f"its caption {path.stem}{ending} is missing",
                kind=f"its caption, a {ending} file of the same name, is missing",
                cure=f'Set caption_extension = "{other}" in {config.name}' if other else "",
            )
        if caption is not None and path in controls:
            yield CaptionedMedia(path.name, caption, path, controls[path], str(path))
    used = {*media, *(captions.get(path.stem) for path in media)}
    unused = [path for path in files if path not in used]
    report_ignored(folder, f"that are no {kind} or its {ending} caption", unused)
    if folders := next(walk(folder)).folders:
        below = () if media else visible_files(folder, recursive=True)
        if found := next((p for p in below if extension(p) in EXTENSIONS[kind]), None):
            raise DataError(
                f"{config.name}: {folder} has {kind}s only in its subfolders, which are not read. "
                f"Name each of those in the config, such as {found.parent}."
            )
        log.warning("%s: ignored %d folder(s), as a directory is flat", folder, len(folders))


def _match_controls(
    config: DatasetConfig, media: Sequence[Path], problems: Problems
) -> dict[Path, list[Path]]:
    """The controls of `a.png` are `a.*`, then `a_0.*`, `a_1.*` and so on, by their numbers."""
    folder, kind = config.control_directory, config.settings.kind
    if folder is None:
        return {path: [] for path in media}
    listing = next(walk(folder))
    stems = {path.stem for path in media}
    named = [(name, folder / name) for name in listing.folders if kind == "video"]
    named += [(Path(n).stem, folder / n) for n in listing.files if extension(n) in EXTENSIONS[kind]]
    candidates: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for stem, path in named:
        numbered = kind == "image" and stem not in stems and _NUMBERED.fullmatch(stem)
        owner, number = (numbered[1], int(numbered[2])) if numbered else (stem, -1)
        candidates[owner][number].append(path)

    matched = {}
    for path in media:
        if own := candidates.get(path.stem):
            matched[path] = [
                next((p for p in same if extension(p) == extension(path)), same[0])
                for _, same in sorted(own.items())
            ]
        else:
            cause = f"{folder} has no control named {path.stem}"
            problems.add(path, cause, kind=f"{folder} has no control of its name")
    used = {control for controls in matched.values() for control in controls}
    unused = [path.name for _, path in named if path not in used]
    report_left_out(folder, f"control(s) that go with no {kind}", unused)
    return matched


def _read_list(path: Path, kind: str, problems: Problems) -> Iterator[CaptionedMedia]:
    entries = []
    for number, entry in json_lines(path, problems):
        if len(lowered := {key.lower(): value for key, value in entry.items()}) < len(entry):
            problems.add(f"{path}, line {number}", "two of its keys differ only in letter case")
        else:
            entries.append((number, lowered))
    _refuse_unread_files(path, kind, entries)
    with_control = next((number for number, e in entries if _control_keys(e)), None)
    folders = [path.parent, Path()]
    for number, entry in entries:
        origin = f"{path}, line {number}"
        try:
            source, caption = _text_in(entry, f"{kind}_path"), _text_in(entry, "caption")
            media = _locate(source, folders, kind)
            controls = [_locate(_text_in(entry, k), folders, kind) for k in _control_keys(entry)]
            if with_control and not controls:
                raise DataError(
                    f"it has no 'control_path', but line {with_control} has: all or none must"
                )
        except DataError as error:
            problems.add(origin, error)
        else:
            yield CaptionedMedia(source, caption, media, controls, f"{origin}, {source}")


def _refuse_unread_files(path: Path, kind: str, entries: list[tuple[int, dict[str, Any]]]) -> None:
    """Other keys are allowed, but not one that names a control or a layer in another way."""
    keys = dict.fromkeys(key for _, entry in entries for key in entry)
    for key in keys:
        if key == f"{kind}_path" or _CONTROL_KEY.fullmatch(key):
            continue
        is_misspelt = difflib.get_close_matches(key, ["control_path"], cutoff=0.8)
        if not (is_misspelt or key.startswith(("control", f"{kind}_path"))):
            continue
        for number, entry in entries:
            values = entry[key] if isinstance(entry.get(key), list) else [entry.get(key)]
            if any(extension(str(value)) in EXTENSIONS[kind] for value in values):
                raise DataError(
                    f"{path}, line {number}: the file under {key!r} would not be packed. Remove "
                    "that key, or name it control_path (several: control_path_0, control_path_1)."
                )


def _control_keys(entry: dict[str, Any]) -> list[str]:
    matches = (_CONTROL_KEY.fullmatch(key) for key, value in entry.items() if value is not None)
    return [m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1] or -1))]


def _read_metadata_file(
    path: Path, config: DatasetConfig, problems: Problems
) -> Iterator[CaptionedMedia]:
    """sd-scripts' fine-tuning list: an object of `{image: {caption, tags}}`, or such lines."""
    if extension(path) == "jsonl":
        entries = [(f"{path}, line {n}", entry) for n, entry in json_lines(path, problems)]
    else:
        entries = [
            (
                str(path),
                (entry if isinstance(entry, dict) else {"caption": entry}) | {"image_path": k},
            )
            for k, entry in read_json(path).items()
        ]
    text = Augmentation(**config.settings.augmentation)
    folders = [config.directory] if config.directory else [path.parent, Path()]
    found = []
    for origin, entry in entries:
        try:
            source = _text_in(entry, "image_path")
            origin += f", {source}"
            caption, tags = (
                _text_in(entry, k) if entry.get(k) else "" for k in ("caption", "tags")
            )
            endings = ("", *(f".{name}" for name in EXTENSIONS["image"]))  # a name may lack its own
            written = next((source + e for e in endings if find_path(source + e, folders)), source)
            media = _locate(written, folders, "image")
        except DataError as error:
            problems.add(origin, error)
            continue
        tags = tags.replace("\n", text.caption_separator)
        lines = [line for line in caption.split("\n") if line.strip()] or [""]
        caption = "\n".join(text.caption_separator.join(filter(None, (n, tags))) for n in lines)
        found.append(CaptionedMedia(source, caption, media, [], origin))
    controls = _match_controls(config, [entry.media for entry in found], problems)
    return (e._replace(controls=controls[e.media]) for e in found if e.media in controls)


def _text_in(entry: dict[str, Any], key: str) -> str:
    if key not in entry:
        raise DataError(f"there is no {key!r} among its keys, {list(entry)}")
    value = entry[key]
    if not isinstance(value, str) or value.encode(errors="ignore").decode() != value:
        raise DataError(f"{key!r} must be text, not {value!r}")
    return value


def _locate(written: str, folders: Sequence[Path], kind: str) -> Path:
    path = find_path(written, folders)
    if path is None:
        where = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
        raise DataError(f"there is no {written!r} in {where}")
    if kind == "video" and path.is_dir():
        return path
    if path.is_dir() or extension(path) not in EXTENSIONS[kind]:
        raise DataError(f"{written!r} is no {kind} file ({', '.join(EXTENSIONS[kind])})")
    return path
