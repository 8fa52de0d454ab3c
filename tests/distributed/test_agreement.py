import os
import re
import shutil
import subprocess

import pytest

import wdsload
from tests.support.counting import COUNT, joined, numbers, steps_alone, write_numbers
from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees, results, run_job
from tests.support.warm import warm_python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    shutil.copytree(write_numbers(folder / "numbers"), folder / "copy")
    write_numbers(folder / "fewer", 20)
    run_job("agreement", folder)
    return folder


def scene(folder, name, job="four"):
    return [found[name] for found in results(folder, job)]


def expected(folder, seed=0, epochs=1):
    return steps_alone(numbers(folder / "numbers").shuffle(seed).batch(8), epochs)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("other_seed", ["(seed=7, run=1) on rank 0", "(seed=0, run=1) on rank", "one seed"]),
        ("other_size", ["global batch size is", "12 on rank 1", "8 on rank"]),
        ("other_drop_last", ["drop_last is", "True on rank 2", "False on rank"]),
        ("other_exclusions", ["exclude is 1 sample(s)", "on rank 2", "all_gather_object"]),
        ("other_position", ["after 2 steps of 8 on rank 0", "the epoch's start on rank"]),
        ("other_weights", ["the blend is", "{'a': '3/4', 'b': '1/4'} on rank 2"]),
        ("other_step_of_a_blend", ["position is", "step 3", "step 2"]),
        ("other_total", ["the length of the loop is", "3 steps on rank 1"]),
        ("other_epoch", ["epoch is"]),
        ("other_position_behind_a_progress_bar", ["2 steps of 8 on rank 0", "1 steps of 8"]),
        ("other_seed_from_other_lines", ["(seed=7, run=1) on rank 0"]),
        ("other_epoch_from_other_lines", ["epoch is"]),
        ("other_seed_in_another_replica", ["(seed=7, run=1) on rank 3"]),
        ("other_seed_with_explicit_ranks", ["shuffle is"]),
        ("other_seed_on_a_late_rank", ["(seed=7, run=1) on rank 3", "(seed=0, run=1) on rank"]),
    ],
)
def test_every_rank_is_told_of_a_disagreement(folder, name, shown):
    messages = scene(folder, name)
    assert len(messages) == 4
    for message in messages:
        assert message.startswith("StateError: The ranks disagree")
        assert all(text in message for text in shown), message


def test_ranks_with_other_data_are_shown_both_fingerprints(folder):
    loaders = [numbers(folder / name).batch(2).load() for name in ("numbers", "fewer")]
    for message in scene(folder, "other_data"):
        assert message.startswith("StateError: The ranks disagree: data and selection")
        assert all(loader.state_dict()["fingerprint"].split()[0] in message for loader in loaders)


@pytest.mark.parametrize(
    ("name", "epochs", "done"),
    [
        ("moved_copy", 1, 0),
        ("hsdp", 1, 0),
        ("rank_0_evaluates_first", 1, 0),
        ("rank_0_peeks_then_all_resume", 1, 2),
        ("rank_0_evaluates_every_epoch", 3, 0),
        ("named_and_peeked_at", 2, 0),
        ("named_and_peeked_at_by_all", 2, 0),
        ("same_data_from_other_lines", 2, 0),
        ("restarted_on_the_same_store", 1, 2),
    ],
)
def test_no_false_alarm_and_no_hang(folder, name, epochs, done):
    assert joined(scene(folder, name)) == expected(folder, epochs=epochs)[done:]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("rank_0_loads_alone", 1),
        ("rank_0_loads_one_batch_alone", 1),
        ("rank_0_steps_through_an_epoch_alone", 1),
        ("rank_0_goes_on_alone", 1),
        ("rank_0_gives_only_the_world_size", 1),
        ("rank_0_loads_alone_on_a_mesh", 1),
        ("rank_0_loads_alone_after_all_looked", 1),
        ("half_of_the_ranks_load", 2),
    ],
)
def test_a_whole_pass_that_other_ranks_stay_out_of_is_refused(folder, name, count):
    found = scene(folder, name)
    for message in found[:count]:
        assert re.match(r"UsageError: Only [12] of 4 ranks.*rank=0, world_size=1.*name=", message)
    assert all(isinstance(other, int) for other in found[count:])


def test_a_look_a_break_a_few_steps_and_an_explicit_rank_never_wait(folder):
    assert scene(folder, "rank_0_takes_no_whole_pass")[0] == [1, 6, 2, 6]


def test_a_loader_made_before_the_process_group_is_right_or_refused(folder):
    for message in scene(folder, "unaware", "two") + scene(folder, "begun", "two"):
        assert message.startswith("UsageError: This loader was made before init_process_group")
    from_launcher, by_hand = zip(*scene(folder, "early", "two"), strict=True)
    assert joined(from_launcher) == expected(folder)
    assert by_hand[0] == by_hand[1] and sum(map(len, by_hand[0])) == COUNT


