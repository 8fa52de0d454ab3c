"""Every released name, argument, flag and documented module path is still there, unchanged."""

import re
from pathlib import Path

from tests.support.public_api import MODULES, public_api

ROOT = Path(__file__).resolve().parents[1]
RELEASED = set((ROOT / "tests" / "fixtures" / "released-api.txt").read_text().splitlines())


def test_nothing_released_is_gone_or_changed():
    assert sorted(RELEASED - set(public_api(MODULES))) == []


def test_every_dotted_name_in_the_manual_is_listed():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages)
    named = set(re.findall(r"(?<![/\w.-])wdsload(?:\.\w+)+", text))
    files = {"wdsload.json", "wdsload.unfinished"}
    assert sorted(named - files - set(MODULES) - set(public_api(MODULES))) == []
