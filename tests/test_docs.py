"""The manual's examples run, its links resolve, and its reference is complete."""

import inspect
import itertools
import json
import os
import re
import runpy
import shlex
import subprocess
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile

import wdsload
from tests.support.images import picture
from tests.support.raw_sources import write_video
from tests.support.warm import warm_python

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
RUN = "python", "bash"
EXAMPLE = re.compile(r"^\s*(\$ )?(wdsload [a-z]|python3? )|\bwdsload\.\w+[(.]|^import ", re.M)
CANNOT_RUN = re.compile(
    r"""pip\ install | -m\ (venv|build|pytest) | setup\.py | micromamba  # installs or builds
    | scripts/ | docker\ | torchrun | --ray  # needs the repository or a cluster
    | cuda | nvjpeg  # needs a GPU
    | \Awdsload\ demo\n\Z  # trains a network; tests/cli/test_demo.py runs it
    """,
    re.VERBOSE,
)

# One process for a page, so that its blocks share their names and import torch once.
DRIVER = """
import json, subprocess, sys, types

page, blocks = json.loads(sys.argv.pop())
module = sys.modules["__main__"] = types.ModuleType("__main__")
for language, line, code in blocks:
    print(f"{page}, line {line}", flush=True)
    if language == "bash":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
    else:
        exec(compile("\\n" * line + code, page, "exec"), vars(module))
"""


class Block(NamedTuple):
    language: str
    line: int
    code: str


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            found[2],
            text.count("\n", 0, found.start()) + 1,
            re.sub(f"(?m)^{found[1]}", "", found[3]),
        )
        for found in FENCE.finditer(text)
    ]


def examples_of(page):
    return [block for block in blocks_of(page) if block.language in RUN]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def write_photos(folder):
    for number, (label, n) in enumerate(itertools.product(["bird", "cat", "dog"], range(8))):
        path = folder / label / f"{n}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(*((96, 64) if n % 2 else (64, 80)), seed=number).save(path)
        path.with_suffix(".txt").write_text(f"a photo of a {label}\n")


def write_speech(folder):
    folder.mkdir()
    for number, word in enumerate(["one", "two", "three", "four", "five", "six", "seven", "eight"]):
        tone = np.sin(np.arange(4410 * (number + 3)) * (number + 1) / 20) / 4
        soundfile.write(folder / f"{number}.flac", tone, 22050)
        (folder / f"{number}.txt").write_text(f"number {word}\n")


def write_yolo(folder):
    for number, split in enumerate(["train"] * 8 + ["val"] * 2):
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        picture(96, 64, seed=number).save(folder / f"images/{split}/{number}.jpg")
        (folder / f"labels/{split}/{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.4 0.6\n")
    (folder / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]\n")


def write_videos(folder):
    for label, n in itertools.product(["jump", "walk"], range(6)):
        frames = [np.full((48, 64, 3), 20 * n + 5 * at, np.uint8) for at in range(15)]
        write_video(folder / label / f"{n}.mp4", frames, rate=10)


def environment(folder, s3):
    programs = folder / "bin"
    programs.mkdir()
    for name, arguments in ("python", ""), ("wdsload", "-m wdsload"):
        script = f'#!/bin/sh\nexec {shlex.quote(warm_python())} {arguments} "$@"\n'
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return {
        **inherited,
        **s3.env,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "WDSLOAD_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
    }


@each([page for page in PAGES if examples_of(page)])
def test_the_examples_run(page, tmp_path, s3):
    write_photos(tmp_path / "work" / "photos")
    write_speech(tmp_path / "work" / "speech")
    write_yolo(tmp_path / "work" / "yolo")
    if page.name == "vision-language.md":  # from_pretrained takes a folder before the Hub
        from tests.support import tiny_qwen

        tiny_qwen.write_model(tmp_path / "work" / tiny_qwen.NAME)
    if "folder videos" in page.read_text():
        write_videos(tmp_path / "work" / "videos")
    result = subprocess.run(
        [warm_python(), "-c", DRIVER, json.dumps([str(page), examples_of(page)])],
        cwd=tmp_path / "work",
        env=environment(tmp_path, s3),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-6000:]


@each(PAGES)
def test_no_runnable_example_hides_as_text(page):
    assert "```" not in prose_of(page), "a fence is not closed"
    for language, line, code in blocks_of(page):
        assert language in (*RUN, "text", "json", "toml", "diff"), (
            f"line {line}: an unknown language"
        )
        if language not in RUN and EXAMPLE.search(code):
            assert CANNOT_RUN.search(code), f"line {line}: mark it as python or bash"


def test_pages_keep_to_their_own_part_of_the_bucket():
    owners = {}
    for page in PAGES:
        for block in examples_of(page):
            for folder in re.findall(r"s3://my-bucket/?([\w.-]*)", block.code):
                assert folder, f"{page.name} uses the whole bucket"
                assert owners.setdefault(folder, page) == page, f"{page.name} also uses {folder}"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def public_members():
    for name in wdsload.__all__:
        value = getattr(wdsload, name)
        yield name, value
        if inspect.ismodule(value):
            yield from ((member, None) for member in value.__all__)
        elif inspect.isclass(value) and not issubclass(value, Exception):
            members = vars(value).items()
            yield from ((n, v) for n, v in members if not n.startswith("_") and v is not None)


def written_signature(function):
    """The arguments and their defaults, without annotations or `self`."""
    arguments = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in arguments if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def test_the_reference_names_every_public_method_and_argument():
    quoted = re.findall(r"`([^`]+)`", prose_of(ROOT / "docs/reference/api.md"))
    written = {re.sub(r"^wdsload\.", "", " ".join(text.split())) for text in quoted}
    wanted = {
        name + written_signature(value)
        if inspect.isfunction(value) or value is wdsload.ShardWriter
        else name
        for name, value in public_members()
    }
    assert wanted - written == set()


def test_the_speed_chart_shows_the_figures_of_the_readme():
    script = runpy.run_path(str(ROOT / "scripts" / "draw_speed.py"))
    races = script["read_races"]((ROOT / "README.md").read_text())
    assert races
    assert script["CHART"].read_text() == script["draw"](races), "run scripts/draw_speed.py"


def test_the_extras_that_the_manual_names_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = re.findall(r"wdsload\[([\w,-]+)\]", "".join(page.read_text() for page in PAGES))
    assert set(",".join(lists).split(",")) <= project["optional-dependencies"].keys()
