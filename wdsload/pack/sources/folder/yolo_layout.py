"""Find the label files, class names and splits of a YOLO folder."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from wdsload.common.text import decode_text, numbered_lines
from wdsload.dataset.class_lists import UNUSED
from wdsload.errors import DataError, UsageError
from wdsload.format.split_names import split_in
from wdsload.pack.files import media_field, without_extension
from wdsload.pack.reports import some
from wdsload.pack.sources.folder.roles import (
    ONE_SPLIT,
    SplitFolder,
    folder_of,
    known_splits,
    place_folders,
    subfolders,
)
from wdsload.pack.sources.folder.sorted_files import FolderFlags
from wdsload.pack.sources.folder.yolo_labels import MOST_CLASSES, YoloLabels
from wdsload.pack.trees import FileTree
from wdsload.storage import urls

log = logging.getLogger("wdsload")

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "labels/classes.txt")
_SPLIT_KEYS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test"]}
_LOOKS = 8  # files, of which one must read as labels


class YoloSettings(NamedTuple):
    """What a data.yaml says, or a plain list of names."""

    place: str = ""
    names: Sequence[str] = ()
    keypoints: tuple[int, int] = (0, 0)
    splits: dict[str, list[str]] = {}  # noqa: RUF012 (never changed)
    files: Sequence[str] = ()  # those of the source that it was read from


def label_files(images: Sequence[str], texts: Collection[str]) -> dict[str, str]:
    """The label of a/images/b/c.jpg is a/labels/b/c.txt."""
    by_stem = {without_extension(text): text for text in texts}
    found = {}
    for image in images if by_stem else ():
        above, folder, below = f"/{image}".rpartition("/images/")
        if folder and (text := by_stem.get(without_extension(f"{above}/labels/{below}"[1:]))):
            found[image] = text
    return found


def look_like_labels(tree: FileTree, texts: Sequence[str]) -> bool:
    for text in texts[:: len(texts) // _LOOKS + 1]:
        try:
            if YoloLabels("label", tree).objects(tree.read(text)[0]):
                return True
        except DataError:
            continue
    return False


def root_of(labels: dict[str, str]) -> str:
    """The folder that holds the splits, or `images` and `labels`."""
    root = ""
    for name in posixpath.commonpath([*labels, *labels.values()]).split("/"):
        if not name or split_in(name) or name == "images":
            break
        root += f"{name}/"
    return root


def lie_as_usual(labels: dict[str, str], root: str) -> bool:
    """With `images` at the top or in splits, and not in what may be class folders."""
    above = {f"/{image[len(root) :]}".rpartition("/images/")[0] for image in labels}
    return all(not folder or (folder.count("/") == 1 and split_in(folder)) for folder in above)


def read_settings(
    tree: FileTree, root: str, files: Collection[str], flags: FolderFlags
) -> YoloSettings:
    """From the file of --yolo, or else from one among `files` that lies in `root` or above."""
    if flags.yolo:
        folder = FileTree.at(urls.parent(flags.yolo), flags.storage_options)
        if not (settings := _from_yaml(folder, urls.basename(flags.yolo))):
            given = urls.redact(flags.yolo)
            raise DataError(f"--yolo {given}: it has no `names`, so it describes no YOLO folder.")
        return settings
    near = [f for f in files if media_field(f) in ("yaml", "yml") and root.startswith(folder_of(f))]
    usual = [f for f in near if f.rpartition("/")[2].lower() == "data.yaml"]
    found = [s._replace(files=[f]) for f in usual or near if (s := _from_yaml(tree, f))]
    if len(found) > 1:
        raise UsageError(
            f"{tree.shown} has several YOLO files. Choose one, as in --yolo {found[0].place}."
        )
    for name in (root + name for name in _NAME_LISTS if not found and root + name in files):
        names = [line.strip() for line in _text(tree, name).rstrip().split("\n")]
        return YoloSettings(tree.place(name), names, files=[name])
    return found[0] if found else YoloSettings()


def _text(tree: FileTree, name: str) -> str:
    try:
        return decode_text(tree.read(name)[0])
    except DataError as error:
        raise DataError(f"{tree.place(name)}: {error}.") from error


def _from_yaml(tree: FileTree, name: str) -> YoloSettings | None:
    import yaml

    place = tree.place(name)
    try:  # BaseLoader makes only text, lists and dicts, so classes named "no" or 007 stay so
        document = yaml.load(_text(tree, name), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{place} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document.keys() & {"names", "nc"}:
        return None
    shape = _listed(place, document, "kpt_shape") or ["0", "2"]
    if len(shape) != 2 or _whole(shape[0]) is None or shape[1] not in ("2", "3"):
        raise DataError(f"{place}: kpt_shape must be the number of keypoints, and then 2 or 3.")
    start = "".join(_listed(place, document, "path"))
    splits = {
        split: [f"{start}/{path}" for path in paths]
        for split, keys in _SPLIT_KEYS.items()
        if (paths := [path for key in keys for path in _listed(place, document, key)])
    }
    return YoloSettings(place, _names(place, document), (int(shape[0]), int(shape[1])), splits)


def _listed(place: str, document: dict[str, Any], key: str) -> list[str]:
    value = document.get(key, "")
    if isinstance(value, str):
        return [] if value in ("", "~", "null") else [value]
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise DataError(f"{place}: `{key}` must be one value, or a list of them.")
    return value


def _whole(text: object) -> int | None:
    is_whole = isinstance(text, str) and text.isdecimal() and len(text) < 9
    return int(str(text)) if is_whole and int(str(text)) < MOST_CLASSES else None


def _names(place: str, document: dict[str, Any]) -> list[str]:
    names, count = document.get("names"), _whole(document.get("nc"))
    if not names and count:
        return [str(number) for number in range(count)]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    by_id = {_whole(key): name for key, name in names.items()} if isinstance(names, dict) else {}
    if not by_id or None in by_id or not all(isinstance(name, str) for name in by_id.values()):
        raise DataError(
            f"{place}: `names` must be a list, such as [cat, dog], or give each id below "
            f"{MOST_CLASSES:,} its name, as in `0: cat`."
        )
    listed = [by_id.get(number, UNUSED) for number in range(max(n or 0 for n in by_id) + 1)]
    if count not in (None, len(by_id), len(listed)):
        raise DataError(f"{place}: `nc` is {count}, but it has {len(by_id)} names. Mend one.")
    return listed


def splits_by_folder(
    src: str, images: Sequence[str], root: str, given: Sequence[SplitFolder]
) -> dict[str, str]:
    """The split of each image that is in one, by --split or else by its folder's name."""
    folders = {folder: folder for folder in map(folder_of, images)}
    if not given:
        folders = {f: f"/{f[len(root) :]}".replace("/images/", "/")[1:] for f in folders}
        given = known_splits({*folders.values()})
        named = (split_in(name) for folder in folders.values() for name in folder.split("/"))
        if given == ONE_SPLIT and any(found and found[0] != "train" for found in named):
            raise UsageError(
                f"{src}: only some of the folders {some(sorted(folders))} are named as splits. "
                "Name each, as in --split train=FOLDER --split val=FOLDER."
            )
    placed = place_folders(folders.values(), given)
    return {i: role.split for i in images if (role := placed.get(folders[folder_of(i)]))}


