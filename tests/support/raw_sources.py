"""Make small raw inputs for the five sources, pack them, and read the result with tarfile."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.packing import read_samples
from wdsload.cli import main

GREY_STEP = 5


def pack(source, src, out, *flags):
    assert main(["pack", source, str(src), str(out), "--workers", "1", *map(str, flags)]) == 0
    return out


def refusal(capsys, source, src, out, *flags):
    """Run a pack that must fail before writing anything, and return what it said."""
    capsys.readouterr()
    assert main(["pack", source, str(src), str(out), "--workers", "1", *map(str, flags)]) != 0
    assert not Path(out).exists()
    return capsys.readouterr().err


def counts(out):
    return {split: n for split in ("train", "val", "test") if (n := len(read_samples(out, split)))}


def texts(out, split="train"):
    """{source: txt}"""
    rows = read_samples(out, split).values()
    return {json.loads(row["json"])["source"]: row["txt"].decode() for row in rows}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_image(path, size=(40, 20), color=None, seed=0):
    """One colour, or else smooth blotches that differ with `seed`."""
    if color is None:
        blotches = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
        image = Image.fromarray(blotches).resize(size, Image.BICUBIC)
    else:
        image = Image.new("RGBA" if len(color) == 4 else "RGB", size, color)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def write_video(path, frames, size=(64, 48), codec="libx264", options=None, prepare=None, rate=25):
    """Frame i of `frames`, if that is a count, is the grey level i * GREY_STEP."""
    import av

    if isinstance(frames, int):
        frames = [np.full((*size[::-1], 3), i * GREY_STEP, np.uint8) for i in range(frames)]
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=flags) as container:
        stream = container.add_stream(codec, Fraction(rate), options=options or {})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = (options or {}).get("pixel_format", "yuv420p")
        if codec == "libx264" and not options:
            context.options = {"qp": "1", "g": "6"}
        if prepare:
            prepare(stream)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def write_captchas(folder, count):
    for number in range(count):
        answer = "".join("ADGHJKMNPR"[int(digit)] for digit in str(number * 7))
        write_image(folder / f"day{number % 3}" / f"{answer}.png", seed=number)
    return folder


def write_formulas(folder, count):
    for number in range(count):
        write_image(folder / f"f{number}.png", (30 + 7 * number, 12), seed=number)
        write(folder / f"f{number}.tex", f"\\[ x^{number} {'+ y ' * (number % 4)}\\]")
    return folder


def write_prompts(folder, count, size=(48, 36)):
    lines = ["image,prompt,nprompt"]
    for number in range(count):
        write_image(folder / f"{number}.png", size, seed=number)
        lines.append(f"{number}.png,photo {number} of {{}},blur {number}")
    return write(folder / "data.csv", "\n".join(lines) + "\n")


def pair_real_prompts(shared_data, path, count=None):
    """The real prompt files name no images, so give each row one of the photos."""
    with (shared_data / "prompts" / "vangogh_prompts.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    photos = sorted((shared_data / "photos").glob("*/*.JPEG"))
    with path.open("w", newline="") as file:
        paired = [[*row, photo] for row, photo in zip(rows[:count], photos, strict=False)]
        csv.writer(file).writerows([[*header, "image"], *paired])
    return path


def write_matlab(path, train_labels, test_labels=(0,), mapping=None, **replaced):
    """Write a file of ByClass's structure with random pixels, and return its `dataset`."""
    import string

    import scipy.io

    def part(labels, seed):
        images = np.random.default_rng(seed).integers(0, 256, (len(labels), 784), np.uint8)
        return {"images": images, "labels": np.array(labels, float)[:, None], "writers": 1}

    byclass = string.digits + string.ascii_uppercase + string.ascii_lowercase
    dataset = {
        "train": part(train_labels, 1),
        "test": part(test_labels, 2),
        "mapping": np.array(mapping or list(enumerate(map(ord, byclass))), float),
    }
    dataset = {name: value for name, value in (dataset | replaced).items() if value is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    scipy.io.savemat(path, {"dataset": dataset})
    return dataset


def write_config(path, *datasets, **general):
    """A kohya config, as TOML or JSON by its extension."""
    if path.suffix == ".json":
        return write(path, json.dumps({"general": general, "datasets": datasets}, indent=1))
    lines = []
    for header, table in [("[general]", general), *(("[[datasets]]", d) for d in datasets)]:
        lines += [header, *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return write(path, "\n".join(lines) + "\n")


def captioned(path, caption=None):
    write(path.with_suffix(".txt"), f"{caption or path.stem}\n")
    return path
