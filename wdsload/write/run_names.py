"""Tell the ranks of one run of a job from those of the next, with no collective call."""

import os
import sys
import uuid
from contextlib import suppress

# Each launcher's variables: the rank, the world size, and those that all ranks of a run share.
_LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    "mpirun": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    "srun": (
        *("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
}


def run_names(rank: int, world_size: int) -> dict[str, str]:
    """What each launcher calls this run. Only those count whose ranks are the given ones."""
    names = {}
    for launcher, variables in _LAUNCHERS.items():
        own_rank, own_size, *shared = (os.environ.get(name, "") for name in variables)
        if (own_rank, own_size) == (str(rank), str(world_size)) and any(shared):
            names[launcher] = " ".join(shared)
    if "torchrun" in names and os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        # The id may be the same for every run. These are not, but each machine has its own.
        names["logs"] = _torchrun_logs()
        names["restart"] = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        with suppress(RuntimeError):  # the rank that hosts the store may have finished
            if (dist.get_rank(), dist.get_world_size()) == (rank, world_size):
                store = dist.group.WORLD.get_group_store()
                names["group"] = store.compare_set("wdsload/run", "", uuid.uuid4().hex).decode()
    return names


def restarted_at(names: dict[str, str]) -> float:
    """When this run began, if an earlier one may have had the same names. Otherwise 0.

    That is so under torchrun on several machines, whose restarts keep the id and the group.
    """
    if "torchrun" in names and "logs" not in names:
        with suppress(OSError):
            return os.stat(_torchrun_logs()).st_mtime
    return 0


def is_same_run(one: dict[str, str], other: dict[str, str]) -> bool:
    givers = one.keys() & other.keys()
    return bool(givers) and all(one[giver] == other[giver] for giver in givers)


def _torchrun_logs() -> str:
    """The folder that torchrun makes on each machine, each time that it starts its workers."""
    return os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))
