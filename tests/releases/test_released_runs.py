"""Runs that the first release began go on with the same keys, crops and random numbers.

If a test here fails, mend the code. Never change the fixtures.
"""

import json
from pathlib import Path

import pytest

from tests.support import released_jobs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1-runs"
PINNED = json.loads((FIXTURES / "runs.json").read_text())
ABOVE_256_MIB = "default runs", "thinned mix"  # where a fresh run permutes inside its runs


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    heavy = released_jobs.write_heavy(FIXTURES / "rulers", tmp_path_factory.mktemp("heavy"))
    return released_jobs.jobs(FIXTURES / "rulers", heavy)


@pytest.mark.parametrize("name", PINNED)
def test_a_released_state_goes_on_with_the_same_keys_and_crops(jobs, name):
    assert released_jobs.run_on(jobs[name](), PINNED[name]["state"]) == PINNED[name]["resumed"]


@pytest.mark.parametrize("name", [name for name in PINNED if name not in ABOVE_256_MIB])
def test_a_fresh_run_has_the_released_keys_and_crops(jobs, name):
    assert released_jobs.run_on(jobs[name]()) == PINNED[name]["fresh"]


@pytest.mark.parametrize("name", ABOVE_256_MIB)
def test_naming_the_run_gives_a_large_dataset_the_released_order(jobs, name):
    state = PINNED[name]["state"]
    named = jobs[name]().shuffle(state["seed"], run=state["run"])
    assert released_jobs.run_on(named) == PINNED[name]["fresh"]
