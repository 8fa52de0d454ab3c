"""Check every file before anything is written, on all cores."""

import argparse
import dataclasses
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from PIL import Image

from wdsload import native
from wdsload.common.progress import progress_bar
from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.format.file_checks import check_structure, check_video
from wdsload.format.media_headers import (
    AUDIO_TYPES,
    IMAGE_TYPES,
    TEXT_TYPES,
    VIDEO_TYPES,
    field_type,
)
from wdsload.job.cores import usable_cores
from wdsload.native import tiff
from wdsload.ops.decode.audio import check_sound
from wdsload.ops.decode.video import FRAMES_TYPE, Video, zip_frames
from wdsload.pack.files import read_file, stored_field
from wdsload.pack.items import Item, Media
from wdsload.pack.options import PackOptions
from wdsload.pack.problems import Problems
from wdsload.pack.tasks import run_tasks
from wdsload.pack.trees import FileTree
from wdsload.storage.parallel import MAX_REQUESTS, map_threads

_MOST_PER_TASK = 1024
_OTHER_FORMATS = {name.upper(): name for name in ("webp", "gif", "bmp", "ppm", "avif")}
_OTHER_FORMATS["JPEG2000"] = "jp2"
_CLIP_TYPES = VIDEO_TYPES | {FRAMES_TYPE}


def add_decode_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--decode",
        action="store_true",
        help="check each file by decoding it (default: by its structure, which is much faster)",
    )


def check_media(items: Sequence[Item], problems: Problems, options: PackOptions) -> list[Item]:
    """Return the items whose images and videos all open, with `media` filled in.

    The others go to `problems`.
    """
    jobs = (_media_fields(item) for item in items)
    results = check_each(_measure_all, jobs, len(items), options)
    good = []
    for result, item in zip(results, items, strict=True):
        if isinstance(result, str):
            problems.add(item.origin, result)
        else:
            good.append(dataclasses.replace(item, media={**item.media, **result}))
    return good


def check_each(
    check: Callable[[Any], Any], jobs: Iterable[Any], count: int, options: PackOptions
) -> Iterator[Any]:
    """Yield `check(job)` for each job or, where that raises a DataError, the cause as a str."""
    tasks = (options.workers or usable_cores()) * (1 if options.reads_urls else 4)
    size = max(1, min(_MOST_PER_TASK, -(-count // tasks)))
    jobs = iter(jobs)
    chunks = iter(lambda: list(itertools.islice(jobs, size)), [])
    check_chunk = functools.partial(_check_chunk, check, MAX_REQUESTS if options.reads_urls else 1)
    with progress_bar("checking", count, "sample") as bar:
        for results in run_tasks(check_chunk, chunks, workers=options.workers, ray=options.ray):
            bar.update(len(results))
            yield from results


def _check_chunk(check: Callable[[Any], Any], threads: int, jobs: list[Any]) -> list[Any]:
    def result_of(job: Any) -> Any:
        try:
            return check(job)
        except DataError as error:
            return str(error)

    return map_threads(result_of, jobs, threads)


def _media_fields(item: Item) -> dict[str, bytes | str]:
    return {
        name: value if isinstance(value, bytes) else os.path.abspath(value)
        for name, value in item.fields.items()
        if isinstance(value, bytes | os.PathLike)
        and (field_type(name) in IMAGE_TYPES or field_type(name) in _CLIP_TYPES)
    }


def _measure_all(fields: dict[str, bytes | str]) -> dict[str, Media]:
    media = {}
    for name, value in fields.items():
        try:
            if isinstance(value, bytes):
                data = value
            else:
                data = zip_frames(value) if _holds_frames(name, value) else read_file(value)[0]
            media[name] = measure(name, data, decode=True)
        except DataError as error:
            if len(fields) == 1:
                raise
            place = f"field {name!r}" if isinstance(value, bytes) else value
            raise DataError(f"{place}: {error}") from error
    return media


def _holds_frames(field: str, path: str) -> bool:
    return field_type(field) == FRAMES_TYPE and os.path.isdir(path)


class CheckedFile(NamedTuple):
    size: int
    stamp: int
    media: Media | None  # an image's. The index measures a video as it is stored.
    data: bytes  # empty for a video


def check_file(tree: FileTree, name: str, *, decode: bool) -> CheckedFile:
    """Check a source's file of any kind, as `check_data` does. A video is read piece by piece."""
    field = stored_field(name)
    if field in VIDEO_TYPES and not tree.archive:
        with tree.open(name) as (file, size, stamp):
            check_video(file, size, decode=decode)
        return CheckedFile(size, stamp, None, b"")
    data, stamp = tree.read(name)
    return CheckedFile(len(data), stamp, check_data(field, data, decode=decode), data)


def check_data(field: str, data: bytes, *, decode: bool) -> Media | None:
    """Check the bytes of any field, and give an image's size. The error gives the cause alone.

    What we cannot decode passes, unless its structure shows that it was cut short.
    """
    kind = field_type(field)
    if not data and kind not in TEXT_TYPES:
        raise DataError("the file is empty")
    try:
        if kind in IMAGE_TYPES:
            return *native.check_image(data, decode=decode), 1
        if kind in VIDEO_TYPES and decode:
            Video(data).check()
        elif kind in VIDEO_TYPES:
            check_video(io.BytesIO(data), len(data), decode=False)
        elif kind in AUDIO_TYPES:
            check_sound(data, decode=decode)
        else:
            check_structure(kind, data, decode=decode)
    except NoDecoderError as error:
        return (*error.size, 1) if kind in IMAGE_TYPES else None
    return None


def measure(field: str, data: bytes, *, decode: bool) -> Media:
    """Give the size of an image or video that must decode. The error gives the cause alone."""
    if not data:
        raise DataError("the file is empty")
    try:
        if field_type(field) in _CLIP_TYPES:
            return Video(data).check()
        return *native.check_image(data, decode=decode), 1
    except NoDecoderError as error:
        raise DataError(f"it is {error.what}, and its pixels are needed here") from error


def image_type(data: bytes) -> str:
    """The extension that fits an image's content, or "" for what is no image."""
    if data.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return "jpg" if data[0] == 0xFF else "png"
    if data.startswith(tiff.STARTS):
        return "tiff"
    try:
        with Image.open(io.BytesIO(data), formats=list(_OTHER_FORMATS)) as image:
            return _OTHER_FORMATS[str(image.format)]
    except (OSError, ValueError, Image.DecompressionBombError):
        return ""
