"""Run as a module with `N ARGS...`: runs `wdsload ARGS...` and SIGKILLs it at its Nth change.

A change is a shard, index or receipt that is written but not yet in place, or its completion. When
a worker reaches the Nth, the main process is killed and the worker tries to stay alive.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time

from wdsload.cli import main
from wdsload.storage import Store

MAIN = os.getpid()
changes_left = multiprocessing.Value("i", int(sys.argv[1]))
create = Store.create


def change(url):
    if ".tar" not in url:
        return
    with changes_left.get_lock():
        changes_left.value -= 1
        if changes_left.value == 0:
            os.kill(MAIN, signal.SIGKILL)
            time.sleep(600)


@contextlib.contextmanager
def counted_create(store, url):
    with create(store, url) as file:
        yield file
        change(url)
    change(url)


if __name__ == "__main__":
    Store.create = counted_create
    sys.exit(main(sys.argv[2:]))
