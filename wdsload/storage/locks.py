"""Locks on files, which the system frees if their holder is killed, but not if it is stopped."""

import contextlib
import fcntl
import os
import socket
import time

_NOTE_AT, _NOTE_BYTES = 64, 128  # the start of the file is its user's own
_LOCK_SECONDS = 2  # the workers of a killed process take a moment to follow it


def try_lock(descriptor: int) -> bool:
    """Take the lock if it is free, and note who holds it. Raises on a file system without locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    note = f"process {os.getpid()} on {socket.gethostname()}"
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, os.fsencode(note).ljust(_NOTE_BYTES), _NOTE_AT)
    return True


def lock_folder(descriptor: int) -> bool:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
            continue
        except OSError:
            pass  # a file system that cannot lock folders
        return True
    return False


def holder(descriptor: int) -> str:
    return os.fsdecode(os.pread(descriptor, _NOTE_BYTES, _NOTE_AT)).strip() or "another process"


def release(descriptor: int) -> None:
    """Unlock and close. Closing is not enough if a forked child holds a copy."""
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
