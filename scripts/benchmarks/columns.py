"""Choosing by columns: a join and a condition on real files, and a saved selection's first batch.

The pool has real indexes, Parquet files and a manifest. It has no tars, since none is read.
"""

import contextlib
import io
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import xxhash

import wdsload
from benchmarks import processes, simulation
from benchmarks.data import Settings
from benchmarks.report import Row, Table
from benchmarks.simulation import SHARD_SAMPLES, URL, Rank
from wdsload.format import index, manifest
from wdsload.storage import Store

CONDITION = "similarity > 0.7"
WAYS = {
    "join('{shard}.parquet').where": "{shard}.parquet",
    "join(one shuffled file).where": "all.parquet",
    "wdsload select, one worker": "{shard}.parquet",
    "DuckDB alone, on two Parquet files": "all.parquet",
    "filter, on the key alone": "",
}


def write_pool(folder: Path, shard_count: int) -> None:
    """Keys are img2dataset's. A table is in another order than its shard, and has 5% more rows."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    folder.mkdir(parents=True, exist_ok=True)
    builder, noise = index.IndexBuilder(), np.random.default_rng(0)
    for number in range(SHARD_SAMPLES):
        places = ("jpg", 512, 20_000, 2**63, (256, 256, 1)), ("txt", 21_504, 60, 2**63, (0, 0, 0))
        builder.add(b"#####%05d" % number, [(f, at + number * 22_016, *c) for f, at, *c in places])
    entry, template = builder.build("", SHARD_SAMPLES * 22_016 + 1024, b"")
    page_size, entries, tables = index.read_header(template).page_size, [], []
    for shard in range(shard_count):
        entries.append(replace(entry, name=f"{shard:05d}.tar"))
        pages = template.replace(b"#####", b"%05d" % shard)
        with open(folder / f"{shard:05d}.tar{index.INDEX_SUFFIX}", "wb") as file:
            for start in range(0, len(pages), page_size):
                page = pages[start : start + page_size - 8]
                file.write(page + xxhash.xxh64_intdigest(page).to_bytes(8, "little"))
        numbers = pa.array(shard * 10**5 + noise.permutation(SHARD_SAMPLES * 105 // 100))
        keys = pc.utf8_lpad(numbers.cast(pa.string()), 10, "0")
        tables.append(pa.table({"key": keys, "similarity": noise.random(len(keys), np.float32)}))
        pq.write_table(tables[-1], folder / f"{shard:05d}.parquet")
    whole = pa.concat_tables(tables).combine_chunks()
    pq.write_table(whole.take(noise.permutation(len(whole))), folder / "all.parquet")
    manifest.publish(Store(), str(folder), {"train": entries}, {})
    pq.write_table(wdsload.open(folder).table("key", "index"), folder / "ours.parquet")


def choose(way: str, folder: Path) -> Row:
    """From `open` to the count, with the import of pyarrow and DuckDB."""
    from wdsload import cli, pipeline  # noqa: F401

    before, began, cpu = psutil.Process().memory_info().rss, time.time(), time.process_time()
    table = str(folder / WAYS[way]) if "shard" not in WAYS[way] else WAYS[way]
    if way.startswith("join"):
        kept = len(wdsload.open(folder).join(table).where(CONDITION))
    elif way.startswith("filter"):
        kept = len(wdsload.open(folder).filter(lambda sample: sample.key[-1] in "123"))
    elif way.startswith("DuckDB"):
        import duckdb

        sql = (
            f"SELECT index FROM read_parquet(?) JOIN read_parquet(?) USING (key) WHERE {CONDITION}"
        )
        found = duckdb.execute(sql, [str(folder / "ours.parquet"), table]).fetchnumpy()
        kept = len(np.sort(found["index"]))
    else:
        argv = [str(folder), f"{folder}-chosen", "--join", table, "--where", CONDITION]
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(["select", *argv, "--workers=1"]) == 0
        kept = len(wdsload.open(f"{folder}-chosen"))
    spent = {"CPU s": time.process_time() - cpu, "wall s": time.time() - began}
    return {"kept": kept, **spent, "memory MiB": simulation.peak_growth(before)}


def write_selection(folder: Path) -> None:
    """A random 30% of the made-up dataset, through the real `save`."""
    from wdsload.plan.bitmap import BitmapBuilder, Kept
    from wdsload.select.save import save

    files, backend = simulation.MadeUpFiles(folder), Store._backend
    with mock.patch.object(Store, "_backend", lambda s, u: files if URL in u else backend(s, u)):
        whole = wdsload.open(URL)._definition
        lot = min(whole.selection.count, 10**7)
        chosen = np.flatnonzero(np.random.default_rng(0).random(lot) < 0.3)
        bitmap = BitmapBuilder(whole.selection.count)
        for first in range(0, whole.selection.count, lot):
            bitmap.add(chosen + first)
        kept = Kept(whole.selection, bitmap.finish())
        save(replace(whole, selection=kept), folder / "saved", bitmap)


def first_batch(rank: Rank) -> Row:
    with simulation.started(rank, ["cls"], url=f"{URL}/saved") as start:
        return start.row | {
            "memory MiB": simulation.peak_growth(start.memory_before),
            "bitmap requests": start.counts["selection requests"],
            "bitmap MiB": start.counts["selection bytes"] / 2**20,
        }


def run(settings: Settings) -> Iterator[Table]:
    rows = []
    for shard_count in [2] if settings.quick else [250, 1000]:
        folder = settings.work / f"pool-{shard_count}"
        if not (folder / "ours.parquet").exists():
            with processes.Process() as process:
                process.call(write_pool, folder, shard_count)
        for way in WAYS:
            with processes.Process() as process:
                row = process.call(choose, way, folder)
            rows.append({"way": way, "samples": shard_count * SHARD_SAMPLES} | row)
    yield Table(f"choosing the samples with {CONDITION}, in shards of {SHARD_SAMPLES:,}", rows)

    shard_count, rows = 100 if settings.quick else 100_000, []
    folder = simulation.manifest_folder(settings, shard_count)
    if not (folder / "saved" / "selection.json").exists():
        with processes.Process() as process:
            process.call(write_selection, folder)
    for number in 0, 63:
        with processes.Process() as process:
            rows.append(
                {"rank of 64": number} | process.call(first_batch, Rank(folder, number, 64))
            )
    size = sum(path.stat().st_size for path in (folder / "saved").iterdir()) / 2**20
    yield Table(
        f"from opening a saved 30% ({size:.0f} MiB) of {shard_count * SHARD_SAMPLES:,} samples to "
        f"the labels of a batch of {simulation.BATCH}, on made-up storage",
        rows,
    )