def splits_by_settings(
    tree: FileTree, images: Sequence[str], root: str, settings: YoloSettings, texts: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """The split of each image that is in one, and the lists of images that were read for it."""
    inside = defaultdict(list)
    for image in images:
        folder = image
        while folder:
            folder = folder.rpartition("/")[0]
            inside[folder].append(image)
    every = set(images)
    split_of: dict[str, str] = {}
    lists = []
    for split, paths in settings.splits.items():
        own: list[str] = []
        for path in paths:
            if listed := _found(path, root, texts):
                lists.append(listed)
                lines = [line.strip() for _, line in numbered_lines(_text(tree, listed))]
                if lost := [line for line in lines if not _found(line, root, every)]:
                    raise DataError(
                        f"{tree.place(listed)} lists {len(lost):,} image(s) that are not in "
                        f"{tree.shown}: {some(lost)}. Add them, or remove their lines."
                    )
                own += (_found(line, root, every) for line in lines)
            elif (folder := _found(path, root, inside)) and not _is_too_wide(path, folder, inside):
                own += inside[folder]
            elif split == "train":
                raise DataError(
                    f"{settings.place}: {tree.shown} has no images at {path.lstrip('/')}. Mend "
                    "that line, or name the splits, as in --split train=FOLDER."
                )
            else:  # Roboflow names a test set even where there is none
                log.warning("%s: there are no images at %s", settings.place, path.lstrip("/"))
        if shared := [image for image in own if split_of.setdefault(image, split) != split]:
            log.warning(
                "%s: %s image(s) of %s are in %s too, and are packed only there: %s",
                *(settings.place, f"{len(shared):,}", split, split_of[shared[0]], some(shared)),
            )
    return split_of, lists


def _is_too_wide(written: str, found: str, folders: Collection[str]) -> bool:
    """Such as `images`, with its train and val, for a ../train/images that is not there."""
    *above, last = written.replace("\\", "/").rstrip("/").split("/")
    if not (above and split_in(above[-1])) or f"/{found}".endswith(f"/{above[-1]}/{last}"):
        return False
    return any(split_in(name) for name in subfolders(folders, f"{found}/"))


def _found(written: str, root: str, known: Collection[str]) -> str:
    """The longest end of a path that is known. Its start is another machine's, or Roboflow's ../"""
    parts = [part for part in written.replace("\\", "/").split("/") if part not in ("", ".")]
    starts = [root[:at] for at in range(len(root), -1, -1) if f"/{root}"[at] == "/"]
    ends = (start + "/".join(parts[at:]) for at in range(len(parts)) for start in starts)
    return next((end for end in ends if end in known), "")
