"""`pack shards` beside `pack folder` on the same photos, in CPU time with one worker.

python -m scripts.benchmarks.resharding PHOTOS
"""

import contextlib
import io
import sys
import tempfile
import time

from wdsload.cli import main

_ROUNDS = 3


def _seconds(source: str, src: str, out: str) -> float:
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        if main(["pack", source, src, out, "--workers", "0", "--overwrite"]):
            sys.exit(1)
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        first, second = f"{scratch}/first", f"{scratch}/second"
        rounds = [
            (_seconds("folder", sys.argv[1], first), _seconds("shards", first, second))
            for _ in range(_ROUNDS)
        ]
    folder, shards = map(min, zip(*rounds, strict=True))
    print(f"folder {folder:.2f} s, shards {shards:.2f} s: {folder / shards:.2f} times as fast")
