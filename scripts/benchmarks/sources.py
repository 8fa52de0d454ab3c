#!/usr/bin/env python
"""Each recipe beside a plain Dataset + DataLoader that makes the same batches from raw files.

Both sides run whole epochs, start-up included, in alternating rounds; the DataLoader at whichever
worker count is fastest. Alone: `python scripts/benchmarks/sources.py DATA`.
"""

import argparse
import contextlib
import csv
import gzip
import io
import json
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageOps
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import v2

import wdsload
from wdsload import recipes
from wdsload.cli import main as wdsload_command
from wdsload.pack.sources.formulas.tokenizers import train_tokenizer
from wdsload.pack.sources.kohya.rules import Settings

TO_FLOAT = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]


class Workload(NamedTuple):
    ours: Any  # a batched Pipeline
    plain: Callable[..., DataLoader]  # takes the DataLoader's worker options


class Plain(Dataset):
    def __init__(self, rows: list[Any], load: Callable[..., dict[str, Any]]) -> None:
        self.rows, self.load = rows, load

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self.load(*self.rows[number])


def collate(samples: list[dict[str, Any]], pad: int = 0) -> dict[str, Any]:
    tokens = [torch.tensor(sample.pop("tokens")) for sample in samples]
    lengths = torch.tensor([len(row) for row in tokens])
    return default_collate(samples) | {
        "tokens": pad_sequence(tokens, True, pad),
        "lengths": lengths,
    }


def open_rgb(path: Path, trim: bool = False) -> Image.Image:
    image = Image.open(path)
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if trim:  # much cheaper than compositing the whole page
            image = image.crop(image.getbbox())
        paper = Image.new("RGB", image.size, "white")
        paper.paste(image, mask=image)
        image = paper
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image.crop(ImageOps.invert(image).getbbox()) if trim else image


def pack(source: str, src: Path, out: Path, *flags: str) -> Path:
    with contextlib.redirect_stdout(io.StringIO()):
        if wdsload_command(["pack", source, str(src), str(out), *flags]):
            raise SystemExit(f"cannot pack {src}")
    return out


def captcha(data: Path, work: Path, train: bool = True) -> Workload:
    out = pack("captcha", data / "captcha", work / "out", "--alphabet=auto", "--val-fraction=0")
    ours = recipes.captcha(out, train=train)
    ids = {symbol: at for at, symbol in enumerate(ours.metadata["vocabulary"])}
    normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), inplace=True)
    transform = v2.Compose([v2.Resize((80, 300)), *TO_FLOAT, normalize])
    repeats = 8 if train else 1
    rows = [(path, ids, transform) for path in sorted((data / "captcha").glob("*/*"))]
    plain = Plain(rows * repeats, load_captcha)
    return Workload(
        ours.repeat(repeats).batch(64), partial(DataLoader, plain, 64, train, collate_fn=collate)
    )


def load_captcha(path: Path, ids: dict[str, int], transform: Any) -> dict[str, Any]:
    tokens = [1, *(ids[letter] for letter in path.stem), 2]
    return {"image": transform(open_rgb(path)), "text": path.stem, "tokens": tokens}


class DigitsInMemory(Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray, as_floats: bool) -> None:
        levels = torch.from_numpy(images.reshape(-1, 1, 28, 28))
        self.images, self.as_floats = levels / 255 if as_floats else levels, as_floats
        self.labels = labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> dict[str, Any]:
        label = self.labels[number]
        image = self.images[number] if self.as_floats else self.images[number] / 255
        return {"image": image, "label": label + 4, "text": str(label)}


def emnist(data: Path, work: Path, train: bool = True, as_floats: bool = False) -> Workload:
    """The sample's digits, copied to MNIST's size. The peer holds them in memory."""
    arrays = []
    for name, shape in ("images-idx3", (28, 28)), ("labels-idx1", ()):
        raw = gzip.decompress((data / "emnist" / "mnist" / f"t10k-{name}-ubyte.gz").read_bytes())
        array = np.frombuffer(raw, np.uint8, offset=8 + 4 * len(shape)).reshape(-1, *shape)
        arrays.append(np.concatenate([array] * (30 if train else 1)))
        header = raw[:4] + np.array(arrays[-1].shape, ">u4").tobytes()
        (work / f"train-{name}-ubyte").write_bytes(header + arrays[-1].tobytes())
    out = pack("emnist", work, work / "out", "--no-balance", "--train-fraction=1")
    plain = partial(DataLoader, DigitsInMemory(*arrays, as_floats), 256, train)
    return Workload(recipes.emnist(out, train=train).batch(256), plain)


