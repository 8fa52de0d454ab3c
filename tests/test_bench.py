"""The benchmarks run, and their contenders do the same work. Nothing here is timed."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils._pytree import tree_leaves

from tests.support.images import encode, picture

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"
PEERS = ["webdataset", "torchvision", "dali", "litdata", "mosaic", "spdl", "spdl+torchvision"]


class SameProcess:
    """Stands in for a contender's process, to save importing torch again and again."""

    peak = 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def begin(self, function, *arguments):
        self.result = lambda: function(*arguments)

    def call(self, function, *arguments):
        return function(*arguments)


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    module = importlib.import_module("bench")
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    return module


@pytest.fixture
def in_this_process(bench, monkeypatch):
    monkeypatch.setattr("benchmarks.processes.Process", SameProcess)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "photos").mkdir()
    for seed, size in enumerate([(400, 320), (320, 480)]):
        (folder / "photos" / f"{seed}.jpg").write_bytes(encode(picture(*size, seed=seed)))
    return folder


@pytest.fixture
def settings(bench, work):
    return bench.Settings(work, work / "photos", 0, 1, ["webdataset"], quick=True)


OUR_BATCHES = {}


def both_batches(name, settings, *job):
    """Ours and the peer's. Ours is made once for all the peers."""
    theirs = first_batch(name, settings, *job)
    if job not in OUR_BATCHES:
        OUR_BATCHES[job] = first_batch("wdsload", settings, *job)
    return OUR_BATCHES[job], theirs


def first_batch(name, settings, kind, chain, device=None):
    from benchmarks import contenders, jobs, race

    if not race.is_installed(name):
        pytest.skip(f"{name} is not installed")
    shards = settings.shards(
        kind, captions=chain in ("trivial", "jitter"), masks=chain == "segmentation"
    )
    job = jobs.Job(shards, chain, 2, device, shuffle=False)
    with contenders.CONTENDERS[name].start(job, 1) as feed:
        return [tensor.clone() for tensor in tree_leaves(next(feed.batches))]


def described(batch):
    return [(tensor.shape, tensor.dtype, tensor.is_contiguous()) for tensor in batch]


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_gives_nearly_our_pixels(name, settings):
    ours, theirs = both_batches(name, settings, "photos", "eval")
    assert described(theirs) == described(ours)
    assert theirs[1].tolist() == ours[1].tolist()
    levels = (theirs[0] - ours[0]).abs().mean() * 0.226 * 255
    assert levels < (4 if name in ("dali", "spdl") else 1)


@pytest.mark.parametrize(
    ("name", "chain"),
    [(name, "train") for name in [*PEERS, "albumentations"]]
    + [(name, chain) for name in PEERS[:2] for chain in ("lambda", "trivial", "jitter")],
)
def test_a_peer_gives_batches_like_ours(name, chain, settings):
    ours, theirs = both_batches(name, settings, "photos", chain)
    assert described(theirs) == described(ours)
    assert [tensor.tolist() for tensor in theirs[1:]] == [tensor.tolist() for tensor in ours[1:]]


@pytest.mark.parametrize("name", ["webdataset", "torchvision", "dali", "albumentations", "spdl"])
def test_a_peer_gives_batches_like_ours_for_each_recipe(name, settings):
    from benchmarks import recipe_peers, recipes

    able = {"dali": recipe_peers.IN_DALI, "albumentations": recipe_peers.IN_ALBUMENTATIONS}
    able["spdl"] = recipe_peers.IN_FFMPEG
    for recipe in able.get(name, recipes.RECIPES):
        ours, theirs = both_batches(name, settings, "photos", recipe)
        assert described(theirs) == described(ours), recipe
        if recipe == "timm-eval":
            assert (theirs[0] - ours[0]).abs().mean() * 0.226 * 255 < 4


@pytest.mark.parametrize(
    ("name", "kind", "chain", "device"),
    [
        ("webdataset", "tiny", "tiny", None),
        ("webdataset", "png", "eval", "cpu"),
        ("torchvision", "tiny", "tiny", None),
        ("torchvision", "webp", "eval", None),
    ],
)
def test_a_peer_gives_our_floats(name, kind, chain, device, settings):
    ours, theirs = both_batches(name, settings, kind, chain, device)
    assert described(theirs) == described(ours)
    assert (theirs[0] - ours[0]).abs().mean() < 0.005


