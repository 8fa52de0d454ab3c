"""What launchers such as torchrun tell a process in its environment. Nothing else reads that."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wdsload.errors import UsageError

_SHELLS = "sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash", "xonsh", "nu"
_SALLOC_SHELL_STEP = str(0xFFFFFFFA)  # SLURM_INTERACTIVE_STEP
_RANKS_WITHOUT_SIZE = "RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID"


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    world: str
    local_world: str  # how many ranks this machine has
    local_rank: str
    run: tuple[str, ...] = ()  # the same on all ranks of one run


_TORCHRUN = _Launcher(
    "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK", ("TORCHELASTIC_RUN_ID",)
)
_DEEPSPEED = _Launcher("RANK", "WORLD_SIZE", "LOCAL_SIZE", "LOCAL_RANK")
_OPEN_MPI = _Launcher(
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    run=("PMIX_NAMESPACE",),
)
_MVAPICH = _Launcher(
    *("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    *("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
)
_MPICH = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")
_SRUN = _Launcher(
    *("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),
    run=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)
_NAMING = {"torchrun": _TORCHRUN, "mpirun": _OPEN_MPI, "srun": _SRUN}


def place() -> tuple[int, int, str]:
    """The rank, the world size, and where they come from."""
    for launcher in _launchers():
        if os.environ.get(launcher.rank) and os.environ.get(launcher.world):
            origin = f"${launcher.rank} and ${launcher.world}"
            return _number(launcher.rank), _number(launcher.world), origin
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
    return 0, 1, "no launcher"


def local_world() -> tuple[int, set[str]]:
    """How many ranks this machine has, and the variables that say so."""
    counts = {
        each.local_world: count
        for each in _launchers()
        if (count := _count_here(os.environ.get(each.local_world, "")))
    }
    ranks = next(iter(counts.values()), 1)
    return ranks, {name for name, count in counts.items() if count == ranks}


def is_first_on_machine() -> bool:
    return os.environ.get(_first_set(each.local_rank for each in _launchers()), "0") == "0"


def job_marks() -> list[str | None]:
    """Values that all ranks of a job share, whatever their place. None where not set."""
    names = [name for each in _NAMING.values() for name in (each.world, *each.run)]
    return [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", *names)]


def run_names(rank: int, world: int) -> dict[str, str]:
    """What each launcher calls this run. Only those count whose ranks are the given ones."""
    names = {}
    for giver, launcher in _NAMING.items():
        own = os.environ.get(launcher.rank), os.environ.get(launcher.world)
        shared = [os.environ.get(name, "") for name in launcher.run]
        if own == (str(rank), str(world)) and any(shared):
            names[giver] = " ".join(shared)
    if "torchrun" in names and os.environ.get(_TORCHRUN.local_world) == str(world):
        # The id may be the same for every run. These are not, but each machine has its own.
        names["logs"] = torchrun_logs()
        names["restart"] = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return names


def is_under_torchrun() -> bool:
    return _TORCHRUN.run[0] in os.environ


def is_under_ray() -> bool:
    return "RAY_RAYLET_PID" in os.environ


def torchrun_logs() -> str:
    """The folder that torchrun makes on each machine, each time that it starts its workers."""
    return os.path.dirname(os.path.dirname(os.environ.get("TORCHELASTIC_ERROR_FILE", "")))


def _launchers() -> Iterator[_Launcher]:
    """The innermost first: torchrun may run under mpirun, and either inside a SLURM job."""
    yield _TORCHRUN
    if _DEEPSPEED.local_rank in os.environ:  # alone, $LOCAL_SIZE may mean anything
        yield _DEEPSPEED
    yield from (_OPEN_MPI, _MVAPICH)
    if _MPICH.local_world in os.environ:  # also Intel's mpirun; srun sets the others too
        yield _MPICH
    if not (_is_slurm_script() or _is_slurm_shell()):
        yield from (_SRUN, _SRUN._replace(world="SLURM_NTASKS"))
    if not _is_slurm_shell():  # any other launcher that speaks PMI
        yield _MPICH._replace(local_world="PMI_LOCAL_SIZE", local_rank="PMI_LOCAL_RANK")


def _count_here(text: str) -> int:
    """One number, or SLURM's list by node, in which "4(x2),3" stands for 4, 4, 3. Else 0."""
    runs = re.findall(r"(?:^|,)([0-9]+)(?:\(x([0-9]+)\))?", text)
    node = _number("SLURM_NODEID") if len(runs) > 1 and os.environ.get("SLURM_NODEID") else 0
    for count, nodes in runs:
        node -= int(nodes or 1)
        if node < 0:
            return int(count)
    return 0


def _first_set(names: Iterator[str]) -> str:
    return next((name for name in names if os.environ.get(name)), "")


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
