"""Four ranks that disagree, act alone, form subgroups and save a distributed checkpoint."""

import itertools
import os
from unittest import mock

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import wdsload
from tests.support.counting import numbers, valid_numbers
from tests.support.ranks import fork_ranks
from wdsload.job import agreement

PATIENT, HASTY = "120", "0.2"
agreement._TELLING_WAIT = 0  # no rank exits here


def loader_of(folder="numbers", seed=0, size=2, drop_last=False, wait=PATIENT, **options):
    os.environ[agreement.SETTING] = wait
    data = numbers(folder).shuffle(seed).batch(size, drop_last=drop_last)
    return data.load(workers=0, **options)


def steps(loader):
    return [valid_numbers(batch) for batch in loader]


def steps_together(batches):
    """As in training, no rank gets beyond its first batch before all have begun."""
    batches = iter(batches)
    try:
        first = next(batches)
    finally:
        dist.barrier()
    return steps([first, *batches])


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except wdsload.Error as error:
        return f"{type(error).__name__}: {error}"
    finally:
        dist.barrier()


def state_after(count):
    loader = loader_of(size=8, rank=0, world_size=1)
    list(itertools.islice(loader, count))
    return loader.state_dict()


def other_data(rank):
    return steps(loader_of("fewer" if rank == 3 else "numbers"))


def other_seed(rank):
    return steps(loader_of(seed=7 if rank == 0 else 0))


def other_size(rank):
    return steps(loader_of(size=3 if rank == 1 else 2))


def other_drop_last(rank):
    return steps(loader_of(drop_last=rank == 2))


def other_exclusions(rank):
    return steps(loader_of(exclude=["n002" if rank == 2 else "n001"]))


def gathered_exclusions(rank):
    lists = [None] * 4
    dist.all_gather_object(lists, [f"n00{rank // 2}"])
    return steps(loader_of(exclude=[key for keys in lists for key in keys]))


def other_position(rank):
    loader = loader_of()
    if rank == 0:
        loader.load_state_dict(state_after(2))
    return steps(loader)


def blend_loader(weight, **options):
    os.environ[agreement.SETTING] = PATIENT
    data = wdsload.blend({"a": numbers(), "b": numbers("fewer")}, {"a": weight, "b": 1})
    return data.batch(2).load(workers=0, **options)


def other_weights(rank):
    return steps_together(blend_loader(3 if rank == 2 else 1).steps(2))


def other_step_of_a_blend(rank):
    loader, alone = blend_loader(1), blend_loader(1, rank=0, world_size=1)
    steps(alone.steps(3 if rank == 1 else 2))
    loader.load_state_dict(alone.state_dict())
    return steps_together(itertools.islice(loader, 2))


def other_total(rank):
    return steps_together(loader_of().steps(3 if rank == 1 else 2))


def other_epoch(rank):
    loader = loader_of()
    for epoch in range(2):
        loader.set_epoch(epoch * rank)
        steps(loader)


def other_position_behind_a_progress_bar(rank):
    loader = loader_of()
    loader.load_state_dict(state_after(1 if rank else 2))
    return steps(tqdm(loader, disable=True) if rank == 0 else loader)


def other_seed_with_explicit_ranks(rank):
    return steps_together(loader_of(seed=rank, rank=rank, world_size=4))


def other_seed_on_a_late_rank(rank):
    loader = loader_of(seed=7 if rank == 3 else 0)
    if rank == 3:
        dist.barrier()  # passed only once the others have their first batch
    try:
        for step, _ in enumerate(loader):
            if step == 0:
                dist.barrier()
                dist.barrier()
    finally:
        if rank == 3:
            dist.barrier()


def moved_copy(rank):
    return steps(loader_of("copy" if rank else "numbers"))


def rank_0_evaluates_first(rank):
    if rank == 0:
        next(iter(loader_of("fewer", seed=5, size=7)))
        steps(loader_of("fewer", rank=0, world_size=1))
    return steps(loader_of())


def rank_0_peeks_then_all_resume(rank):
    loader = loader_of()
    if rank == 0:
        next(iter(loader))
    dist.barrier()
    loader.load_state_dict(state_after(2))
    return steps(loader)


def rank_0_evaluates_every_epoch(rank):
    loader, seen = loader_of(), []
    for _ in range(3):
        seen += steps(loader)
        if rank == 0:
            steps(loader_of("fewer", rank=0, world_size=1))
    return seen


def alone(rank, loop, **options):
    return rank or len(loop(loader_of(wait=HASTY, **options)))


def rank_0_loads_alone(rank):
    return alone(rank, steps)


def rank_0_gives_only_the_world_size(rank):
    return alone(rank, steps, world_size=4)


def rank_0_loads_one_batch_alone(rank):
    return alone(rank, steps, size=50)


def rank_0_steps_through_an_epoch_alone(rank):
    return alone(rank, lambda loader: steps(loader.steps(7)))


def rank_0_goes_on_alone(rank):
    loader = loader_of(wait=HASTY)
    for _ in range(1 if rank else 2):
        for step, _ in enumerate(loader):
            if step == 0 and loader.epoch == 0:
                dist.barrier()
    return rank


def rank_0_loads_alone_after_all_looked(rank):
    loader = loader_of(wait=HASTY, name="looked at")
    next(iter(loader))
    dist.barrier()
    return rank or steps(loader)


