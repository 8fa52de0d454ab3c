"""A stand-in for `python` whose processes have imported torch already, which saves seconds each.

A server imports it once, and forks for each call. The caller's process only passes on its
arguments, environment and standard streams, and ends with the fork's status. Killing it kills the
fork. Tests of start-up, exit or signals need the real `sys.executable`.
"""

import json
import os
import socket
import sys

PRELOADED = "torch", "torchvision", "torch.distributed.checkpoint"


def warm_python():
    """The path of the program, which takes a script, `-m module` or `-c code`."""
    import atexit
    import shlex
    import shutil
    import subprocess
    import tempfile
    from pathlib import Path

    if not _started:
        folder = Path(tempfile.mkdtemp(prefix="warm-"))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / "socket"))
            listener.listen()
            command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
            env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
            options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "env": env}
            server = subprocess.Popen(command, **options)
        client = shlex.join([sys.executable, "-PS", __file__, str(folder / "socket")])
        (folder / "python").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        (folder / "python").chmod(0o755)
        atexit.register(lambda: (server.kill(), server.wait(), shutil.rmtree(folder)))
        _started.append(str(folder / "python"))
    return _started[0]


_started = []


def call(address, arguments):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b" "], [0, 1, 2])
        line.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        return int(line.makefile().readline() or 1)


def serve(listener):
    """Returns only in a fork, with its arguments. The server ends when its input does."""
    import gc
    import importlib
    import select

    gc.disable()
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    running = {}  # process id -> the caller's line
    while True:
        ready, _, _ = select.select([sys.stdin, listener, *running.values()], [], [], 0.02)
        for pid, line in list(running.items()):
            if line in ready or sys.stdin in ready:
                os.killpg(pid, 9)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with running.pop(pid):
                    if line not in ready:
                        line.sendall(b"%d\n" % (os.waitstatus_to_exitcode(status) % 256))
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            line, _ = listener.accept()
            streams = socket.recv_fds(line, 1, 3)[1]
            with line.makefile() as reader:
                arguments, env, folder = json.loads(reader.readline())
            if pid := os.fork():
                running[pid] = line
            else:
                os.setpgid(0, 0)
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
            for stream in streams:
                os.close(stream)
            if not pid:
                for each in listener, line, *running.values():
                    each.close()
                os.environ.clear()
                os.environ.update(env)
                os.chdir(folder)
                return arguments


def run(arguments):
    import runpy
    import types

    is_script = arguments[0] not in ("-c", "-m")
    first = os.path.dirname(os.path.abspath(arguments[0])) if is_script else os.getcwd()
    sys.path[:0] = [first, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if is_script:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
        return
    sys.argv = [arguments[0], *arguments[2:]]
    if arguments[0] == "-m":
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(arguments[1], vars(module))


def end_quickly(run_it):
    """Taking torch's modules apart again would take a second."""
    import atexit
    import threading
    import traceback

    status = 0
    try:
        run_it()
    except SystemExit as error:
        status = (
            error.code if isinstance(error.code, int | None) else print(error, file=sys.stderr) or 1
        )
    except BaseException:
        status = traceback.print_exc() or 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status or 0)


if __name__ == "__main__":
    if sys.argv[1] != "serve":
        sys.exit(call(sys.argv[1], sys.argv[2:]))
    given = serve(socket.socket(fileno=int(sys.argv[2])))
    end_quickly(lambda: run(given))
