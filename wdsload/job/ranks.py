"""Find this process's rank, the world size, and its share of the cores."""

import functools
import logging
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from wdsload.common.arguments import whole
from wdsload.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

RankGroup: TypeAlias = "ProcessGroup | DeviceMesh | None"

FROM_ARGUMENTS = "arguments"
_SHELLS = "sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash", "xonsh", "nu"
_SALLOC_SHELL_STEP = str(0xFFFFFFFA)  # SLURM_INTERACTIVE_STEP
_RANKS_WITHOUT_SIZE = "RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID"


class _Launcher(NamedTuple):
    """The names of its environment variables."""

    rank: str
    world: str
    sharers: str  # how many ranks this machine has


class Placement(NamedTuple):
    rank: int
    world: int
    origin: str


def find_placement(rank: int | None, world_size: int | None, group: RankGroup) -> Placement:
    if group is not None and (rank, world_size) != (None, None):
        raise UsageError("Give load() either group, or rank and world_size, not both.")
    found = Placement(0, 1, FROM_ARGUMENTS)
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
            FROM_ARGUMENTS,
        )
    if not 0 <= found.rank < found.world:
        raise UsageError(
            f"Rank {found.rank} does not lie in a world of {found.world} (from {found.origin}). "
            "Pass rank and world_size to load()."
        )
    return found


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


def _from_torch(group: RankGroup) -> Placement | None:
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
    for launcher in _launchers():
        if os.environ.get(launcher.rank) and os.environ.get(launcher.world):
            origin = f"${launcher.rank} and ${launcher.world}"
            return Placement(_number(launcher.rank), _number(launcher.world), origin)
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks != "1" and _is_slurm_shell():
        _warn_of_shell(tasks)
    elif names := [
        name for name in _RANKS_WITHOUT_SIZE if os.environ.get(name, "") not in ("", "0")
    ]:
        raise UsageError(
            f"${names[0]} names a rank, but nothing gives the world size, so every rank would read "
            "all the data. Pass rank and world_size to load(), or call init_process_group first. "
            "If this process is to read it all, use load(rank=0, world_size=1)."
        )
    return Placement(0, 1, "no launcher")


def _launchers() -> Iterator[_Launcher]:
    """The innermost first: torchrun may run under mpirun, and either inside a SLURM job."""
    yield _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    for mpi in "OMPI", "MV2":
        yield _Launcher(*(f"{mpi}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE")))
    if "MPI_LOCALNRANKS" in os.environ:  # MPICH's and Intel's mpirun; srun sets the others too
        yield _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    if not (_is_slurm_script() or _is_slurm_shell()):
        for tasks in "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS":
            yield _Launcher("SLURM_PROCID", tasks, "SLURM_STEP_TASKS_PER_NODE")
    if not _is_slurm_shell():  # any other launcher that speaks PMI
        yield _Launcher("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE")


def _is_slurm_script() -> bool:
    """The script of an sbatch job sees the job's task count, yet runs alone until it calls srun."""
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return is_batch or any(word.endswith("/slurm_script") for word in _slurm_task())


def _is_slurm_shell() -> bool:
    """Under `srun --pty bash`, only task 0 has a terminal, so only it runs what is typed.

    An srun that is typed there passes the variable on, but its tasks are not interactive shells.
    """
    if os.environ.get("SLURM_STEP_ID") == _SALLOC_SHELL_STEP:
        return True
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    program, *arguments = _slurm_task() or ["sh"]
    is_shell = Path(program).name.lstrip("-") in _SHELLS
    return is_shell and all(argument.startswith("-") for argument in arguments)


def _slurm_task() -> list[str]:
    """The command that SLURM started, if it can be seen."""
    try:
        command = Path("/proc", os.environ["SLURM_TASK_PID"], "cmdline").read_bytes()
    except (KeyError, OSError):
        return []
    return [os.fsdecode(word) for word in command.split(b"\0") if word]


@functools.cache
def _warn_of_shell(tasks: str) -> None:
    logging.getLogger("wdsload").warning(
        "SLURM counts %s tasks, but this is an interactive shell (srun --pty), so this process "
        "reads all the data by itself. If it is one of several ranks, pass rank and world_size to "
        "load(), or call torch.distributed.init_process_group first.",
        tasks,
    )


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
    name = next((each.sharers for each in _launchers() if os.environ.get(each.sharers)), "")
    sharers = re.split("[,(]", os.environ.get(name, ""))[0]  # SLURM writes "4(x2),3"
    if name.startswith("SLURM") and allowed < machine:  # bound to this task's own cores
        sharers = "1"
    ranks = int(sharers) if sharers.isdigit() else local_ranks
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