def test_the_help_lists_every_case(bench):
    assert set(bench.CASES) <= set(re.findall(r"[\w-]+", bench.__doc__))


def test_ways_take_turns_in_both_directions_and_their_medians_count(bench):
    from benchmarks.timing import Turn, medians

    rates = iter([1, 10, 30, 9, 2, 20])
    ways = dict.fromkeys("ab", lambda: Turn(next(rates), 1))
    assert medians(ways, 3) == {"a": (2, 1), "b": (20, 1)}


def test_a_table_names_the_fastest_peer(bench):
    leads = {"wdsload": 1, "wdsload scaled": 0.7, "slow": 5, "quick": 2.5}
    rows = [{"loader": name, "wdsload's lead": lead} for name, lead in leads.items()]
    table = bench.Table("title", [*rows, {"loader": "absent", "note": "not installed"}])
    assert str(table).endswith("Fastest peer: quick. wdsload's lead: 2.50x")


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    "case",
    [
        "train",
        "tiled",
        "eval",
        "large",
        "webp",
        "recipe",
        "dino-compiled",
        "processors",
        "naflex",
        "results",
        "gil",
        "serial",
        "memory",
        "scale",
        "blend",
        "sequences",
        "columns",
        "groups",
        "keys",
    ],
)
def test_a_case_runs(case, bench, settings):
    if case == "tiled" and not bench.native.available():
        pytest.skip("needs the C kernel")
    tables = list(bench.CASES[case](settings))
    assert tables
    for table in tables:
        assert len(table.rows) > 1
        assert not any("note" in row for row in table.rows), str(table)


@pytest.mark.usefixtures("in_this_process")
def test_the_simulation_counts_requests(bench, settings):
    ((_, [row]),) = bench.CASES["planet"](settings)
    assert row["steps/epoch"] == 489
    assert row["manifest MiB"] > 0
    assert row["+ look-ahead MiB"] > 256 * 110 / 1024


@pytest.mark.usefixtures("in_this_process")
def test_the_remote_case_fetches_the_dataset_once(bench, settings, s3):
    rows = bench.remote.measure(settings, s3).rows
    assert [row["fetched / dataset"] for row in rows] == pytest.approx([1] * 4, abs=0.1)


@pytest.mark.usefixtures("in_this_process")
def test_the_budgets_case_counts_what_it_uses(bench, settings, s3):
    from benchmarks import budgets

    breaks, descriptors = budgets.measure(settings, s3)
    assert all(row["MiB after 4"] > 0 for row in breaks.rows)
    assert all(row["most descriptors"] > 0 for row in descriptors.rows)
    assert [row["MiB by step 2"] >= 0 for row in budgets.measure_local(settings).rows] == [True] * 3
    moved = [row["moved / dataset"] for row in budgets.measure_hub(settings).rows]
    assert moved == pytest.approx([1, 1], abs=0.05)


def test_a_failing_contender_does_not_stop_the_command(tmp_path):
    flags = ["--quick", "--device=cpu", "--peers=none", f"--json={tmp_path / 'out.json'}"]
    subprocess.run([sys.executable, SCRIPTS / "bench.py", *flags], check=True, capture_output=True)
    for table in json.loads((tmp_path / "out.json").read_text())["cases"]["device"]:
        ours, nvjpeg = table["rows"]
        assert ours["images/s"] > 0
        assert nvjpeg["note"].startswith("failed")


def test_a_dead_process_is_reported(bench):
    from benchmarks import processes

    with processes.Process() as process, pytest.raises(processes.Failed, match="died"):
        process.call(os._exit, 1)


def test_the_first_day_reads_each_tar_once(bench, settings):
    ((_, rows),) = bench.CASES["first-day"](settings)
    assert [(row["listing requests"], row["tars read"]) for row in rows] == [
        (1, 64),
        (0, 0),
        (1, 1),
    ]


def test_the_shuffle_case_compares_the_orders(bench, settings, s3):
    trained, read, cached = bench.shuffling.measure(settings, s3)
    orders = [row["order"] for row in trained.rows]
    assert orders == ["default", "sticky", "runs in stored order", "full"]
    assert cached.rows[1]["epoch 1"] < cached.rows[0]["epoch 1"]
    assert all(row["MiB"] > 2 for row in read.rows)
