"""Find this process's rank, the world size, and its share of the cores."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from wdsload.common.arguments import whole
from wdsload.errors import UsageError


class Placement(NamedTuple):
    rank: int
    world: int
    origin: str


def find_placement(rank: int | None, world_size: int | None, group: Any) -> Placement:
    if group is not None and (rank, world_size) != (None, None):
        raise UsageError("Give load() either group, or rank and world_size, not both.")
    found = Placement(0, 1, "arguments")
    if world_size is None or (rank is None and world_size != 1):
        found = _from_torch(group) or _from_environment()
    if rank is None and world_size not in (None, 1, found.world):
        raise UsageError(
            f"world_size={world_size!r} is not the launcher's ({found.world}), so the rank is "
            "unknown. Pass rank too, or the data-parallel group."
        )
    if (rank, world_size) != (None, None):
        found = Placement(
            found.rank if rank is None else whole("rank", rank, 0),
            found.world if world_size is None else whole("world_size", world_size, 1),
            "arguments",
        )
    if not 0 <= found.rank < found.world:
        raise UsageError(
            f"Rank {found.rank} does not lie in a world of {found.world} (from {found.origin}). "
            "Pass rank and world_size to load()."
        )
    return found


def process_group(group: Any) -> Any:
    """The group itself, or that of one dimension of a DeviceMesh."""
    if not hasattr(group, "get_group"):
        return group
    if group.ndim != 1:
        raise UsageError(
            'group takes only the data-parallel dimension of a mesh, as in mesh["dp"].'
        )
    return group.get_group()


def _from_torch(group: Any) -> Placement | None:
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
    return Placement(dist.get_rank(group), dist.get_world_size(group), origin)


def _from_environment() -> Placement:
    launchers = [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
    # The script of an sbatch job sees the job's task count, yet runs alone until it calls srun.
    if os.environ.get("ENVIRONMENT") != "BATCH" or "SLURM_STEP_ID" in os.environ:
        launchers.append(("SLURM_PROCID", "SLURM_NTASKS"))
    launchers.append(("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
    for rank, world in launchers:
        if os.environ.get(rank) and os.environ.get(world):
            return Placement(_number(rank), _number(world), f"${rank} and ${world}")
    return Placement(0, 1, "no launcher")


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise UsageError(f"${name} is {os.environ[name]!r}, not a whole number.") from None


def core_share(local_ranks: int = 1) -> int:
    """The cores that this process may use, divided among the machine's ranks.

    `local_ranks` is their number where the launcher does not tell it.
    """
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    sharers = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not sharers and (per_node := os.environ.get("SLURM_STEP_TASKS_PER_NODE")):
        is_bound = allowed < machine  # to this task's own cores
        sharers = "1" if is_bound else per_node.replace(",", "(").split("(")[0]
    ranks = int(sharers) if sharers and sharers.isdigit() else local_ranks
    return max(min(allowed, _container_limit() or allowed) // max(ranks, 1), 1)


def _container_limit() -> int | None:
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
