"""How much memory a rank has to itself."""

import os
from contextlib import suppress

from wdsload.job import launchers
from wdsload.job.cores import control_groups


def memory_share() -> int:
    """In bytes: an equal part of the machine's, or of the strictest control group's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in control_groups(os.getpid(), "memory"):
        for name in "memory.max", "memory.limit_in_bytes":  # v2, v1
            with suppress(OSError, ValueError):  # for no limit, v2 says "max"
                limits.append(int((folder / name).read_text()))
    return min(limits) // launchers.local_world()[0]
