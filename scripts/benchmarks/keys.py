"""Lookups by key beside a dict. Run: python -m scripts.benchmarks.keys FOLDER [SAMPLES]"""

import random
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wdsload


def timed(what: str, work: Callable[[], Any]) -> Any:
    start = time.process_time()
    result = work()
    print(f"{what}: {(time.process_time() - start) * 1000:,.1f} CPU ms", flush=True)
    return result


def weigh(what: str, work: Callable[[], Any]) -> None:
    tracemalloc.start()
    _kept = work()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"{what}: holds {held / 2**20:.0f} MiB, at most {peak / 2**20:.0f}", flush=True)


def main(folder: str, count: int) -> None:
    keys = [f"{number * 0x9E3779B97F4A7C15 % 2**48:012x}" for number in range(count)]
    if not Path(folder).exists():
        with wdsload.ShardWriter(folder, max_count=10_000) as writer:
            for key in keys:
                writer.write({"__key__": key, "cls": 1})
    wanted, data = random.Random(0).choices(keys, k=10_000), wdsload.open(folder)
    data[0], data.select([0]).table("key")  # the imports are not timed

    def make_dict() -> dict[str, int]:
        return {key: at for at, key in enumerate(data.table("key")["key"].to_pylist())}

    def searched(pipeline: wdsload.Pipeline) -> wdsload.Pipeline:
        assert keys[0] in pipeline
        return pipeline

    positions = timed("making a dict", make_dict)
    timed("first lookup", lambda: searched(data))
    timed("first lookup, shuffled", lambda: searched(data.shuffle(0)))
    timed("10,000 of `key in dict`", lambda: [key in positions for key in wanted])
    timed("10,000 of `key in data`", lambda: [key in data for key in wanted])
    timed("10,000 of data[dict[key]]", lambda: [data[positions[key]] for key in wanted])
    timed("10,000 of data[key]", lambda: [data[key] for key in wanted])
    weigh("the dict", make_dict)
    weigh("the pipeline", lambda: searched(wdsload.open(folder)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000)
