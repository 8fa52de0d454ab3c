#!/usr/bin/env python
"""Time `wdsload pack folder` beside webdataset's ShardWriter, on the same files in one run.

    python scripts/bench_pack.py              # generated photos and 28x28 thumbnails
    python scripts/bench_pack.py --src DIR    # your own class folders

Both list the folder, shuffle, and copy each file's bytes and class into tars. wdsload also checks
every image, and writes checksums and an index. Imports are left out of both times.
The generated files are also packed by `pack table`, from a CSV file and from Parquet.
"""

import argparse
import contextlib
import io
import os
import random
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import webdataset
from PIL import Image

from wdsload import cli, native
from wdsload.job.cores import usable_cores
from wdsload.pack.options import PackOptions
from wdsload.pack.sources.folder.source import pack_folder

CLASSES = 20
DISTINCT_IMAGES = 32


def generate(folder, count, size, extension):
    """Blurred noise, which at 500x375 makes a JPEG as large as one of ImageNet."""
    chance = np.random.default_rng(0)
    encoded = []
    for _ in range(DISTINCT_IMAGES):
        noise = chance.integers(0, 256, (size[1] // 3, size[0] // 3, 3), np.uint8)
        image, file = Image.fromarray(noise).resize(size), io.BytesIO()
        if extension == "jpg":
            image.save(file, "JPEG", quality=90)
        else:
            image.convert("L").save(file, "PNG")
        encoded.append(file.getvalue())
    for number in range(count):
        path = folder / f"class{number % CLASSES}" / f"{number:07d}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded[number % DISTINCT_IMAGES])
    return folder


def with_webdataset(src, out):
    classes = sorted(entry.name for entry in os.scandir(src) if entry.is_dir())
    files = [
        (os.path.join(folder, name), label)
        for label, class_name in enumerate(classes)
        for folder, _, names in os.walk(src / class_name)
        for name in names
    ]
    random.Random(0).shuffle(files)
    out.mkdir()
    with webdataset.ShardWriter(str(out / "train-%06d.tar"), verbose=0) as writer:
        for number, (path, label) in enumerate(files):
            with open(path, "rb") as file:
                field = path.rpartition(".")[2].lower()
                writer.write({"__key__": f"{number:07d}", field: file.read(), "cls": label})
    return len(files)


def with_wdsload(workers):
    return lambda src, out: sum(pack_folder(src, out, PackOptions(workers=workers)).values())


def write_tables(src):
    """A CSV file that lists the images, and a Parquet file that holds them, as the Hub's do."""
    files = sorted(src.glob("*/*"))
    listing, embedded = src.with_suffix(".csv"), src.with_suffix(".parquet")
    rows = (f"{file.relative_to(src.parent)},{file.parent.name}\n" for file in files)
    listing.write_text("image,label\n" + "".join(rows))
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = pyarrow.table({"image": images, "label": [file.parent.name for file in files]})
    pyarrow.parquet.write_table(table, embedded, row_group_size=100, use_dictionary=False)

    def pack_table(path):
        def write(src, out):
            with contextlib.redirect_stdout(io.StringIO()):
                assert not cli.main(["pack", "table", str(path), str(out), "--workers", "0"])
            return len(files)

        return write

    return {"CSV, 1 core": pack_table(listing), "Parquet, 1 core": pack_table(embedded)}


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def compare(title, src, out, rounds, others=None):
    writers = {
        "webdataset": with_webdataset,
        "wdsload, 1 core": with_wdsload(0),
        "wdsload, all cores": with_wdsload(None),
        **(others or {}),
    }
    rates, costs = {name: [] for name in writers}, {name: [] for name in writers}
    for _ in range(rounds):
        for name, write in writers.items():
            started, cpu_before = time.perf_counter(), cpu_seconds()
            count = write(src, out)
            rates[name].append(count / (time.perf_counter() - started))
            costs[name].append((cpu_seconds() - cpu_before) / count)
            shutil.rmtree(out)
    print(f"\n{title:34}{'samples/s':>10}{'CPU us/sample':>15}{'speed ratio':>13}")
    for name in writers:
        rate, cost = statistics.median(rates[name]), statistics.median(costs[name])
        ratio = rate / statistics.median(rates["webdataset"])
        print(f"  {name:32}{rate:10,.0f}{cost * 1e6:15.0f}{ratio:12.2f}x")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--src", type=Path, help="a folder of class folders")
    parser.add_argument("--count", type=int, default=4000, help="photos; five times as many small")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--scratch", help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    print(f"{usable_cores()} cores, C kernel {'on' if native.available() else 'off'}")
    with tempfile.TemporaryDirectory(dir=args.scratch) as name:
        scratch = Path(name)
        if args.src:
            compare(args.src.name, args.src, scratch / "out", args.rounds)
            return
        for count, size, kind in (args.count, (500, 375), "jpg"), (5 * args.count, (28, 28), "png"):
            src = generate(scratch / kind, count, size, kind)
            title = f"{count:,} {size[0]}x{size[1]} {kind}"
            compare(title, src, scratch / "out", args.rounds, write_tables(src))


if __name__ == "__main__":
    main()