def half_of_the_ranks_load(rank):
    return alone(rank // 2, steps)


@mock.patch("time.sleep", mock.Mock(side_effect=wdsload.Error("it waited")))
def rank_0_takes_no_whole_pass(rank):
    return [
        alone(rank, lambda loader: steps([next(iter(loader))]), size=50),
        alone(rank, lambda loader: steps(itertools.islice(loader, len(loader)))),
        alone(rank, lambda loader: steps(loader.steps(2))),
        rank or len(steps(loader_of(wait=HASTY, rank=0, world_size=4))),
    ]


def same_data_from_other_lines(rank):
    loader = loader_of()
    if rank == 0:
        return steps(loader) + steps(loader)
    return steps(loader) + steps(loader)


def other_seed_from_other_lines(rank):
    if rank == 0:
        return steps(loader_of(seed=7, name="train"))
    return steps(loader_of(name="train"))


def other_epoch_from_other_lines(rank):
    if rank == 0:
        loader = loader_of(name="epochs")
        loader.set_epoch(1)
        return steps(loader)
    return steps(loader_of(name="epochs"))


def named_and_peeked_at(rank):
    loader, seen = loader_of(name="peeked"), []
    if rank == 0:
        next(iter(loader))
    for _ in range(2):
        for batch in loader:
            seen.append(valid_numbers(batch))
            if rank == 1:
                next(iter(loader))
    return seen


def named_and_peeked_at_by_all(rank):
    loader, seen = loader_of(name="peeked at by all"), []
    for _ in range(2):
        next(iter(loader))
        dist.barrier()
        seen += steps(itertools.islice(loader, len(loader)) if rank else loader)
    return seen


def check_is_off(rank):
    return len(steps(loader_of(seed=rank, wait="off")))


def restarted_on_the_same_store(rank):
    for done in 1, 2:
        agreement._loads.clear()
        agreement._lives.clear()
        loader = loader_of()
        loader.load_state_dict(state_after(done))
        seen = steps(loader)
    return seen


def subgroups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    return steps(loader_of(seed=rank % 2, size=4, group=groups[rank % 2]))


def other_seed_in_one_subgroup(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    return steps(loader_of(seed=7 if rank == 3 else 0, size=4, group=groups[rank % 2]))


def mesh_dimension(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return [steps(loader_of(size=4, group=mesh["dp"])), outcome(lambda: loader_of(group=mesh))]


def square_mesh(names=("replicate", "shard")):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def hsdp(rank):
    return steps(loader_of(group=square_mesh()))


def meshes_by_name(rank):
    unclear = None, ("data", "seq"), ("stage", "dp"), ("dp_replicate", "dp_shard_cp")
    meshes = map(square_mesh, [("dp_replicate", "dp_shard"), ("DDP", "FSDP"), *unclear])
    return [outcome(lambda mesh: len(loader_of(group=mesh)), mesh) for mesh in meshes]


def other_seed_in_another_replica(rank):
    return steps(loader_of(seed=7 if rank == 3 else 0, group=square_mesh()))


def rank_0_loads_alone_on_a_mesh(rank):
    return alone(rank, steps, group=square_mesh())


def hsdp_with_tensor_parallelism(rank):
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "tp"))
    seen = steps(loader_of(seed=rank % 2, size=4, group=mesh["replicate", "shard"]))
    return [seen, outcome(lambda: loader_of(group=mesh))]


def foreign_group(rank):
    return len(loader_of(group=dist.new_group([0, 1])))


def saved_with_dcp(rank):
    loader = loader_of()
    steps(loader)
    seen = steps(itertools.islice(loader, 2))
    dcp.save({"loader": loader}, checkpoint_id="dcp")
    return seen


def resumed_with_dcp(rank):
    loader = loader_of(size=8 // dist.get_world_size())
    dcp.load({"loader": loader}, checkpoint_id="dcp")
    return steps(loader)


SCENES = [
    *(other_weights, other_step_of_a_blend, other_total, other_exclusions),
    *(other_data, other_seed, other_size, other_drop_last, other_position, other_epoch),
    *(other_position_behind_a_progress_bar, other_seed_with_explicit_ranks),
    *(other_seed_on_a_late_rank, moved_copy, rank_0_evaluates_first, rank_0_peeks_then_all_resume),
    *(rank_0_evaluates_every_epoch, check_is_off, restarted_on_the_same_store),
    *(subgroups, other_seed_in_one_subgroup, mesh_dimension, foreign_group),
    *(rank_0_loads_alone, other_seed_from_other_lines, other_epoch_from_other_lines),
    *(named_and_peeked_at, same_data_from_other_lines, rank_0_takes_no_whole_pass),
    *(rank_0_loads_one_batch_alone, rank_0_steps_through_an_epoch_alone, rank_0_goes_on_alone),
    *(half_of_the_ranks_load, rank_0_gives_only_the_world_size, rank_0_loads_alone_on_a_mesh),
    *(hsdp, other_seed_in_another_replica, hsdp_with_tensor_parallelism),
    *(meshes_by_name, gathered_exclusions),
    *(rank_0_loads_alone_after_all_looked, named_and_peeked_at_by_all),
    *(saved_with_dcp, resumed_with_dcp),
]


def four(rank):
    dist.init_process_group("gloo")
    found = {scene.__name__: outcome(scene, rank) for scene in SCENES}
    dist.destroy_process_group()
    return found


def two(rank):
    before = loader_of(size=4)  # from the launcher's variables
    found, early = {"before_init": steps(before)}, loader_of(size=4)
    launcher = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    unaware, by_hand = loader_of(), loader_of(rank=0, world_size=1)
    next(begun := iter(loader_of()))
    os.environ.update(launcher)
    dist.init_process_group("gloo")
    found["unaware"] = outcome(steps, unaware)
    found["begun"] = outcome(steps, begun)
    found["early"] = [steps(early), steps(by_hand)]
    found["resumed_with_dcp"] = outcome(resumed_with_dcp, rank)
    dist.destroy_process_group()
    return found | {"after_destroy": steps(before)}


if __name__ == "__main__":
    fork_ranks(four, 4)
    fork_ranks(two, 2)
