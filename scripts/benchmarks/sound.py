"""Sounds to 16 kHz mono, beside soundfile and soxr in a DataLoader.

The peer reads the raw files, mixes their channels the quickest way that numpy has, and for a piece
reads only that piece. Whole sounds of a case are equally long, so both sides stack them.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wdsload
from benchmarks.data import CORES, Settings
from benchmarks.jobs import Feed
from benchmarks.report import LEAD, Row, Table
from benchmarks.timing import Turn, best_workers, medians, timed_feed

RATE, BATCH = 16_000, 16


class Case(NamedTuple):
    field: str
    rate: int
    channels: int
    length: float  # seconds
    piece: float | None = None
    real: Path | None = None  # taken as it is

    def __str__(self) -> str:
        taken = f"{self.piece:g} s of " if self.piece else ""
        layout = "stereo" if self.channels > 1 else "mono"
        kind = self.real.name if self.real else self.field
        return f"{taken}{self.length:.3g} s, {kind}, {self.rate / 1000:g} kHz {layout}"


SHAPES = [
    (16_000, 1, 1),
    (16_000, 1, 12),
    (22_050, 1, 7),
    (44_100, 2, 10),
    (48_000, 1, 5),
    (44_100, 2, 120, 5),
]
CASES = [Case(field, *shape) for field in ("wav", "flac", "mp3") for shape in SHAPES]


def real_cases(settings: Settings) -> Iterator[Case]:
    """The sounds that lie beside --photos, whole and a second of each."""
    import soundfile

    for path in sorted(settings.photos.parent.glob("audio/*")) if settings.photos else ():
        info = soundfile.info(path)
        for piece in None, 1:
            yield Case(path.suffix[1:], info.samplerate, info.channels, info.duration, piece, path)


def speech(settings: Settings) -> np.ndarray:
    """At 16 kHz: real if it lies beside --photos, or else noise that swells as words do."""
    import soundfile

    if settings.photos and (real := settings.photos.parent / "audio/librispeech.flac").exists():
        return soundfile.read(real, dtype="float32")[0]
    noise = np.convolve(np.random.default_rng(0).normal(0, 0.02, 16 * RATE), np.hanning(9), "same")
    return (noise * np.sin(np.arange(len(noise)) / 2000)).astype(np.float32)


def make_up(path: Path, number: int, case: Case, settings: Settings) -> None:
    import soundfile
    import soxr

    source = soxr.resample(speech(settings), RATE, case.rate)
    shifts = [number * case.rate + 99 * channel for channel in range(case.channels)]
    sound = [np.resize(np.roll(source, n), round(case.length * case.rate)) for n in shifts]
    with soundfile.SoundFile(path, "w", case.rate, case.channels) as file:
        file.write(0.9 * np.stack(sound, 1))


def written(case: Case, settings: Settings) -> tuple[list[Path], Path]:
    """The raw files, each named many times, and shards of about 100 MB."""
    name = case.real.name if case.real else "{}-{}-{}-{}".format(*case)
    folder = settings.work / f"sound-{name}"
    paths = [case.real or folder / f"{number}.{case.field}" for number in range(4)]
    if not (folder / "shards" / "shardindex.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for number, path in enumerate([] if case.real else paths):
            make_up(path, number, case, settings)
        files = [path.read_bytes() for path in paths]
        count = BATCH if settings.quick else min(max(10**8 // len(files[0]), BATCH), 2048)
        with wdsload.ShardWriter(folder / "shards", overwrite=True) as writer:
            for number in range(count):
                sample = {case.field: files[number % 4], "txt": "some words that were said"}
                writer.write({"__key__": f"{number}", **sample})
    return paths, folder / "shards"


class Files:
    def __init__(self, paths: list[Path], piece: float | None, finish: Callable[..., Any]) -> None:
        self._paths, self._piece, self._finish = paths, piece, finish

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, number: int) -> dict[str, Any]:
        import soundfile
        import soxr
        import torch

        with soundfile.SoundFile(self._paths[number % len(self._paths)]) as file:
            rate, count = file.samplerate, -1
            if self._piece:
                count = round(self._piece * rate)
                file.seek(random.randrange(file.frames - count))
            sound = file.read(count, "float32")
        if sound.ndim > 1:
            sound = (sound[:, 0] + sound[:, 1]) * 0.5
        sound = sound if rate == RATE else soxr.resample(sound, rate, RATE)
        return {"audio": self._finish(torch.from_numpy(sound)[None])}


def unchanged(sound: Any) -> Any:
    return sound


def whisper_features(extractor: Any, sound: Any) -> Any:
    return extractor(sound[0].numpy(), sampling_rate=RATE, return_tensors="pt").input_features[0]


def rate_of(batches: Iterator[Any], ahead: int, seconds: float) -> Turn:
    return timed_feed(Feed(batches, ahead, CORES), seconds, lambda batch: len(batch["audio"]))


def race(case: Case, settings: Settings, finish: Callable[..., Any] = unchanged) -> Row:
    from torch.utils.data import DataLoader

    paths, shards = written(case, settings)
    decoder = wdsload.decoders.audio(RATE, seconds=case.piece)
    data = wdsload.open(shards).shuffle(seed=0).repeat(1000).decode(audio=(case.field, decoder))
    data = data if finish is unchanged else data.transform("audio", finish)

    def ours() -> Turn:
        with data.batch(BATCH).load() as loader:
            return rate_of(iter(loader), 4 * CORES, settings.seconds)

    def peer(workers: int, seconds: float) -> Turn:
        loader = DataLoader(Files(paths, case.piece, finish), BATCH, num_workers=workers)
        return rate_of(iter(loader), 2 * workers + 1, seconds)

    counts = [0] if settings.quick else [0, CORES, CORES + CORES // 2]
    workers = best_workers(partial(peer, seconds=settings.seconds / 2), counts)
    ways = {"wdsload": ours, "DataLoader": partial(peer, workers, settings.seconds)}
    own, other = medians(ways, settings.rounds).values()
    return {
        "sounds": str(case),
        "wdsload": own.rate,
        "CPU ms": own.cpu_ms,
        "DataLoader": other.rate,
        "its CPU ms": other.cpu_ms,
        "its workers": workers,
        LEAD: own.rate / other.rate,
    }


def run(settings: Settings) -> Iterator[Table]:
    from transformers import WhisperFeatureExtractor

    cases = CASES[:: len(SHAPES)] if settings.quick else [*CASES, *real_cases(settings)]
    yield Table("sounds/s, to 16 kHz mono", [race(case, settings) for case in cases])
    finish = partial(whisper_features, WhisperFeatureExtractor())
    yield Table("sounds/s, to Whisper's features", [race(CASES[7], settings, finish)])
