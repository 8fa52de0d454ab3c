"""`--segment`: make an item of each part of a video or a sound.

One pass over each file plans its segments. Each is then cut in the task of its own shard.
"""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from wdsload.errors import UsageError
from wdsload.format.media_headers import AUDIO_TYPES, MULTI_HOT_FIELD, VIDEO_TYPES, field_type
from wdsload.format.origins import SEGMENT_MARK
from wdsload.pack.checking import check_each
from wdsload.pack.items import COLUMNS_FIELD, FilePart, Item, LazyItems, portable_item
from wdsload.pack.options import PackOptions, Recoding
from wdsload.pack.problems import Problems
from wdsload.pack.recode.fields import main_fields, retyped
from wdsload.pack.recode.mp3_segments import Mp3Segment, cut_mp3
from wdsload.pack.recode.sound_segments import SoundSegment, cut_sound, plan_sound
from wdsload.pack.recode.source_files import opened
from wdsload.pack.recode.video_segments import VideoSegment, cut_video, plan_video
from wdsload.pack.reports import some

log = logging.getLogger("wdsload")

# What is said of a whole file, and so of each of its parts.
_SHARED = ("cls", MULTI_HOT_FIELD, "json", COLUMNS_FIELD)
_LONG = 3  # times the wanted length


def segmented(splits: Mapping[str, Sequence[Item]], options: PackOptions) -> dict[str, LazyItems]:
    """The segments of each split's files."""
    files = {split: [*map(portable_item, items)] for split, items in splits.items()}
    fields = {split: [*map(_field_to_cut, items)] for split, items in files.items()}
    problems, found, long = Problems(), {}, []
    plan = functools.partial(_plan, options.recoding)
    for split, items in files.items():
        jobs = [(name, item.fields[name]) for name, item in zip(fields[split], items, strict=True)]
        rows = []
        plans = check_each(plan, jobs, len(jobs), options)
        for parts, item, field in zip(plans, items, fields[split], strict=True):
            if isinstance(parts, str):
                problems.add(item.path or item.origin, parts)
                continue
            rows += [(item, field, number, part) for number, part in enumerate(parts)]
            if any(_is_long(part, options.recoding) for part in parts):
                long.append(item.path or item.origin)
        if rows:
            found[split] = LazyItems(_segment, *zip(*rows, strict=True))
    problems.settle(options.on_error, sum(map(len, files.values())) - len(problems))
    if long:
        log.warning(
            "%s video(s) have key frames so far apart that some segments are over %d times as long "
            "as asked: %s. --transcode can cut at any frame",
            *(f"{len(long):,}", _LONG, some(long)),
        )
    return found


def cut(part: FilePart, short_side: int | None) -> bytes:
    """The error gives the cause alone."""
    with opened(part.source) as file:
        if isinstance(part.plan, VideoSegment):
            return cut_video(file, part.plan, part.kind, short_side)
        if isinstance(part.plan, Mp3Segment):
            return cut_mp3(file, part.plan)
        return cut_sound(file, part.plan, part.kind)


def _field_to_cut(item: Item) -> str:
    timed = [f for f in main_fields(item.fields) if field_type(f) in VIDEO_TYPES | AUDIO_TYPES]
    name = item.path or item.origin
    if not timed:
        raise UsageError(f"--segment cuts videos and sounds, and {name} is neither. Leave it out.")
    if other := next((f for f in item.fields if f not in (timed[0], *_SHARED)), None):
        what = "a transcript or caption" if other == "txt" else f"the field {other!r}"
        raise UsageError(
            f"{name} has {what}, which --segment cannot cut: each segment would get all of it. "
            "Pack without --segment, or without that."
        )
    return timed[0]


def _plan(recoding: Recoding, job: tuple[str, Any]) -> Sequence[Any]:
    field, value = job
    assert recoding.segment is not None
    with opened(value) as file:
        if field_type(field) in VIDEO_TYPES:
            return plan_video(file, recoding.segment, recoding.transcode, recoding.short_side)
        return plan_sound(file, recoding.segment)


def _is_long(part: Any, recoding: Recoding) -> bool:
    is_copied = isinstance(part, VideoSegment) and not part.is_encoded
    return is_copied and part.seconds > _LONG * (recoding.segment or 0)


def _segment(file: Item, field: str, number: int, plan: Any) -> Item:
    fields, kind = dict(file.fields), field_type(field)
    part = FilePart(fields.pop(field), kind, plan)
    if isinstance(plan, VideoSegment) and plan.is_encoded:
        kind = "mp4"
    elif isinstance(plan, SoundSegment) and not plan.is_plain:
        kind = "flac"
    key, origin = f"{file.key}{SEGMENT_MARK}{number:05d}", f"{file.origin} at {plan.start:g} s"
    return Item(key, fields | {retyped(field, kind): part}, origin, {}, file.path, plan.start)
