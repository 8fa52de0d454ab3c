"""This process's place in a job: its rank, the world size, its cores, and the run's name."""

import os
import uuid
from contextlib import suppress
from typing import NamedTuple

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.job import launchers
from wdsload.job.cores import core_share
from wdsload.job.groups import RankGroup, has_group, job_store, members

FROM_ARGUMENTS = "arguments"


class Job(NamedTuple):
    rank: int
    world: int
    origin: str = FROM_ARGUMENTS

    @classmethod
    def find(cls, rank: int | None, world_size: int | None, group: RankGroup) -> "Job":
        """From the arguments, or else from torch.distributed, or else from the launcher."""
        if group is not None and (rank, world_size) != (None, None):
            raise UsageError("Give load() either group, or rank and world_size, not both.")
        found = cls(0, 1)
        if world_size is None or (rank is None and world_size != 1):
            is_in_torch = group is not None or has_group()
            found = _from_torch(group) if is_in_torch else cls(*launchers.place())
        if rank is None and world_size not in (None, 1, found.world):
            raise UsageError(
                f"world_size={world_size!r} is not the launcher's ({found.world}), so the rank "
                "is unknown. Pass rank too, or the data-parallel group."
            )
        if (rank, world_size) != (None, None):
            found = cls(
                found.rank if rank is None else whole("rank", rank, 0),
                found.world if world_size is None else whole("world_size", world_size, 1),
                found.origin if rank is None else FROM_ARGUMENTS,
            )
        if not 0 <= found.rank < found.world:
            raise UsageError(
                f"Rank {found.rank} does not lie in a world of {found.world} "
                f"(from {found.origin}). Pass rank and world_size to load()."
            )
        return found

    @staticmethod
    def cores(local_ranks: int = 1) -> int:
        """This rank's share of the cores that the job has on this machine.

        `local_ranks` is the number of ranks here, where the launcher does not tell it.
        """
        return core_share(local_ranks)

    @staticmethod
    def serves_many_runs() -> bool:
        """Whether this process outlives its run, as a worker of Ray does, and so cannot name it."""
        return launchers.is_under_ray()

    def run_names(self) -> dict[str, str]:
        """What tells this run's ranks from the next run's, by who gives it. No rank waits."""
        names = launchers.run_names(self.rank, self.world)
        if has_group() and self[:2] == _from_torch(None)[:2]:
            with suppress(RuntimeError):  # the rank that hosts the store may have finished
                name = job_store().compare_set("wdsload/run", "", uuid.uuid4().hex)
                names["group"] = name.decode()
        return names


def is_same_run(one: dict[str, str], other: dict[str, str]) -> bool:
    givers = one.keys() & other.keys()
    return bool(givers) and all(one[giver] == other[giver] for giver in givers)


def restarted_at(names: dict[str, str]) -> float:
    """When this run began, if an earlier one may have had the same names. Otherwise 0.

    That is so under torchrun on several machines, whose restarts keep the id and the group.
    """
    if "torchrun" in names and "logs" not in names:
        with suppress(OSError):
            return os.stat(launchers.torchrun_logs()).st_mtime
    return 0


def _from_torch(group: RankGroup) -> Job:
    import torch.distributed as dist

    ranks = members(group)
    origin = "torch.distributed" if group is None else "the process group"
    return Job(ranks.index(dist.get_rank()), len(ranks), origin)
