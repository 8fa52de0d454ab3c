"""This process's place in a job: its rank, the world size, its cores, and the run's name."""

import math
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from wdsload.common.arguments import whole
from wdsload.errors import UsageError
from wdsload.job import launchers

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

RankGroup: TypeAlias = "ProcessGroup | DeviceMesh | None"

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
            found = _from_torch(group) or cls(*launchers.place())
        if rank is None and world_size not in (None, 1, found.world):
            raise UsageError(
                f"world_size={world_size!r} is not the launcher's ({found.world}), so the rank "
                "is unknown. Pass rank too, or the data-parallel group."
            )
        if (rank, world_size) != (None, None):
            found = cls(
                found.rank if rank is None else whole("rank", rank, 0),
                found.world if world_size is None else whole("world_size", world_size, 1),
            )
        if not 0 <= found.rank < found.world:
            raise UsageError(
                f"Rank {found.rank} does not lie in a world of {found.world} "
                f"(from {found.origin}). Pass rank and world_size to load()."
            )
        return found

    @staticmethod
    def cores(local_ranks: int = 1) -> int:
        """The cores that this process may use, divided among the machine's ranks.

        `local_ranks` is their number where the launcher does not tell it.
        """
        machine = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
        ranks = launchers.local_world(is_bound=allowed < machine) or local_ranks
        return max(min(allowed, _container_limit() or allowed) // max(ranks, 1), 1)

    def run_names(self) -> dict[str, str]:
        """What tells this run's ranks from the next run's, by who gives it. No rank waits."""
        names = launchers.run_names(self.rank, self.world)
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_available() and dist.is_initialized():
            with suppress(RuntimeError):  # the rank that hosts the store may have finished
                if (dist.get_rank(), dist.get_world_size()) == (self.rank, self.world):
                    store = dist.group.WORLD.get_group_store()
                    names["group"] = store.compare_set("wdsload/run", "", uuid.uuid4().hex).decode()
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


def process_group(group: RankGroup) -> "ProcessGroup | None":
    """The group itself, or that of one dimension of a DeviceMesh."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise UsageError(
            'group takes only the data-parallel dimension of a mesh, as in mesh["dp"].'
        )
    return group.get_group()


def _from_torch(group: RankGroup) -> Job | None:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise UsageError("group needs torch.distributed.init_process_group to be called first.")
        return None
    group = process_group(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError(
            f"Rank {dist.get_rank()} is not in the group given to load(). Give each rank the "
            "data-parallel group that it belongs to."
        )
    if not isinstance(group, dist.ProcessGroup | None):
        raise UsageError(f"group must be a process group or a 1-D DeviceMesh, not {group!r}.")
    origin = "torch.distributed" if group is None else "the process group"
    return Job(dist.get_rank(group), dist.get_world_size(group), origin)


def _container_limit() -> int | None:
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
