"""`pack --short-side`, `--transcode` and `--segment`, beside Pillow and the ffmpeg program.

Each way runs as whole commands on all cores. The peers write loose files: they neither check,
shuffle nor index them.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.data import Settings
from benchmarks.report import Row, Table
from benchmarks.timing import Turn, medians, timed_once
from wdsload.job.cores import usable_cores

REAL = Path(__file__).resolve().parents[3] / "shared" / "data"
X264 = (
    "-c:v libx264 -preset medium -tune fastdecode -crf 22 -c:a copy -threads 1 -x264-params "
    "keyint=32:bframes=7:b-adapt=0:b-pyramid=none:ref=1:scenecut=0:psy=0:aq-mode=0"
)
CUT = "-f segment -segment_time 10 -reset_timestamps 1"
PILLOW = """
import multiprocessing, pathlib, sys
from PIL import Image, ImageOps

def shrink(path):
    with Image.open(path) as image:
        image.draft("RGB", (256, 256))
        small = ImageOps.cover(ImageOps.exif_transpose(image), (256, 256))
        small.save(pathlib.Path(sys.argv[2], path.name), quality=95)

with multiprocessing.get_context("fork").Pool(int(sys.argv[3])) as pool:
    pool.map(shrink, list(pathlib.Path(sys.argv[1]).iterdir()))
"""


def ffmpeg(source: Path, flags: str, target: Path, before: str = "") -> list[str]:
    start = f"ffmpeg -v error -threads 1 {before} -i".split()
    return [*start, str(source), *flags.split(), str(target)]


def write_sources(folder: Path, real: Path, scale: int) -> None:
    for name in "photos", "videos", "films", "mp3", "flac":
        (folder / name).mkdir(parents=True)
    random = np.random.default_rng(0)
    for number, path in enumerate(sorted(real.glob("photos/*/*"))[:8]):
        large = np.array(Image.open(path).convert("RGB").resize((2000, 1500)))
        grainy = (large + random.normal(0, 3, large.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(grainy).save(first := folder / "photos" / f"{number}.jpg", quality=90)
        for copy in range(50 * scale):
            first.with_stem(f"{number}_{copy}").hardlink_to(first)
    for path in real.glob("videos/*.mp4"):
        for copy in range(scale):
            shutil.copy(path, folder / "videos" / f"{copy}_{path.name}")
    long = {"films": "videos/kinetics_a.mp4", "mp3": "audio/speech_48k.mp3"}
    for name, source in (long | {"flac": "audio/librispeech.flac"}).items():
        for copy in range(2 * scale):
            target = folder / name / f"{copy}{Path(source).suffix}"
            flags = "-t 1200" + (" -c copy" if name in long else "")
            subprocess.run(ffmpeg(real / source, flags, target, "-stream_loop 400"), check=True)


def turn(commands: list[list[str]], out: Path) -> Turn:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    call = partial(subprocess.run, check=True, capture_output=True)
    with ThreadPoolExecutor(usable_cores()) as pool:
        return timed_once(lambda: [*pool.map(call, commands)])


def compare(folder: Path, rounds: int) -> Iterator[Row]:
    out = folder / "out"
    for name, flags, theirs in [
        ("photos", "--short-side 256", None),
        ("videos", "--transcode", X264),
        ("videos", "--short-side 128", f"-vf scale=-2:128 {X264}"),
        ("films", "--segment 10", f"-c copy {CUT}"),
        ("mp3", "--segment 10", f"-c copy {CUT}"),
        ("flac", "--segment 10", CUT),
    ]:
        source = folder / name
        peer = [[sys.executable, "-c", PILLOW, str(source), str(out), str(usable_cores())]]
        if theirs:
            number = "%05d" * (CUT in theirs)
            peer = [
                ffmpeg(f, theirs, out / f"{f.stem}_{number}{f.suffix}") for f in source.iterdir()
            ]
        ours = [sys.executable, "-m", "wdsload", "pack", "folder", str(source), str(out)]
        ways = {"own": partial(turn, [ours + flags.split()], out), "peer": partial(turn, peer, out)}
        own, other = medians(ways, rounds).values()
        yield {
            "work": f"{name} {flags}",
            "peer": "ffmpeg" if theirs else "Pillow",
            "s": 1 / own.rate,
            "peer s": 1 / other.rate,
            "CPU s": own.cpu_ms / 1000,
            "peer CPU s": other.cpu_ms / 1000,
            "times as fast": own.rate / other.rate,
        }


def run(settings: Settings) -> Iterator[Table]:
    if settings.quick or not (REAL.is_dir() and shutil.which("ffmpeg")):
        return
    if not (folder := settings.work / "recoding").exists():
        write_sources(folder, REAL, scale=4)
    yield Table("recoding while packing", list(compare(folder, settings.rounds)))
