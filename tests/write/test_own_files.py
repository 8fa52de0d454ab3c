"""Every JSON file that wdsload reads back: damage is mended, or named, but never a raw error."""

import itertools
import json
import shutil
import sys

import pytest

import wdsload
from tests.support.packing import run
from tests.support.shards import numbered, write_packed, write_tars
from wdsload.dataset.indexer import shared_tasks


def variants(value):
    """With each part in turn left out, or of another type."""
    yield from (other for other in (None, "x", [7]) if other != value)
    if isinstance(value, dict):
        for key in value:
            yield {name: value[name] for name in value if name != key}
            yield from (value | {key: inner} for inner in variants(value[key]))
    elif isinstance(value, list) and value:
        yield from ([inner, *value[1:]] for inner in variants(value[0]))


def damaged(content):
    yield from (b"", content[:-9], b"\xff" + content, b"[" * 10**5, b"{}")
    if content.startswith(b"{"):
        yield from (json.dumps(each).encode() for each in variants(json.loads(content)))


def tries(folder, pattern, tmp_path_factory):
    """Yields the file's name each time that the folder is as it was, but for damage to that."""
    path, whole = min(folder.glob(pattern)), tmp_path_factory.mktemp("whole")
    shutil.copytree(folder, whole, dirs_exist_ok=True)
    for content in damaged(path.read_bytes()):
        shutil.rmtree(folder)
        shutil.copytree(whole, folder)
        path.write_bytes(content)
        yield path.name, content[:2000]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # "x" is a relative path


@pytest.fixture
def data(tmp_path):
    write_tars(tmp_path / "data", [1, 2])
    return tmp_path / "data"


@pytest.mark.parametrize("pattern", ["plan.json", "todo/*", "done/*"])
def test_the_damaged_work_of_a_killed_job_is_done_again(
    data, tmp_path, pattern, monkeypatch, tmp_path_factory
):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            shared_tasks.SharedTasks,
            "results" if "done" in pattern else "work",
            lambda *_: sys.exit(),
        )
        wdsload.open(data, index_dir=tmp_path / "mine")
    for _ in tries(tmp_path / "mine", f"work-*/{pattern}", tmp_path_factory):
        assert len(wdsload.open(data, index_dir=tmp_path / "mine")) == 3


@pytest.mark.parametrize("refresh", [False, True])
@pytest.mark.parametrize("index", [True, False])
def test_a_damaged_list_is_named(data, tmp_path, index, refresh, tmp_path_factory):
    options = {"index_dir": tmp_path / "mine", "index": index, "refresh": refresh}
    wdsload.open(data, **options)
    for name, content in tries(tmp_path / "mine", "list-*", tmp_path_factory):
        try:
            assert len(list(wdsload.open(data, **options))) == 3, content
        except wdsload.Error as error:
            assert name in str(error), content


def test_a_damaged_record_in_the_cache_is_made_again(data, tmp_path, tmp_path_factory):
    wdsload.open(data, cache_dir=tmp_path / "cache")
    for _, content in tries(tmp_path / "cache", "indexes/*.json", tmp_path_factory):
        assert len(list(wdsload.open(data, cache_dir=tmp_path / "cache"))) == 3, content


@pytest.mark.parametrize("kind", ["packed", "selected"])
def test_a_damaged_manifest_or_selection_is_our_error(tmp_path, kind, tmp_path_factory):
    write_packed(tmp_path / "packed", numbered(3))
    assert run("select", tmp_path / "packed", tmp_path / "selected", "--where", "true") == 0
    for _, content in tries(tmp_path / kind, "*.json", tmp_path_factory):
        try:
            assert len(list(wdsload.open(tmp_path / kind))) == 3, content
        except wdsload.Error as error:
            assert str(tmp_path) in str(error), content


@pytest.mark.parametrize("pattern", [".wdsload-*.rank1", "wdsload.unfinished"])
def test_a_damaged_receipt_or_journal_is_named(tmp_path, pattern, tmp_path_factory):
    def write(rank):
        write_packed(tmp_path / "out", numbered(2, 2 * rank), rank=rank, world_size=2, append=True)

    write(1)
    for name, content in itertools.islice(tries(tmp_path / "out", pattern, tmp_path_factory), 30):
        try:
            write(0)
        except wdsload.Error as error:
            assert name in str(error) or "but no manifest" in str(error), content
