"""Work out whether targets were drawn on a photo as it is stored, or as its EXIF tag turns it."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Literal

from wdsload.errors import DataError
from wdsload.pack.reports import some

Way = Literal["stored", "upright"]


def add_drawn_on_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drawn-on",
        choices=("stored", "upright"),
        help="how the annotator saw photos that EXIF turns (default: as the sideways ones show)",
    )


def settle(given: Way | None, shown: Iterable[Way], unclear: Sequence[str], what: str) -> Way:
    """The way of the `unclear` photos, which fit both. One tool drew all, so the others tell."""
    ways = {given} if given else set(shown)
    if len(ways) == 1:
        return ways.pop()
    if not unclear:
        return "upright"
    raise DataError(
        f"{len(unclear):,} photo(s) have an EXIF tag that turns them, and their {what} fit them "
        f"either way: {some(unclear)}. {'The other photos disagree' if ways else 'No other tells'}"
        f". Look at one. If the {what} were drawn on the upright photo, as viewers show it, pass "
        "--drawn-on upright; if on its pixels as stored, --drawn-on stored."
    )
