"""Which kind of file makes a folder's samples: images, videos, sounds, or one extension."""

import re
from collections import defaultdict
from collections.abc import Iterable

from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import AUDIO_TYPES, IMAGE_TYPES, VIDEO_TYPES
from wdsload.pack.files import stored_field
from wdsload.pack.reports import some

MEDIA_KINDS = {"image": IMAGE_TYPES, "video": VIDEO_TYPES, "sound": AUDIO_TYPES}
_KIND_OF = {field: kind for kind, fields in MEDIA_KINDS.items() for field in fields}
_DESCRIBING = {"txt", "json", "jsonl", "xml", "csv", "tsv", "yaml", "yml", "md", "caption"}
_BUNDLES = {"parquet", "arrow", "jsonl", "tar", "tar.gz", "tgz", "zip"}  # each has many samples
_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog)(\..*)?|thumbs\.db|desktop\.ini", re.IGNORECASE
)
_FAR_MORE = 10


def kind_named(text: str) -> str:
    """What --kind means by a word such as `Videos` or `.NPY`."""
    word = text.lower().lstrip(".")
    word = {"audio": "sound", "text": "txt", "array": "npy"}.get(word, word)
    return word[:-1] if word[:-1] in MEDIA_KINDS else stored_field(f".{word}")


def noun(kind: str) -> str:
    return _KIND_OF.get(kind, kind if kind in MEDIA_KINDS else f"{kind} file")


def is_of_kind(name: str, kind: str) -> bool:
    """A README or licence is no sample among texts."""
    field = stored_field(name)
    if field in _KIND_OF:
        return kind in (field, _KIND_OF[field])
    return field == kind and not is_note(name)


def is_note(path: str) -> bool:
    return bool(_NOTE.fullmatch(path.rpartition("/")[2]))


def main_kind(src: str, paths: Iterable[str]) -> str:
    """The kind beside which all other files are plainly descriptions or strays."""
    files: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        if (field := stored_field(path)) in _KIND_OF or not is_note(path):
            files[_KIND_OF.get(field, field)].append(path)
    if not files:
        raise DataError(f"{src} holds no images, nor any other files to pack, at any depth.")
    kinds = sorted(files, key=lambda kind: (-len(files[kind]), kind))
    for kind in kinds:
        if all(_outweighs(files, kind, other) for other in kinds if other != kind):
            _refuse_bundles(src, kind, files[kind])
            return kind
    raise UsageError(
        f"{src} holds {some([f'{len(files[kind]):,} {noun(kind)}(s)' for kind in kinds])}, so "
        f"it is not clear which are the samples. Add --kind {kinds[0]} or --kind {kinds[1]}."
    )


def _rank(kind: str) -> int:
    """A file may describe one of a higher rank, as a caption does an image."""
    return 2 if kind in MEDIA_KINDS else 0 if kind in _DESCRIBING else 1


def _outweighs(files: dict[str, list[str]], kind: str, other: str) -> bool:
    if _accompanies(files, other, kind):
        return True
    is_odd = _are_odd if other == "image" else _are_strays  # a few images may be the dataset
    return is_odd(files[other], files[kind]) and not _accompanies(files, kind, other)


def _accompanies(files: dict[str, list[str]], kind: str, main: str) -> bool:
    own, mains = files[kind], files[main]
    if _rank(kind) >= _rank(main):  # a few films among photos, but not a thumbnail for each film
        return main == "image" and len(own) < len(mains)
    if len(own) <= 2 * len(mains) or (not _rank(kind) and not _are_strays(mains, own)):
        return True
    stems = set(map(_stem, own))
    return 2 * sum(_stem(path) in stems for path in mains) > len(mains)


def _are_strays(few: list[str], many: list[str]) -> bool:
    return len(many) >= _FAR_MORE * len(few) or _are_odd(few, many)


def _are_odd(few: list[str], many: list[str]) -> bool:
    """Such as a cover, or the figures above the class folders."""
    lie_above = not any("/" in path for path in few) and all("/" in path for path in many)
    return len(many) >= 2 * len(few) if lie_above else len(few) == 1 and len(many) > 2


def _stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


def _refuse_bundles(src: str, kind: str, paths: list[str]) -> None:
    is_table = kind in ("csv", "tsv", "json") and len(paths) <= 3 and "/" not in "".join(paths)
    if is_table or kind in _BUNDLES:
        raise UsageError(
            f"{src} holds tables or archives ({some(paths)}), which have many samples each. Pack "
            "a table with `wdsload pack table`, give a zip itself as SRC, and unpack any other "
            f"archive. If each file is one sample, add --kind {kind}."
        )
