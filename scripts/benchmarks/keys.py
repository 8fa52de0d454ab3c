"""Finding samples by their keys, beside a dict from keys to positions."""

import random
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import wdsload
from benchmarks.data import Settings
from benchmarks.report import LEAD, Row, Table
from benchmarks.timing import medians, timed_once


def weigh(way: str, make: Callable[[], Any]) -> Row:
    tracemalloc.start()
    _kept = make()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"way": way, "held MiB": held / 2**20, "peak MiB": peak / 2**20}


def run(settings: Settings) -> Iterator[Table]:
    count = 100 if settings.quick else 1_000_000
    keys = [f"{number * 0x9E3779B97F4A7C15 % 2**48:012x}" for number in range(count)]
    if not ((folder := settings.work / f"keys-{count}") / "shardindex.json").exists():
        with wdsload.ShardWriter(folder, max_count=10_000, overwrite=True) as writer:
            for key in keys:
                writer.write({"__key__": key, "cls": 1})

    def make_dict() -> dict[str, int]:
        table = wdsload.open(folder).table("key")
        return {key: at for at, key in enumerate(table["key"].to_pylist())}

    def searched() -> wdsload.Pipeline:
        pipeline = wdsload.open(folder)
        assert keys[0] in pipeline
        return pipeline

    data, positions, rows = searched(), make_dict(), []
    wanted = random.Random(0).choices(keys, k=count // 100)
    for work, ways in {
        "opening and a first lookup": (searched, make_dict),
        f"{len(wanted):,} of key in data": (
            lambda: [key in data for key in wanted],
            lambda: [key in positions for key in wanted],
        ),
        f"{len(wanted):,} of data[key]": (
            lambda: [data[key] for key in wanted],
            lambda: [data[positions[key]] for key in wanted],
        ),
    }.items():
        turns = medians({way: partial(timed_once, way) for way in ways}, settings.rounds)
        own, peer = (1000 / turn.rate for turn in turns.values())
        rows.append({"work": work, "wdsload": own, "dict": peer, LEAD: peer / own})
    yield Table(f"ms among {count:,} keys", rows)
    yield Table("memory to find keys", [weigh("wdsload", searched), weigh("dict", make_dict)])
