#!/usr/bin/env python
"""Measure wdsload beside its peers, on the same shards and cores, taking turns in one run.

cases (train and tiny unless given):
  train, tiled, eval    ImageNet's chains on photos; tiled is as packed with --tile-jpeg
  large, png, webp      the train chain on 12-megapixel JPEGs, PNGs and WebPs
  tiny                  28x28 PNGs
  video                 clips beside torchcodec and decord, from files as stored and transcoded
  videos                that and four more, also one by one: video-spread, video-720p, video-hevc,
                        video-av1
  lambda, recipe        Python transforms; TrivialAugment or ColorJitter, erasing and captions
  recipes               whole recipes, also one by one: clip, timm, timm-eval, reference, simclr,
                        dino, dino-compiled, convert, segmentation
  sound                 WAV, FLAC and MP3 to 16 kHz mono, and to Whisper's features
  processors, naflex    Hugging Face's image processors; timm's NaFlex transform with patches
  results               what two workers gain for code with megabytes of results
  remote                from a local S3 server, with and without 50 ms added to each request
  shuffle               how well each order trains on data sorted by class, and what it costs on S3
  blend                 200 sources beside one dataset; a far step; packing sequences
  sequences             define beside datasets' map, if installed; cut packs beside a DataLoader
  budgets               memory of 40 datasets and over 100 breaks; ulimit -n 256; the Hub's calls
  gil, serial, memory   what the loader costs the training loop; the work that cores cannot share
  scale, planet         a billion samples' first step; a rank among 1,024 on five billion
  columns               join and where on 10 million samples; a saved selection of a billion
  groups                together beside a DataLoader's samplers; planning 10 million samples
  keys                  finding a sample among a million by its key, beside a dict
  first-day             the requests of ranks that open a read-only bucket without indexes
  pack, sources         packing beside webdataset's writer; the recipes beside plain DataLoaders
  recoding              --short-side, --transcode and --segment, beside Pillow and ffmpeg
  device                what --device runs: delivery on a GPU, and a ResNet-50's waiting
  all                   every case but device

Peers run at the best of several worker counts, wdsload at its default. Rates are medians of the
rounds. Memory is the proportional set size of a loader's processes, torch included and mapped
files not. Run it on an idle machine. `pip install ".[bench]"` brings webdataset, DALI and
Albumentations; litData, Mosaic Streaming and SPDL join if they can be imported. The peer
torchvision is a DataLoader with decode_image and uint8 transforms. spdl decodes with the system's
FFmpeg, and spdl+torchvision runs torchvision's work in its threads.
"""

# ruff: noqa: E402
import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # for tests/support's servers, and wdsload if it is not installed

from benchmarks import (
    blends,
    columns,
    costs,
    device,
    first_day,
    groups,
    keys,
    processors,
    recoding,
    remote,
    sequences,
    shuffling,
    simulation,
    sound,
    throughput,
    video,
)
from benchmarks.contenders import PEERS
from benchmarks.data import CORES, Settings
from benchmarks.report import Table
from benchmarks.results import run as run_results

from wdsload import native

PHOTOS = ROOT.parent / "shared" / "data" / "photos"


def run_pack(settings):
    """It prints its own tables."""
    count = ["--count=8"] if settings.quick else []
    script = Path(__file__).with_name("bench_pack.py")
    print("\npack: ", end="", flush=True)
    paths = os.pathsep.join(sys.path)
    command = [sys.executable, script, f"--rounds={settings.rounds}", *count]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
    return []


def run_sources(settings):
    from benchmarks import sources

    if settings.photos is None or not (settings.photos.parent / "kohya").is_dir():
        rows = [{"source": "all", "note": "skipped: their raw files must lie beside --photos"}]
    else:
        rows = sources.run(settings.photos.parent, settings.seconds, settings.rounds)
    yield Table("samples/s of each recipe, and of a plain DataLoader on the raw files", rows)


def run_budgets(settings):
    from benchmarks import budgets  # it imports torch, which other cases' processes do without

    return budgets.run(settings)


