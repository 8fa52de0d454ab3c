"""The folders and names of the package show its design."""

import ast
from collections import defaultdict
from pathlib import Path

from tests.support.public_api import MODULES

PACKAGE = Path(__file__).resolve().parents[1] / "wdsload"
HOMES_OF_PUBLIC_CLASSES = {"loader", "pipeline"}


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(PACKAGE)))
    assert "Pipeline" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_top_holds_only_public_modules():
    public = {name.removeprefix("wdsload.") for name in MODULES} | HOMES_OF_PUBLIC_CLASSES
    assert {path.stem for path in PACKAGE.glob("*.py")} - public == {"__init__", "__main__"}
