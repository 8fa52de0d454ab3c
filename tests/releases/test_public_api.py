"""Every released name, argument, flag and documented module path is still there, unchanged."""

import re
from pathlib import Path

from tests.support.public_api import MODULES, public_api

ROOT = Path(__file__).resolve().parents[2]
RELEASED = set((ROOT / "tests" / "fixtures" / "released-api.txt").read_text().splitlines())
# Each released name that was given up on purpose, and the name that took its place, if one did.
BREAKS = {"wdsload.stages.video.Video": "wdsload.Video"}


def as_today(fact):
    """None for a fact about a name that is gone."""
    for old, new in BREAKS.items():
        if re.match(rf"{re.escape(old)}(?![\w-])", fact):
            return new and new + fact.removeprefix(old)
    return fact


def test_nothing_released_is_gone_or_changed():
    assert sorted({*map(as_today, RELEASED)} - {None, *public_api(MODULES)}) == []


def test_each_break_is_of_a_released_name_and_in_the_changelog():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for old, new in BREAKS.items():
        assert old in RELEASED and old in changelog and (new or "") in changelog


def test_every_dotted_name_in_the_manual_is_listed():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages)
    named = set(re.findall(r"(?<![/\w.-])wdsload(?:\.\w+)+", text))
    files = {"wdsload.json", "wdsload.unfinished", "wdsload.origins"}
    assert sorted(named - files - set(MODULES) - set(public_api(MODULES))) == []