def formulas(data: Path, work: Path, train: bool = True) -> Workload:
    folder = data / "formulas" / "im2latex"
    out = pack("formulas", folder, work / "out")
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    lines = (folder / "formulas.lst").read_text("latin-1").split("\n")
    equations = [re.sub(" +", " ", line.strip()) for line in lines]
    augment = (v2.ColorJitter(0.5, 0.5, 0.5, 0.5), v2.RandAugment(magnitude=5)) if train else None
    entries = [line.split() for line in (folder / "train.lst").read_text().splitlines()]
    rows = [
        (folder / "images" / f"{name}.png", equations[int(n)], tokenizer, augment)
        for n, name, _ in entries
    ]
    repeats = 4 if train else 1
    plain = Plain(rows * repeats, load_formula)
    return Workload(
        recipes.formulas(out, train=train).repeat(repeats).batch(16),
        partial(DataLoader, plain, 16, train, collate_fn=collate_formulas),
    )


def load_formula(path: Path, equation: str, tokenizer: Tokenizer, augment: Any) -> dict[str, Any]:
    image = open_rgb(path, trim=True)
    if augment:
        image = augment[0](image)
    width, height = 128 * image.width // image.height, 128
    if width > 1024:
        width, height = 1024, 1024 * 128 // width
    ink = ImageOps.invert(image.resize((width, height), Image.BILINEAR).convert("L"))
    canvas = Image.new("L", (1024, 128))
    canvas.paste(ink, ((1024 - width) // 2, (128 - height) // 2))
    if augment:
        canvas = augment[1](canvas)
    pixels = v2.functional.pil_to_tensor(canvas) / 255
    return {"image": pixels, "text": equation, "tokens": tokenizer.encode(equation).ids}


def collate_formulas(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = collate(samples, pad=3)
    return batch | {"attention_mask": (batch["tokens"] != 3).long()}


def kohya(kind: str, table: dict[str, Any], data: Path, work: Path, train: bool = True) -> Workload:
    folder = (data / "kohya" / f"{kind}s").absolute()
    table = table | {f"{kind}_directory": str(folder), "enable_bucket": True}
    if not train:
        table["num_repeats"] = 1
    (work / "config.json").write_text(json.dumps({"datasets": [table]}))
    ours = recipes.kohya(pack("kohya", work / "config.json", work / "out"), train=train)
    settings = Settings(**wdsload.open(work / "out").metadata["datasets"][0])

    rows: list[Any] = []
    groups: dict[Any, list[int]] = {}
    for path in sorted(path for path in folder.iterdir() if path.suffix != ".txt"):
        width, height, frames = measure_media(path, kind)
        size = settings.bucket_for(width, height)
        for start, length in settings.windows(frames) * settings.num_repeats:
            groups.setdefault((size, length), []).append(len(rows))
            window = range(start, start + length) if kind == "video" else None
            rows.append((path, path.with_suffix(".txt").read_text().strip(), size, window))
    step = settings.batch_size
    batches = [g[at : at + step] for g in groups.values() for at in range(0, len(g), step)]
    order = torch.utils.data.SubsetRandomSampler(batches) if train else batches
    return Workload(ours, partial(DataLoader, Plain(rows, load_kohya), batch_sampler=order))


def measure_media(path: Path, kind: str) -> tuple[int, int, int]:
    if kind == "image":
        return (*open_rgb(path).size, 1)
    with av.open(str(path)) as container:
        sizes = [(frame.width, frame.height) for frame in container.decode(video=0)]
    return (*sizes[0], len(sizes))


def load_kohya(
    path: Path, text: str, size: tuple[int, int], window: range | None
) -> dict[str, Any]:
    if window is None:
        return {"image": signed(cover(open_rgb(path), size).permute(2, 0, 1)), "text": text}
    frames = []
    # Not av's shared one: once used, its threads are missing in forked workers, which then hang.
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(path)) as container:  # from the start, the plain way to exact frames
        for number, frame in zip(range(window.stop), container.decode(video=0), strict=False):
            if number in window:
                pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                frames.append(cover(Image.fromarray(pixels), size))
    video = signed(torch.stack(frames).permute(3, 0, 1, 2))
    return {"video": video, "text": text, "frame_start": window.start}


def cover(image: Image.Image, size: tuple[int, int]) -> torch.Tensor:
    factor = max(size[0] / image.width, size[1] / image.height)
    width, height = (int(side * factor + 0.5) for side in image.size)
    # Pillow has no area averaging. Its box filter is the nearest, and costs less.
    image = image.resize((width, height), Image.LANCZOS if factor > 1 else Image.BOX)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    return torch.from_numpy(np.array(image.crop((left, top, left + size[0], top + size[1]))))


def signed(levels: torch.Tensor) -> torch.Tensor:
    return levels.contiguous().float().div_(127.5).sub_(1)


def prompts(data: Path, work: Path, train: bool = True) -> Workload:
    """The sample's prompts name no images, so each is paired with one of the photos."""
    with (data / "prompts" / "vangogh_prompts.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["prompt"] for row in csv.DictReader(file)]
    photos = sorted((data / "photos").absolute().glob("*/*"))
    pairs = dict(zip(map(str, photos), texts, strict=False))
    with (work / "data.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "prompt"), *pairs.items()])
    out = pack("prompts", work / "data.csv", work / "out", "--val-max=1")
    tokenizer = Tokenizer.from_str(train_tokenizer(texts, 1000, "whitespace").decode())
    ours = recipes.prompts(out, tokenizer=tokenizer, repeats=8, train=train)

    tokenizer = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.enable_truncation(77)
    tokenizer.enable_padding(pad_id=3, length=77)
    crop = [v2.RandomCrop(512), v2.RandomHorizontalFlip()] if train else [v2.CenterCrop(512)]
    resize = v2.Resize(512, v2.InterpolationMode.BICUBIC)
    transform = v2.Compose([resize, *crop, v2.PILToTensor()])
    in_train = [json.loads(sample["json"])["source"] for sample in wdsload.open(out)]
    rows = [(Path(source), pairs[source], transform, tokenizer) for source in in_train]
    plain = Plain(rows * (8 if train else 1), load_prompt)
    return Workload(ours.batch(8), partial(DataLoader, plain, 8, train))


def load_prompt(path: Path, template: str, transform: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    text = template.replace("{}", "*")
    encoding = tokenizer.encode(text)
    return {
        "image": signed(transform(open_rgb(path))),
        "text": text,
        "negative_text": "",
        "tokens": torch.tensor(encoding.ids),
        "lengths": sum(encoding.attention_mask),
    }


CLIPS = {"resolution": 256, "target_frames": [17]}
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "captcha": captcha,
    "emnist": emnist,
    "emnist, ready floats": partial(emnist, as_floats=True),
    "formulas": formulas,
    "kohya images": partial(
        kohya, "image", {"resolution": 512, "batch_size": 4, "num_repeats": 64}
    ),
    "kohya video, head": partial(kohya, "video", CLIPS | {"num_repeats": 6}),
    "kohya video, uniform": partial(
        kohya, "video", CLIPS | {"frame_extraction": "uniform", "frame_sample": 4}
    ),
    "prompts": prompts,
}


def samples_per_second(start: Callable[[], Iterable[Any]], seconds: float) -> float:
    began, count = time.perf_counter(), 0
    loader = start()
    while not count or time.perf_counter() - began < seconds:
        count += sum(len(batch["text"]) for batch in loader)
    elapsed = time.perf_counter() - began
    getattr(loader, "close", lambda: None)()
    return count / elapsed


def compare(workload: Workload, seconds: float, rounds: int) -> dict[str, Any]:
    def plain(workers: int) -> DataLoader:
        return workload.plain(num_workers=workers, persistent_workers=workers > 0)

    warnings.filterwarnings("ignore", "This DataLoader will create")  # too many is tried on purpose
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    counts = sorted({0, max(1, cores // 2), cores, cores + max(1, cores // 2)})
    best = max(counts, key=lambda n: samples_per_second(partial(plain, n), seconds / 2))
    samples_per_second(workload.ours.load, 0)  # warm, as the search has warmed the peer
    sides = workload.ours.load, partial(plain, best)
    rates = [[samples_per_second(side, seconds) for side in sides] for _ in range(rounds)]
    ours, theirs = (statistics.median(column) for column in zip(*rates, strict=True))
    return {"ours": ours, "plain": theirs, "ratio": ours / theirs, "plain_workers": best}


def run(data: Path, seconds: float, rounds: int, only: str = "") -> list[dict[str, Any]]:
    """A row per workload: `source`, samples per second as `ours` and `plain`, and their `ratio`."""
    rows = []
    for name, prepare in WORKLOADS.items():
        if name.startswith(only):
            with tempfile.TemporaryDirectory() as work:
                rows.append({"source": name, **compare(prepare(data, Path(work)), seconds, rounds)})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="has captcha, emnist, formulas, kohya, photos, prompts"
    )
    parser.add_argument("--seconds", type=float, default=4, help="least time per measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="SOURCE")
    args = parser.parse_args()
    print(f"{'samples/s':22}{'wdsload':>12}{'DataLoader':>12}{'workers':>9}{'ratio':>7}")
    for row in run(args.data, args.seconds, args.rounds, args.only):
        print("{source:22}{ours:12,.1f}{plain:12,.1f}{plain_workers:9}{ratio:7.2f}".format(**row))


if __name__ == "__main__":
    main()
