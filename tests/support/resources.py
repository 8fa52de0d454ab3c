"""What this process holds. Look at what is new: an earlier test may let go of its own at will."""

import contextlib
import os
import threading

import psutil


def descriptors():
    """Each open descriptor with its file, since a number that was closed is used again."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # such as the listing's own
            status = os.fstat(number)
            found.add((number, status.st_dev, status.st_ino))
    return found


def resources():
    """The threads, child processes, shared memory and descriptors, in one set."""
    process = psutil.Process()
    workers = {child for child in process.children() if not _is_tracker(child)}
    maps = process.memory_maps(grouped=False)
    shared = {(each.addr, each.path) for each in maps if "memfd:wdsload" in each.path}
    return {*threading.enumerate(), *workers, *shared, *descriptors()}


def _is_tracker(process):
    try:
        return "resource_tracker" in str(process.cmdline())
    except psutil.NoSuchProcess:  # a zombie too, which counts as left behind
        return False
