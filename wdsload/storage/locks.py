"""Locks on files, which the system frees if their holder is killed, but not if it is stopped."""

import contextlib
import os
import socket
import time

_NOTE_AT, _NOTE_BYTES = 64, 128  # the start of the file is its user's own
_LOCK_SECONDS = 2  # the workers of a killed process take a moment to follow it


def try_lock(descriptor: int) -> bool:
    """Take the lock if it is free, and note who holds it. Raises on a file system without locks."""
    from filelock import lock_descriptor  # here, as most programs take no lock and it takes 30 ms

    if not lock_descriptor(descriptor, blocking=False):
        return False
    note = f"process {os.getpid()} on {socket.gethostname()}"
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, os.fsencode(note).ljust(_NOTE_BYTES), _NOTE_AT)
    return True


def lock_folder(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_SECONDS
    with contextlib.suppress(OSError):  # a file system that cannot lock folders
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True


def holder(descriptor: int) -> str:
    return os.fsdecode(os.pread(descriptor, _NOTE_BYTES, _NOTE_AT)).strip() or "another process"


def release(descriptor: int) -> None:
    """Unlock and close. Closing is not enough if a forked child holds a copy."""
    from filelock import unlock_descriptor

    with contextlib.suppress(OSError):
        unlock_descriptor(descriptor)
    os.close(descriptor)
