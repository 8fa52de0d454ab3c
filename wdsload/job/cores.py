"""How many cores a rank has to itself.

A launcher may bind each rank to some of the job's cores, alone or with other ranks. So it is the
launcher's cores that are divided, and a rank's own only limit its share.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from wdsload.job import launchers

_PROC = Path("/proc")


def usable_cores() -> int:
    """Those that this process may run on, within its quota."""
    return _within_quota(len(_allowed(os.getpid())), os.getpid())


def core_share(local_ranks: int) -> int:
    usable, (ranks, variables) = usable_cores(), launchers.local_world()
    whole = _job_cores(variables) if ranks > 1 else usable
    return max(min(usable, whole // max(ranks, local_ranks)), 1)


def cpu_quota(pid: int) -> float | None:
    """The cores' worth of time that the strictest control group around a process allows."""
    quotas = []
    for folder in control_groups(pid, "cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # v2, v1
            with suppress(OSError, ValueError):  # for no limit, v2 says "max" and v1 says -1
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def _job_cores(variables: set[str]) -> int:
    """The launcher's, which taskset may have narrowed. Failing that, those of the cpuset."""
    own = os.getpid()
    with suppress(OSError):  # the launcher is root's, as under srun, or outside this container
        launcher = _launcher(variables)
        if (allowed := _allowed(launcher)) >= _allowed(own):
            return _within_quota(len(allowed), launcher)
    return _within_quota(_cpuset_size(own) or os.cpu_count() or 1, own)


def _launcher(variables: set[str]) -> int:
    """The nearest ancestor without a rank's variables. A script between the two has them."""
    pid, marks = os.getpid(), {os.fsencode(f"{name}={os.environ[name]}") for name in variables}
    while True:
        pid = int((_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        if marks.isdisjoint((_PROC / f"{pid}/environ").read_bytes().split(b"\0")):
            return pid


def _allowed(pid: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _within_quota(cores: int, pid: int) -> int:
    return min(cores, math.ceil(cpu_quota(pid) or cores))


def _cpuset_size(pid: int) -> int | None:
    for folder in control_groups(pid, "cpuset"):
        for name in "cpuset.cpus.effective", "cpuset.effective_cpus":  # v2, v1
            with suppress(OSError, ValueError):
                ranges = [part.split("-") for part in (folder / name).read_text().split(",")]
                return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)
    return None


def control_groups(pid: int, controller: str) -> Iterator[Path]:
    """The folders of a process's control group and of those around it, from the inside out."""
    paths: dict[str, PurePosixPath] = {}  # by controller; v2 names none
    for line in _lines(_PROC / f"{pid}/cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _lines(_PROC / "self/mountinfo"):
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2":
            group = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = paths.get(controller)
        else:
            continue
        # A container's mount shows only the part of the tree below its own group.
        inner = group.relative_to(root) if group and group.is_relative_to(root) else PurePosixPath()
        yield from (Path(mount, each) for each in (inner, *inner.parents))


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]
    except OSError:
        return []
