"""The manual's inference job gives each path once, wherever it is killed."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees
from tests.support.raw_sources import pack
from tests.support.warm import warm_python
from tests.test_docs import examples_of, write_photos


def run(ranks, killed_at=0):
    """Odd renames are of predictions, and even ones of the state. Gives the paths written."""
    command = [warm_python(), "-m", "tests.distributed.jobs.inference", str(killed_at)]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with LoopbackStore() as store:
        if ranks > 1:
            torchrun = [warm_python(), "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            torchrun += [f"--master-addr={HOST}", f"--master-port={store.port}", "--no-python"]
            command, env = torchrun + command, env | store.env
        job = subprocess.Popen(command, env=env)
        try:
            assert bool(job.wait(300)) == bool(killed_at)
        finally:
            kill_trees([job])
    files = Path("predictions").glob("*.jsonl")
    return sorted(json.loads(row)["path"] for f in files for row in f.read_text().splitlines())


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """25 photos, so that the last batch of two ranks is padded."""
    monkeypatch.chdir(tmp_path)
    write_photos(photos := Path("photos"))
    (photos / "cat/IMG 01.v2.jpg").write_bytes((photos / "cat/0.jpg").read_bytes())
    (photos / "cat/IMG 01.v2.txt").write_text("a cat")
    pack("folder", photos, Path("shards"))
    Path("program.py").write_text(examples_of(ROOT / "docs/jobs/inference.md")[-1].code)
    return sorted(str(path.relative_to(photos)) for path in photos.rglob("*.jpg"))


def test_one_rank(paths):
    assert len(run(1, killed_at=3)) == 10
    assert len(run(1, killed_at=2)) == 20  # ten of them are ahead of the state
    assert run(1) == run(1) == paths


def test_two_ranks_go_on_from_one_and_from_each_other(paths):
    assert len(run(1, killed_at=4)) == 20
    assert run(2, killed_at=2) == paths  # all are written, but the state is still at ten
    assert run(2) == paths
