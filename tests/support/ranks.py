"""Run a function as the ranks of a real gloo job, on loopback."""

import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
HOST = "127.0.0.1"
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class LoopbackStore:
    """The job's key-value store. torch's own would listen on every interface.

    With `env`, torchrun and init_process_group join it as they would a torchrun agent's.
    """

    def __init__(self):
        self._socket = socket.create_server((HOST, 0))
        self.port = self._socket.getsockname()[1]
        self.env = ENVIRONMENT | {
            "MASTER_ADDR": HOST,
            "MASTER_PORT": str(self.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }

    def __enter__(self):
        from torch.distributed import TCPStore

        descriptor = self._socket.detach()
        self._server = TCPStore(
            HOST, self.port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        return self

    def __exit__(self, *exception):
        del self._server


def kill_trees(processes):
    """SIGKILL these children and all their descendants, by process id."""
    alive = [psutil.Process(each.pid) for each in processes if each.poll() is None]
    for victim in [each for root in alive for each in (root, *root.children(recursive=True))]:
        try:
            victim.kill()
        except psutil.NoSuchProcess:
            continue
    for process in processes:
        process.wait()


def run_job(name, folder):
    """Run `tests/distributed/jobs/<name>.py` in `folder`."""
    log = folder / f"{name}.log"
    env = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
    with log.open("w") as file:
        command = [sys.executable, "-m", f"tests.distributed.jobs.{name}"]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
    try:
        process.wait(540)
    finally:
        kill_trees([process])
    assert process.returncode == 0, log.read_text()[-6000:]


def results(folder, function):
    """What each rank returned from the function of this name."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{function}-*.json"))]


def fork_ranks(function, world, is_killed=False):
    """For a job's main block. Forking spares each rank the seconds that importing torch takes."""
    store = LoopbackStore()
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=_be_rank, args=(function, rank, world, store.env))
        for rank in range(world)
    ]
    for process in ranks:
        process.start()
    with store:
        while running := [each for each in ranks if each.exitcode is None]:
            if any(each.exitcode for each in ranks):
                for process in running:
                    process.kill()
            multiprocessing.connection.wait([each.sentinel for each in running], 0.2)
    assert [each.exitcode for each in ranks] == [-signal.SIGKILL if is_killed else 0] * world


def _be_rank(function, rank, world, env):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    os.environ.update(env, TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    os.environ.update({name: str(value) for name, value in place.items()})
    Path(f"{function.__name__}-{rank}.json").write_text(json.dumps(function(rank)))
