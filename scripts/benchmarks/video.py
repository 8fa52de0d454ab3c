"""Clips of 16 frames, with one random crop, a flip and floats, beside torchcodec and decord.

The peers read files in a DataLoader, each at its best worker count, and send uint8. They leave
non-square pixels squeezed, which wdsload stretches. torchcodec runs two ways: cropping in its
decoder, and after it.
"""

import contextlib
import importlib.util
import io
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import wdsload
from benchmarks import processes, tensor_chains
from benchmarks.contenders import endless, from_dataloader, torch_threads
from benchmarks.data import CORES, Settings, made_up_photo
from benchmarks.jobs import MEAN, SIDE, STD, Feed
from benchmarks.report import Table
from benchmarks.timing import Turn, best_workers, medians, timed_feed

FRAMES, BATCH = 16, 4
PEERS = "torchcodec", "torchcodec, cropping", "decord"
ENCODINGS = {
    "720p": ("libx264", {"preset": "veryfast"}),
    "HEVC": ("libx265", {"preset": "veryfast", "x265-params": "log-level=none"}),
    "AV1": ("libsvtav1", {"preset": "10", "g": "250"}),
}
TITLES = {
    "stored": "every 4th frame",
    "spread": "spread over the whole video",
    "720p": "every 4th frame, of H.264 at 720p",
    "HEVC": "every 4th frame, of HEVC",
    "AV1": "every 4th frame, of AV1",
}
CASES = {"video" if case == "stored" else f"video-{case.lower()}": case for case in TITLES}


class Entry(NamedTuple):
    loader: str
    files: Path  # a folder of videos, and of their shards
    stride: int | None


def encoded(frames: list[Any], codec: str, options: dict[str, str], height: int = 0) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", "mp4") as out:
        height = height or frames[0].height
        width = frames[0].width * height // frames[0].height // 2 * 2
        stream = out.add_stream(codec, 30, options, width=width, height=height)
        for number, frame in enumerate(frames):
            frame = frame.reformat(width, height, "yuv420p", threads=1)
            frame.pts, frame.time_base, frame.pict_type = number, 1 / stream.codec_context.rate, 0
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def originals(settings: Settings) -> list[bytes]:
    """Those of the folder `videos` beside the photos, or else a pan over a made-up photo."""
    import av

    if settings.photos and (paths := sorted(settings.photos.parent.glob("videos/*.mp4"))):
        return [path.read_bytes() for path in paths[: 1 if settings.quick else 64]]
    photo, count = made_up_photo(0).resize((640, 256)), 8 if settings.quick else 300
    frames = [av.VideoFrame.from_image(photo.crop((n, 0, n + 340, 256))) for n in range(count)]
    return [encoded(frames, "libx264", {})]


def folder_of(kind: str, settings: Settings) -> Path:
    import av

    from wdsload.pack.transcode import transcode

    folder = settings.work / f"videos-{kind}{'-quick' * settings.quick}"
    if (folder / "shards" / "shardindex.json").exists():
        return folder
    videos = originals(settings)
    if kind == "transcoded":
        videos = [*map(transcode, videos)]
    elif kind in ENCODINGS:
        decoded = ([*av.open(io.BytesIO(data)).decode(video=0)] for data in videos)
        videos = [encoded(each, *ENCODINGS[kind], 720 * (kind == "720p")) for each in decoded]
    folder.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(videos):
        (folder / f"{number}.mp4").write_bytes(data)
    with wdsload.ShardWriter(folder / "shards", overwrite=True) as writer:
        for number in range(BATCH if settings.quick else 128 * CORES):
            writer.write({"__key__": str(number), "mp4": videos[number % len(videos)], "cls": 0})
    return folder