CASES = {
    **{name: partial(throughput.run, name) for name in throughput.RACES},
    "recipes": partial(throughput.run_recipes, [*throughput.RECIPE_TITLES]),
    **{name: partial(throughput.run_recipes, [name]) for name in throughput.RECIPE_TITLES},
    "processors": partial(processors.run, [*processors.PROCESSORS]),
    "naflex": partial(processors.run, ["naflex"]),
    "results": run_results,
    "videos": video.run,
    **{name: partial(video.run, cases=(case,)) for name, case in video.CASES.items()},
    "remote": remote.run,
    "blend": blends.run,
    "groups": groups.run,
    "keys": keys.run,
    "sequences": sequences.run,
    "budgets": run_budgets,
    "shuffle": shuffling.run,
    "gil": costs.run_gil,
    "serial": costs.run_serial,
    "memory": costs.run_memory,
    "scale": simulation.run_scale,
    "columns": columns.run,
    "planet": simulation.run_planet,
    "first-day": first_day.run,
    "sound": sound.run,
    "pack": run_pack,
    "recoding": recoding.run,
    "sources": run_sources,
    "device": device.run,
}
PACKAGES = "torch torchvision pillow webdataset nvidia-dali-cuda130 litdata mosaicml-streaming spdl"
PACKAGES += " albumentations opencv-python-headless timm open_clip_torch torchcodec decord av"


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE")
    add(
        "--photos",
        type=Path,
        metavar="DIR",
        help="JPEGs, at any depth; generated if there are none",
    )
    add("--seconds", type=float, metavar="S", help="of each turn (3; 2 with --device)")
    add("--rounds", type=int, metavar="N", help="turns for each contender (5; 3 with --device)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--device", help="such as cuda")
    add("--peers", metavar="A,B", help=f"some of {','.join(PEERS)}, or none")
    add("--work-dir", type=Path, metavar="DIR", help="keep the shards here for the next run")
    add("--quick", action="store_true", help="only show that the cases run; ignore the figures")
    args = parser.parse_args()
    if args.cases == ["all"]:
        left_out = "device", *throughput.RECIPE_TITLES, *video.CASES
        args.cases = [name for name in CASES if name not in left_out]
    if args.device and "device" not in args.cases:
        args.cases.append("device")
    args.cases = args.cases or ["train", "tiny"]
    args.peers = None if args.peers is None else args.peers.split(",")
    for given, known in (args.cases, [*CASES]), (args.peers or [], [*PEERS, "none"]):
        if unknown := set(given) - set(known):
            parser.error(f"{min(unknown)!r} is not one of {', '.join(known)}")
    seconds, rounds = (0, 1) if args.quick else (2, 3) if args.device else (3, 5)
    args.seconds = seconds if args.seconds is None else args.seconds
    args.rounds = rounds if args.rounds is None else args.rounds
    if args.rounds < 1 or args.seconds < 0:
        parser.error("--rounds must be 1 or more, and --seconds 0 or more")
    args.photos = args.photos or (PHOTOS if PHOTOS.is_dir() else None)
    return args


def describe_machine(settings):
    sizes, versions = list(map(len, settings.jpegs)), {}
    origin = f"from {settings.photos}" if settings.photos else "generated (see --photos)"
    for name in PACKAGES.split():
        if found := next(iter(metadata.distributions(name=name)), None):
            versions[name] = found.version
    return {
        "machine": f"{platform.machine()}, {CORES} cores, load {os.getloadavg()[0]:.1f}",
        "python": platform.python_version(),
        "kernel": native.describe(),
        "packages": versions,
        "photos": f"{len(sizes)} JPEGs of {sum(sizes) // len(sizes):,} bytes on average, {origin}",
    }


def main():
    args = parse_arguments()
    failed = False
    with tempfile.TemporaryDirectory(prefix="wdsload-bench-") as temporary:
        work = (args.work_dir or Path(temporary)).resolve()
        settings = Settings(
            work, args.photos, args.seconds, args.rounds, args.peers, args.device, args.quick
        )
        results = describe_machine(settings)
        print("\n".join(f"{name}: {value}" for name, value in results.items()), flush=True)
        for case in args.cases:
            try:
                for table in CASES[case](settings):
                    print(f"\n{case}: {table}", flush=True)
                    results.setdefault("cases", {}).setdefault(case, []).append(table._asdict())
                    if args.json:
                        args.json.write_text(json.dumps(results, indent=1) + "\n")
            except Exception:
                print(f"\n{case}: failed\n{traceback.format_exc()}", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
