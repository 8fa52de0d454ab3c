"""Recognise folders such as HR and LR, whose files are the halves of pairs and not two classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from wdsload.format.split_names import split_named_in
from wdsload.pack.files import without_extension
from wdsload.pack.sources.folder.pairs import without_scale
from wdsload.pack.sources.folder.roles import folder_of

_FIRST, _SECOND = (
    re.compile(rf"(^|[ _-])({words})($|[ _-])", re.IGNORECASE)
    for words in (
        "hr|hq|high|normal|sharp|clean|clear|no_?rain|gt|targets?|outputs?|rgb|colou?r|images?",
        "lr|lq|low|bicubic|blur(red|ry)?|noisy|hazy|rainy?|inputs?|depths?",
    )
)
_SCALE_FOLDER = re.compile(r"/x\d/$", re.IGNORECASE)
_MOST_OTHERS = 4  # among more, a folder named "low" is a class like the others


class Pairing(NamedTuple):
    """Two folders side by side."""

    first: str  # its path, which ends in "/"
    second: str  # its name, and its subfolder if it has one for each scale
    are_namesakes: bool  # else the files have only their numbers in common


class _Siblings(NamedTuple):
    parent: str
    firsts: list[str]
    seconds: list[str]
    held: dict[str, list[str]]  # by each one's name, the folders in it that hold files


def find_pairings(filled: Collection[str], files: Iterable[str]) -> list[Pairing]:
    """Since cat/1.jpg and dog/1.jpg are no pair, both folders must be named as halves of one."""
    if not (candidates := list(_named_as_halves(filled))):
        return []
    stems = defaultdict(set)
    for path in files:
        stems[folder_of(path)].add(without_scale(without_extension(path.rpartition("/")[2])))
    return [pairing for siblings in candidates for pairing in _pairings(siblings, stems)]


def _named_as_halves(filled: Collection[str]) -> Iterator[_Siblings]:
    inside: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for folder in filled:
        parent = ""
        for name in folder.split("/")[:-1]:
            inside[parent][name].append(folder)
            parent += f"{name}/"
    for parent, held in inside.items():
        firsts = sorted(filter(_FIRST.search, held))
        seconds = sorted(name for name in held if _SECOND.search(name) and name not in firsts)
        if firsts and seconds and len(held) - len(firsts) - len(seconds) <= _MOST_OTHERS:
            yield _Siblings(parent, firsts, seconds, held)


def _pairings(siblings: _Siblings, stems: dict[str, set[str]]) -> Iterator[Pairing]:
    def stems_in(folders: list[str]) -> set[str]:
        return {stem for folder in folders for stem in stems[folder]}

    parent, firsts, seconds, held = siblings
    others = [stems_in(held[name]) for name in held if name not in (*firsts, *seconds)]
    for first in firsts:
        own = stems_in(held[first])
        if any(_are_numbered_alike(theirs, own) for theirs in others):
            continue  # low, medium and high are classes whose files count from 1
        split = split_named_in(first)
        for second in (name for name in seconds if split_named_in(name) == split):
            scales = sorted(filter(_SCALE_FOLDER.search, held[second]))
            parts = {folder[len(parent) : -1]: [folder] for folder in scales}
            for name, folders in (parts or {second: held[second]}).items():
                if _are_numbered_alike(theirs := stems_in(folders), own):
                    yield Pairing(f"{parent}{first}/", name, _are_mostly_in(theirs, own))


def _are_numbered_alike(theirs: set[str], own: set[str]) -> bool:
    """As rain-001 and norain-001 are. A stem without a number stands for itself."""
    return _are_mostly_in(*({re.sub(r"\D", "", s) or s for s in each} for each in (theirs, own)))


def _are_mostly_in(theirs: set[str], own: set[str]) -> bool:
    return 2 * len(theirs & own) > len(theirs)
