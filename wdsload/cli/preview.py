"""`wdsload preview`: a contact sheet of stored samples, or of what a model is given."""

import argparse
import io
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from wdsload import native
from wdsload.cli import conditions, pipelines, sheet, steps
from wdsload.cli.reading import class_name, read_field, sample_numbers
from wdsload.cli.sheet import Tile
from wdsload.cli.terminal import counted, say
from wdsload.common.progress import progress_bar
from wdsload.dataset.dataset import Dataset, Rows
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import DataError, UsageError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.format.media_headers import IMAGE_TYPES, VIDEO_TYPES, field_type
from wdsload.ops.decode.fields import decode_field
from wdsload.ops.decode.video import FRAMES_TYPE, Video
from wdsload.pack.flags import at_least
from wdsload.select.save import save
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Decode
from wdsload.storage import Store
from wdsload.storage.urls import redact

HELP = "Draw a contact sheet with labels and captions, as stored or as a model would see it."
EXAMPLE = """
    wdsload preview shards -o sheet.png
    wdsload preview s3://my-bucket/data -o page.html --count 100
    wdsload preview shards -o small.png --where 'width < 64'
    wdsload preview shards -o augmented.png --recipe
    wdsload preview shards -o mine.png --transform train.py:augment
    wdsload preview shards -o spike.html --pipeline train.py:batches --step 41203 --world-size 8
"""

