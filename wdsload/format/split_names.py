"""What people call a split, in the name of a folder or a tar, or in a table's cell."""

import re
from collections import defaultdict
from collections.abc import Collection

# A name becomes part of its shards' file names.
VALID_SPLIT = re.compile(r"[a-z0-9][a-z0-9_]{0,39}")

# Beside more other folders than this, "train" and "test" are words in a long list of classes.
MOST_STRAYS = 4

# The words that give a folder of tars its splits. Stored states depend on this list.
NAMES_OF_TARS = ("train", "validation", "valid", "val", "test", "dev")

# Each word, with the one of train, val and test that it comes to.
_USUAL = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "pred"), "test"),
}
_STORED_AS = {word: word for word in _USUAL} | {"training": "train", "testing": "test"}
_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+(?![a-z]))")
_JOINED = re.compile(f"({'|'.join(_USUAL)})(set|data)")


def usual_split(word: str) -> str | None:
    """For a source that has only train, val and test: `dev` is val."""
    return _USUAL.get(word.lower())


def split_called(word: str) -> str | None:
    """The split that a whole word stands for: `Training` is train, and `valid` stays valid."""
    return _STORED_AS.get(word.lower())


def may_name_held_out(text: str) -> bool:
    """A quick look at many names: False only if none has a split other than train."""
    lower = text.lower()
    return any(word in lower for word, split in _USUAL.items() if split != "train")


def split_in(name: str) -> tuple[str, str] | None:
    """The split in a name, and the rest of that name: `seg_train` gives train and `seg_*`."""
    pieces: list[str] = []
    for piece in map(str.lower, _WORD.split(name)):
        pieces += joined.groups() if (joined := _JOINED.fullmatch(piece)) else [piece]
    found = [piece for piece in pieces if piece in _STORED_AS]
    if len(found) != 1:
        return None
    return _STORED_AS[found[0]], "".join("*" if piece in found else piece for piece in pieces)


def split_named_in(name: str) -> str | None:
    return found[0] if (found := split_in(name)) else None


def split_folders(names: Collection[str]) -> dict[str, str]:
    """The split of each of those sibling folders whose names differ in nothing else.

    `bullet_train` beside `test_tube` is no split.
    """
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        if found := split_in(name):
            alike[found[1]][name] = found[0]
    return {
        name: split
        for rest, family in alike.items()
        if rest == "*" or len(set(family.values())) > 1
        for name, split in family.items()
    }


def are_all_splits(names: Collection[str]) -> bool:
    """Whether each folder is a split of its own. One alone must be train."""
    splits = list(split_folders(names).values())
    return len(set(splits)) == len(names) and (len(splits) > 1 or splits == ["train"])
