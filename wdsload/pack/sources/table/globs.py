"""Patterns with `*`, such as `frames/{id}/*.jpg`, which give each row a list of files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wdsload.errors import UsageError
from wdsload.pack.trees import FileTree

Pieces = tuple[str, ...]  # the text between a pattern's stars, with a row's cells filled in

_DIGITS = re.compile(r"(\d+)")


def matching_files(tree: FileTree, start: str, rows: Sequence[Pieces]) -> dict[Pieces, list[str]]:
    """The files of each row, with 2.jpg before 10.jpg. All lie in the folder `start`.

    The folder is listed once. A file is tried only on the rows whose most telling piece it holds.
    """
    found: dict[Pieces, list[str]] = {pieces: [] for pieces in rows}
    columns = [set(column) for column in zip(*found, strict=True)]
    telling = max(range(len(columns)), key=lambda at: len(columns[at]), default=0)
    by_piece = defaultdict(list)
    for pieces in found:
        by_piece[pieces[telling]].append(pieces)
    lengths = set(map(len, by_piece))
    for path in _paths(tree, start):
        held = {path[at : at + n] for n in lengths for at in range(len(path) - n + 1)}
        tried = itertools.chain.from_iterable(map(by_piece.__getitem__, held & by_piece.keys()))
        owners = sorted(pieces for pieces in tried if _fits(path, pieces))
        if len(owners) > 1:
            raise UsageError(
                f"--image: {path} fits two rows, as {'*'.join(owners[0])} and as "
                f"{'*'.join(owners[1])}. Write what stands between the cell and the *, as in "
                "'{id}_*.jpg'."
            )
        for pieces in owners:
            found[pieces].append(path)
    return {pieces: sorted(paths, key=_natural) for pieces, paths in found.items()}


def _paths(tree: FileTree, start: str) -> Iterator[str]:
    if start:
        tree = FileTree.at(start) if start.startswith("/") else tree.below(start[:-1])
    return (start + listing.prefix + name for listing in tree.walk() for name in listing.files)


def _fits(path: str, pieces: Pieces) -> bool:
    """A star stands for any text without a slash."""
    at = len(pieces[0])
    for piece in pieces[1:-1]:
        if (at := path.find(piece, at)) < 0:
            return False
        at += len(piece)
    has_ends = path.startswith(pieces[0]) and path.endswith(pieces[-1], at)
    return has_ends and path.count("/") == "".join(pieces).count("/")


def _natural(path: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(_DIGITS.split(path))]