log = logging.getLogger("wdsload")

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".html": "HTML", ".htm": "HTML"}
_MOST_PIXELS = 1 << 25
_VIDEO_FRAMES = 4
_CAPTION_FIELDS = ("txt", "text", "caption", "transcript")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        default="sheet.png",
        metavar="FILE",
        help="sheet.png (default) or page.html",
    )
    parser.add_argument(
        "-n",
        "--count",
        type=at_least(1),
        default=32,
        metavar="N",
        help="default: 32; with --step, the batch size of a pipeline that has none",
    )
    parser.add_argument(
        "--tile", type=at_least(32), default=192, metavar="PIXELS", help="default: 192"
    )
    pipelines.add_arguments(parser)
    steps.add_arguments(parser)
    conditions.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    kind = _FORMATS.get(os.path.splitext(args.output)[1].lower())
    if kind is None:
        raise UsageError(f"-o {args.output}: the name must end in .png, .jpg or .html.")
    if args.count > (most := _MOST_PIXELS // max(args.tile, 128) ** 2):
        raise UsageError(f"One sheet holds {most:,} tiles of this size. Lower --count or --tile.")
    as_model_sees = steps.is_chosen(args) | pipelines.is_chosen(args)
    store = Store(args.storage_options)
    if args.pipeline and conditions.are_given(args):
        raise UsageError("With --pipeline, put join and where into that pipeline.")
    definition = conditions.chosen(args, store, args.split)
    dataset, count = definition.branches[0].indexed(), definition.selection.count
    tiles = []
    with progress_bar("drawing", min(args.count, count), "sample") as bar:
        for tile in (_model_tiles if as_model_sees else _stored_tiles)(definition, args):
            tiles.append(tile._replace(picture=tile.picture and sheet.fit(tile.picture, args.tile)))
            bar.update()
            if len(tiles) == most and args.step is not None:
                log.warning("The sheet is full at %d tiles. Lower --tile, or give --rank.", most)
                break
    if not tiles:
        raise DataError(f"{dataset.name} has no samples to show.")

    title = f"{dataset.name}, {dataset.split}: {len(tiles):,} of {counted(count, 'sample')}"
    if as_model_sees:
        title = f"{dataset.name}, {dataset.split}: {len(tiles):,} samples as the model sees them"
        title += "" if args.step is None else f" at step {args.step:,}"
    file = io.BytesIO()
    if kind == "HTML":
        file.write(sheet.as_page(title, tiles, args.tile).encode())
    else:
        sheet.as_image(title, tiles, args.tile).save(file, kind)
    store.write(args.output, file.getvalue())
    say(f"Wrote {counted(len(tiles), 'sample')} to {redact(args.output)}")
    damaged = [tile for tile in tiles if tile.problem]
    for tile in damaged:
        log.warning("sample %r: %s", tile.key, tile.problem)
    return int(bool(damaged) and args.on_error != "skip")


def _stored_tiles(definition: Definition, args: argparse.Namespace) -> Iterator[Tile]:
    dataset, selection = definition.branches[0].indexed(), definition.selection
    entries = sample_numbers(selection.count, args.count, args.seed)
    rows = DatasetReader(dataset).rows(selection.resolve(entries, 0).number)
    for number, key in enumerate(rows.key_list()):
        try:
            yield _stored_tile(dataset, rows[[number]], key, args.tile)
        except NoDecoderError as error:
            yield Tile(key, None, caption=f"({error.what})")
        except DataError as error:
            yield Tile(key, None, problem=str(error))


def _stored_tile(dataset: Dataset, row: Rows, key: str, side: int) -> Tile:
    def read(field: str) -> bytes:
        (data,) = read_field(dataset, row, field)
        if isinstance(data, DataError):
            raise data
        return data or b""

    present = [f for f, size in zip(row.fields, row.cells["size"][0], strict=True) if size >= 0]
    present.sort(key=lambda field: "." in field)  # the image before its mask or control
    picture = None
    for field in present:
        kind = field_type(field)
        if kind in IMAGE_TYPES:
            is_page = dataset.metadata.get("source") == "formulas"  # mostly blank paper
            picture = (native.open_trimmed if is_page else native.open_image)(read(field))
        elif kind in VIDEO_TYPES or (kind == FRAMES_TYPE and row.cells["frames"].any()):
            video = Video(read(field))
            shown = video.frames(_spread(len(video)), cover=(side, side))
            picture = _in_a_grid([*map(Image.fromarray, shown)])
        elif kind == "npy":
            picture = _picture(decode_field(field, read(field), Decode()))
        if picture:
            break
    label = (
        _label(dataset.metadata, read("cls").decode(errors="replace")) if "cls" in present else ""
    )
    texts = [field for field in present if field_type(field) in _CAPTION_FIELDS]
    caption = read(texts[0]).decode(errors="replace") if texts else ""
    return Tile(key, picture, label, caption or ("" if picture else f"({', '.join(present)})"))


def _label(metadata: dict[str, Any], value: Any) -> str:
    try:
        number = int(value)
    except (TypeError, ValueError, RuntimeError):
        return str(value)
    return f"{number}: {name}" if (name := class_name(metadata, number)) else f"class {number}"


def _model_tiles(definition: Definition, args: argparse.Namespace) -> Iterator[Tile]:
    dataset = definition.branches[0].indexed()
    if not conditions.are_given(args):
        yield from _pipeline_tiles(dataset, args)
        return
    with tempfile.TemporaryDirectory() as folder:  # a recipe takes a URL, and gives batches
        save(definition, folder)
        yield from _pipeline_tiles(dataset, argparse.Namespace(**vars(args) | {"url": [folder]}))


def _pipeline_tiles(dataset: Dataset, args: argparse.Namespace) -> Iterator[Tile]:
    if pipelines.is_chosen(args):
        pipeline = pipelines.chosen(args, dataset)
    else:
        pipeline = pipelines.shuffled(args).decode(_as_picture)
    samples = _samples(pipeline) if args.step is None else steps.samples(pipeline, args)
    for sample in itertools.islice(samples, args.count if args.step is None else None):
        values = [
            v for name, v in sample.items() if not name.startswith("__") and "mask" not in name
        ]
        pictures = (_picture(v) for v in (sample.get("image"), sample.get("video"), *values))
        label = next((sample[name] for name in ("label", "cls") if name in sample), None)
        texts = (sample.get(name) for name in _CAPTION_FIELDS)
        yield Tile(
            str(sample.get("__key__", "")),
            next(filter(None, pictures), None),
            "" if label is None else _label(dataset.metadata, label),
            next((text for text in texts if isinstance(text, str)), ""),
            shard=sample.get("__shard__", ""),
        )


def _as_picture(field: str, data: bytes) -> Image.Image | None:
    """Masks too, which are only to be looked at here."""
    try:
        return native.open_image(data) if field_type(field) in IMAGE_TYPES else None
    except NoDecoderError:
        return None


def _samples(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    """The pipeline's samples one by one, whether or not it batches them."""
    with pipelines.batched(pipeline, 1).load(workers=0, rank=0, world_size=1) as loader:
        loader._feed.refusals.clear()  # nothing is trained, so any run will do
        for batch in loader:
            yield from (row for row in pipelines.rows_of(batch) if row.get("__valid__", True))


def _picture(value: Any) -> Image.Image | None:
    """Show an image, [H,W], [C,H,W], [H,W,C] or a clip; None for anything else."""
    if isinstance(value, Video):
        value = value[_spread(len(value))]
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if hasattr(value, "detach"):  # a tensor, perhaps of a float type that numpy lacks
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind not in "buif":
        return None
    if value.ndim == 4:
        return _clip_picture(value)
    if value.ndim == 2:
        value = value[None]
    if value.ndim == 3 and value.shape[0] in (1, 3):
        value = value.transpose(1, 2, 0)
    if value.ndim != 3 or value.shape[2] not in (1, 3):
        return None
    return Image.fromarray(_levels(value).repeat(3 // value.shape[2], axis=2))


def _clip_picture(clip: np.ndarray) -> Image.Image | None:
    """[T,C,H,W], [C,T,H,W] or [T,H,W,C]. An axis of three is taken for colour before one of one."""
    axes = [axis for channels in (3, 1) for axis in (1, 0, 3) if clip.shape[axis] == channels]
    if not axes:
        return None
    frames = np.moveaxis(clip, axes[0], -1)
    frames = frames[_spread(len(frames))]
    levels = _levels(np.concatenate(frames)).repeat(3 // frames.shape[3], axis=2)  # one scaling
    return _in_a_grid([*map(Image.fromarray, np.split(levels, len(frames)))])


def _spread(count: int) -> list[int]:
    """The frames that stand for a clip."""
    return np.unique(np.linspace(0, count - 1, _VIDEO_FRAMES).round().astype(int)).tolist()


def _in_a_grid(frames: list[Image.Image]) -> Image.Image:
    """Two to a row, so that a clip's tile has the shape of its frames."""
    (width, height), count = frames[0].size, len(frames)
    grid = Image.new("RGB", (width * min(count, 2), height * -(-count // 2)), "white")
    for number, frame in enumerate(frames):
        grid.paste(frame, (number % 2 * width, number // 2 * height))
    return grid


def _levels(pixels: np.ndarray) -> np.ndarray:
    """Undo the usual scalings: 0 to 1, -1 to 1, and ImageNet's mean and deviation."""
    if pixels.dtype == np.uint8:
        return pixels
    pixels = np.nan_to_num(pixels.astype(np.float64))
    candidates = [(pixels + 1) / 2, pixels]
    if pixels.shape[2] == 3:
        candidates.append(pixels * pipelines.IMAGENET_STD + pipelines.IMAGENET_MEAN)
    fitting = [c * 255 for c in candidates if c.min() > -0.002 and c.max() < 1.002]
    if not fitting:
        fitting = [255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)]
    # Several may fit a dull image. The first that lands on whole levels is the right one.
    whole = [levels for levels in fitting if np.abs(levels - levels.round()).max() < 0.01]
    best = whole[0] if whole else max(fitting, key=np.ptp)
    return best.round().clip(0, 255).astype(np.uint8)