def test_ranks_are_still_compared_after_torchrun_restarts_them(tmp_path):
    """Only the node that failed counts the restart, and only one rank had got to its loader."""
    write_numbers(tmp_path / "numbers")
    with LoopbackStore() as store:
        for life, restarts in enumerate([(0, 0), (1, 0)]):
            ranks = [
                subprocess.Popen(
                    [warm_python(), "-m", "tests.distributed.jobs.restarted", str(life)],
                    cwd=tmp_path,
                    env=os.environ | store.env | torchrun_variables(rank, count),
                    stdout=subprocess.PIPE,
                    text=True,
                )
                for rank, count in enumerate(restarts)
            ]
            said = [each.communicate(timeout=300)[0] for each in ranks]
    assert all("The ranks disagree: shuffle" in text for text in said)


def test_under_torchrun_rank_0_alone_is_refused_and_the_way_out_reads_everything(tmp_path):
    write_numbers(tmp_path / "numbers")
    with LoopbackStore() as store:
        command = [warm_python(), "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += [f"--master-addr={HOST}", f"--master-port={store.port}"]
        command += ["-m", "tests.distributed.jobs.evaluating_alone"]
        env = os.environ | store.env | {"PYTHONPATH": str(ROOT), "WDSLOAD_RANK_CHECK": "0.2"}
        agent = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        try:
            # In torch 2.8, gloo prints first.
            *_, refusal, count = agent.communicate(timeout=300)[0].splitlines()
        finally:
            kill_trees([agent])
    assert refusal.startswith("Only 1 of 2 ranks") and "load(rank=0, world_size=1)" in refusal
    assert (int(count), agent.returncode) == (COUNT, 0)


def torchrun_variables(rank, restarts):
    names = {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_RESTART_COUNT": restarts}
    names |= {"TORCHELASTIC_RUN_ID": "test", "PYTHONPATH": ROOT}
    return {name: str(value) for name, value in names.items()}


def test_the_check_can_be_turned_off(folder):
    assert scene(folder, "check_is_off") == [6] * 4


def test_a_bad_setting_is_refused(folder, monkeypatch):
    monkeypatch.setenv("WDSLOAD_RANK_CHECK", "soon")
    with pytest.raises(wdsload.UsageError, match="Give the seconds"):
        numbers(folder / "numbers").batch(2).load(rank=0, world_size=2)


def test_ranks_need_no_process_group(folder):
    passes = [joined(scene(folder, name, "two")) for name in ("before_init", "after_destroy")]
    assert passes[0] + passes[1] == expected(folder, epochs=2)


def test_each_subgroup_shares_out_a_whole_epoch_of_its_own(folder):
    ranks = scene(folder, "subgroups")
    assert joined(ranks[0::2]) == expected(folder, seed=0)
    assert joined(ranks[1::2]) == expected(folder, seed=1)


def test_a_disagreement_stays_in_its_subgroup(folder):
    ranks = scene(folder, "other_seed_in_one_subgroup")
    assert joined(ranks[0::2]) == expected(folder)
    assert all("(seed=7, run=1) on rank 3" in message for message in ranks[1::2])


def test_tensor_parallel_ranks_of_a_mesh_get_the_same_batches(folder):
    ranks, refusals = zip(*scene(folder, "mesh_dimension"), strict=True)
    assert joined(ranks[0::2]) == joined(ranks[1::2]) == expected(folder)
    assert all("only the data-parallel ones" in message for message in refusals)


def test_each_hsdp_slice_of_a_larger_mesh_shares_out_an_epoch(folder):
    ranks, refusals = zip(*scene(folder, "hsdp_with_tensor_parallelism"), strict=True)
    assert [joined(ranks[tp::2]) for tp in (0, 1)] == [expected(folder, tp) for tp in (0, 1)]
    assert all('mesh["replicate", "shard"]' in message for message in refusals)


def test_a_mesh_of_two_dimensions_is_taken_only_if_both_are_named_for_data(folder):
    for found in scene(folder, "meshes_by_name"):
        assert found[:2] == [6, 6] and len(found) == 6
        for message in found[2:]:
            assert re.match("UsageError: This mesh.*mesh_dim_names=.*leave group out", message)


def test_ranks_that_gather_their_exclusions_agree(folder):
    seen = [number for rank in scene(folder, "gathered_exclusions") for b in rank for number in b]
    assert sorted(seen) == list(range(2, COUNT))


def test_a_rank_outside_its_group_is_told_so(folder):
    ranks = scene(folder, "foreign_group")
    assert ranks[:2] == [11, 11]
    assert "Rank 3 is not in the group" in ranks[3]


@pytest.mark.parametrize("job", ["four", "two"])
def test_a_distributed_checkpoint_resumes_at_any_world_size(folder, job):
    before, after = scene(folder, "saved_with_dcp"), scene(folder, "resumed_with_dcp", job)
    assert joined(before) + joined(after) == expected(folder, epochs=2)[6:]
