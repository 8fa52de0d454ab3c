"""Run several commands on one Ray, in the folder that test_ray.py made, and write report.json."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil

from tests.support.packing import run
from wdsload.pack import pack

RECODING = "--segment", 1, "--transcode", "--short-side", 24, "--max-count", 3
SMALL = "--max-count", 3


def run_task_and_die_once(task):
    """The first worker to get the second shard is killed in the middle of writing it."""
    from wdsload.pack import pack

    def die(field, value):
        Path(WITNESS).write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)

    if task.name == "train-000001.tar" and not os.path.exists(WITNESS):
        pack.stored_bytes = die
    return pack._run_task(task)


if __name__ == "__main__":
    WITNESS = os.path.abspath("killed")
    url = sys.argv[1]
    pack._run_task = run_task_and_die_once
    ray = ["--workers", 2, "--ray"]
    report = {
        "driver": os.getpid(),
        "pack": run("pack", "folder", "photos", f"{url}/packed", "--max-count", 3, *ray),
        "cut": run("pack", "folder", "films", "cut", *RECODING, *ray),
        "bucket": run("pack", "folder", f"{url}/photos", f"{url}/from-bucket", *SMALL, *ray),
        "shards": run("pack", "shards", f"{url}/packed", f"{url}/again", *SMALL, *ray),
        "table": run("pack", "table", f"{url}/hub", f"{url}/rows", *SMALL, *ray),
        "lists": run("pack", "table", f"{url}/chat/a.zip", "lists", *SMALL, *ray),
        "index": run("index", f"{url}/on-ray", *ray),
        "select": run("select", f"{url}/packed", f"{url}/chosen", "--where", "cls = 1", *ray),
        "bad": run("pack", "folder", "bad", "nothing", *ray),
        "commands": [],
        "listening": [],
    }
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            report["commands"].append(" ".join(process.cmdline()))
            sockets = process.net_connections()
        except psutil.Error:
            continue
        report["listening"] += [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
    Path("report.json").write_text(json.dumps(report))
