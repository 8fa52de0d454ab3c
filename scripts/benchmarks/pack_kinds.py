"""How many bytes `pack folder` stores in a CPU second, for each folder, as a ratio to the first.

    python -m scripts.benchmarks.pack_kinds photos videos sounds 'hr --with lr=lr' yolo

Each is packed in this process, in turn and several times, and its best time counts.
"""

import contextlib
import io
import shlex
import sys
import tempfile
import time
from pathlib import Path

from wdsload.cli import main

ROUNDS = 5


def rate(source: str) -> float:
    src, *flags = shlex.split(source)
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        if main(["pack", "folder", src, out, "--workers", "1", *flags]):
            sys.exit(f"{source} did not pack.")
        seconds = time.process_time() - start
        return sum(tar.stat().st_size for tar in Path(out).glob("*.tar")) / seconds


if __name__ == "__main__":
    rounds = [[rate(source) for source in sys.argv[1:]] for _ in range(ROUNDS)]
    best = [max(rates) for rates in zip(*rounds, strict=True)]
    for source, own in zip(sys.argv[1:], best, strict=True):
        print(f"{own / 1e6:7.0f} MB/s {own / best[0]:5.2f}x  {source}")
