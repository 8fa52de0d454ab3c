"""The manual's inference job, killed just before one of its renames."""

import itertools
import os
import signal
import sys
from pathlib import Path

killed_at, renames = int(sys.argv[1]), itertools.count(1)


def watch(event, arguments):
    is_ours = event == "os.rename" and str(arguments[1]).startswith("predictions")
    if is_ours and next(renames) == killed_at:
        os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(watch)
exec(Path("program.py").read_text())
