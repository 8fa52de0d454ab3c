"""The folders and names of the package show its design."""

import ast
import graphlib
import re
from collections import Counter, defaultdict
from pathlib import Path

import wdsload
from tests.support.public_api import MODULES

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "wdsload"
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
NODES = {name: list(ast.walk(ast.parse(path.read_bytes()))) for name, path in PATHS.items()}
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
HOMES_OF_PUBLIC_CLASSES = {"loader", "pipeline"}
MOST_MODULES = 20


def imports_of(module):
    """Also those inside functions, and those that are only for types."""
    for node in NODES[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in PATHS)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names if node.module in PATHS else ():
                if (name := f"{node.module}.{alias.name}") in PATHS:
                    yield name
                elif name != "wdsload.__version__":
                    yield node.module


def rows_of_the_layers():
    """The row of each folder and module in the table of docs/architecture.md."""
    section = ARCHITECTURE.split("## The folders")[1]
    cells = re.findall(r"^\| (`.+?) \|", section.split("\n## ")[0], re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def top_of(module):
    return module.removeprefix("wdsload.").partition(".")[0]


def test_each_folder_imports_only_from_the_rows_below_it():
    rows = rows_of_the_layers()
    assert set(rows) == set(map(top_of, PATHS)) - {"wdsload", "__main__"}
    rows |= {"wdsload": -1, "__main__": -1}
    upward = [
        (module, imported)
        for module in PATHS
        for imported in imports_of(module)
        if top_of(imported) != top_of(module) and rows[top_of(imported)] <= rows[top_of(module)]
    ]
    assert upward == []


def test_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", ARCHITECTURE))
    assert "loader.py" in named
    assert {n for n in named if not ((PACKAGE / n).exists() or (ROOT / n).exists())} == set()


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in PATHS})
    assert set(order.static_order()) == set(PATHS)


def test_no_folder_has_too_many_modules():
    counts = Counter(path.parent for path in PATHS.values() if path.stem != "__init__")
    assert {folder.name: n for folder, n in counts.items() if n > MOST_MODULES} == {}


def test_each_public_verb_has_a_file_of_its_name():
    methods = (name for name, member in vars(wdsload.Pipeline).items() if callable(member))
    verbs = {name for name in methods if not name.startswith("_")} - {"read_file", "load"}
    verbs |= {"open", "mix", "blend", "compile", "index", "pack"}
    assert verbs - {path.stem for path in PATHS.values() if path.parent.name != "cli"} == set()


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for module, nodes in NODES.items():
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert "Pipeline" in homes
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_the_top_holds_only_public_modules():
    public = {name.removeprefix("wdsload.") for name in MODULES} | HOMES_OF_PUBLIC_CLASSES
    assert {path.stem for path in PACKAGE.glob("*.py")} - public == {"__init__", "__main__"}