class PeerClips:
    def __init__(self, entry: Entry) -> None:
        from torchvision.transforms import v2

        self.entry, self.paths = entry, sorted(map(str, entry.files.glob("*.mp4")))
        self.crop, self.flip = v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()

    def __len__(self) -> int:
        return 100_000

    def numbers(self, count: int) -> list[int]:
        if (stride := self.entry.stride) is None:
            return [n * (count - 1) // (FRAMES - 1) for n in range(FRAMES)]
        first = random.randint(0, max(count - 1 - stride * (FRAMES - 1), 0))
        return [min(first + stride * n, count - 1) for n in range(FRAMES)]

    def __getitem__(self, number: int) -> tuple[Any, int]:
        path = self.paths[number % len(self.paths)]
        read = self.by_decord if self.entry.loader == "decord" else self.by_torchcodec
        return self.flip(read(path).contiguous()), 0

    def by_decord(self, path: str) -> Any:
        import decord

        decord.bridge.set_bridge("torch")
        reader = decord.VideoReader(path, num_threads=1)
        return self.crop(reader.get_batch(self.numbers(len(reader))).permute(0, 3, 1, 2))

    def by_torchcodec(self, path: str) -> Any:
        import torch
        from torchcodec import transforms
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(path, seek_mode="approximate")
        if self.entry.loader == "torchcodec":
            return self.crop(decoder.get_frames_at(self.numbers(len(decoder))).data)
        whole = torch.empty(0, decoder.metadata.height, decoder.metadata.width)
        box = self.crop.make_params([whole])
        steps = [
            transforms.RandomCrop((box["height"], box["width"])),
            transforms.Resize((SIDE,) * 2),
        ]
        decoder = VideoDecoder(path, seek_mode="approximate", transforms=steps)
        return decoder.get_frames_at(self.numbers(len(decoder))).data


@contextlib.contextmanager
def feed_of(entry: Entry, workers: int) -> Iterator[Feed]:
    import torch
    from torchvision.transforms import v2

    if entry.loader != "wdsload":
        importlib.import_module(entry.loader.partition(",")[0])  # once, before the workers fork
        loader = torch.utils.data.DataLoader(PeerClips(entry), BATCH, num_workers=workers)
        with torch_threads(1), from_dataloader(loader, workers) as feed:
            yield feed._replace(batches=map(tensor_chains.batch_finisher("train"), feed.batches))
        return
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    clip = wdsload.decoders.clip(FRAMES, stride=entry.stride)
    data = wdsload.open(entry.files / "shards").shuffle().decode(video=("mp4", clip), label="cls")
    data = data.transform("video", v2.Compose(steps)).batch(BATCH).to_tuple("video", "label")
    with data.load() as ours:
        yield Feed(endless(ours), ahead=2 + 2 * CORES)


def take_turn(entry: Entry, seconds: float, workers: int) -> Turn:
    def size(batch: Any) -> int:
        assert batch[0].shape[1:] == (FRAMES, 3, SIDE, SIDE)
        return len(batch[0])

    with feed_of(entry, workers) as feed:
        return timed_feed(feed, seconds, size)


def race(kinds: list[str], stride: int | None, settings: Settings) -> list[dict[str, Any]]:
    """A row for each loader on each kind of files. Leads are those of wdsload from each kind."""
    peers = [name for name in PEERS if importlib.util.find_spec(name.partition(",")[0])]
    peers = peers if settings.peers is None else []  # --peers names those of photos
    counts = [0] if settings.quick else sorted({CORES, CORES + max(CORES // 2, 1)})
    rows, ways = [], {}
    with contextlib.ExitStack() as stack:
        own = {name: stack.enter_context(processes.Process()) for name in ("wdsload", *peers)}
        for kind in kinds:
            for name, process in own.items():
                entry = Entry(name, folder_of(kind, settings), stride)
                trial = partial(process.call, take_turn, entry, settings.seconds / 2)
                try:
                    workers = best_workers(trial, counts) if name in peers else CORES
                except processes.Failed as failed:  # decord has no AV1
                    rows.append({"loader": name, "files": kind, "note": failed.note})
                    continue
                turn = partial(process.call, take_turn, entry, settings.seconds, workers)
                ways[name, kind, workers] = turn
        turns = medians(ways, settings.rounds)
    ours = {kind: turn.rate for (name, kind, _), turn in turns.items() if name == "wdsload"}
    return [
        {"loader": name, "files": kind, "workers": workers, "clips/s": rate, "CPU ms/clip": cost}
        | {f"lead from {each}": own / rate for each, own in ours.items()}
        for (name, kind, workers), (rate, cost) in turns.items()
    ] + rows


def run(settings: Settings, cases: tuple[str, ...] = (*TITLES,)) -> Iterator[Table]:
    for case in cases[:1] if settings.quick else cases:
        kinds = [case] if case in ENCODINGS else ["stored", "transcoded"]
        rows = race(kinds, None if case == "spread" else 4, settings)
        yield Table(f"clips of {FRAMES} frames: {TITLES[case]}", rows)
