"""What release 6625870 stored opens whole, and its runs go on with the same batches.

If a test here fails, mend the code. Never change the fixtures.
"""

import json
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp

from tests.support import v2_jobs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v2"
PINNED = json.loads((FIXTURES / "pinned.json").read_text())
RUNS = PINNED["runs"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    pool = FIXTURES / "bucket" / "pool"
    return v2_jobs.jobs(pool, v2_jobs.write_heavy(pool, tmp_path_factory.mktemp("heavy")))


@pytest.fixture(scope="module")
def options(s3):
    s3.upload(FIXTURES / "bucket", v2_jobs.HOME)
    return s3.options


def test_the_states_cover_every_order_of_version_2():
    states = [run["state"] for run in RUNS.values()]
    marks = {mark for state in states for mark in state["fingerprint"].split()}
    assert {state["version"] for state in states} == {2}
    assert {"order=permuted", "order=shared", "order=blend"} <= marks
    assert {"batches=rows", "batches=buckets", "batches=whole-buckets"} <= marks


@pytest.mark.parametrize("name", RUNS)
def test_a_state_goes_on_with_the_same_keys_and_crops(jobs, name):
    with v2_jobs.load(jobs[name]()[-1]) as loader:
        loader.load_state_dict(RUNS[name]["state"])
        assert v2_jobs.next_steps(loader) == RUNS[name]["resumed"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", RUNS)
def test_a_state_loads_through_a_distributed_checkpoint(jobs, name, tmp_path):
    dcp.save({"loader": RUNS[name]["state"]}, checkpoint_id=tmp_path)
    with v2_jobs.load(jobs[name]()[-1]) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        assert v2_jobs.next_steps(loader) == RUNS[name]["resumed"]


def check_contents(data, pinned):
    assert [sample["__key__"] for sample in data] == pinned["keys"]
    assert v2_jobs.keys_after(data, pinned["state"]) == pinned["resumed"]


@pytest.mark.parametrize("name", v2_jobs.SELECTIONS)
def test_a_saved_selection_has_its_samples_and_columns_and_fits_its_state(options, name):
    data, pinned = v2_jobs.open_selection(name, options), PINNED["selections"][name]
    check_contents(data, pinned)
    assert data.table(*pinned["columns"]).to_pydict() == pinned["columns"]


@pytest.mark.parametrize("name", v2_jobs.LISTS)
def test_a_list_in_an_index_dir_has_its_shards_in_their_order(options, name):
    """Listing the bucket again would put the shard `a`, which came late, first."""
    data = v2_jobs.open_list(name, options)
    check_contents(data, PINNED["lists"][name])
    assert PINNED["lists"][name]["keys"][0] == "m0"
