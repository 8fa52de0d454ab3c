"""Which process this is, and since when."""

import functools
import os
import time
from pathlib import Path

_IMPORTED = time.time()


def process_name() -> str:
    """Tells this process from any other, on any machine. Empty where Linux cannot tell."""
    return _own_name(os.getpid())


def name_of(pid: int) -> str:
    """Empty if it has ended."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        state, *status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        place = f"{boot}/{os.readlink('/proc/self/ns/pid')}/{os.getuid()}"
    except OSError:
        return ""
    return "" if state == b"Z" else f"{place} {pid} {int(status[18])}"


_own_name = functools.cache(name_of)


def process_age() -> float:
    """Seconds since this process began, or else since it imported this module."""
    if not (name := process_name()):
        return time.time() - _IMPORTED
    began = int(name.rpartition(" ")[2]) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began
