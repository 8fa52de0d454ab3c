"""Cut, transcode or shrink one sample, in the task that writes its shard."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import (
    IMAGE_TYPES,
    MULTI_HOT_FIELD,
    VIDEO_TYPES,
    VISUAL_TYPES,
    field_type,
    probe,
)
from wdsload.native.orientation import orientation
from wdsload.pack.items import COLUMNS_FIELD, FilePart, Item, Media, SourceFile, stored_bytes
from wdsload.pack.options import Recoding
from wdsload.pack.recode import images
from wdsload.pack.recode.coco_entries import shrunk_entry
from wdsload.pack.recode.fields import main_fields, retyped
from wdsload.pack.recode.packets import picture_stream, timed_media
from wdsload.pack.recode.segments import cut
from wdsload.pack.recode.source_files import SourceChanged
from wdsload.pack.transcode import is_larger, transcode

Sample = tuple[dict[str, bytes], dict[str, Media]]

# Labels, a caption, and the columns of a table or a selection.
_UNSCALED = ("cls", MULTI_HOT_FIELD, "txt", "json", COLUMNS_FIELD)


class Recoder(NamedTuple):
    """The flags, and what the dataset's metadata says its fields are."""

    flags: Recoding
    masks: tuple[str, ...]
    source: str | None

    @classmethod
    def of(cls, flags: Recoding, metadata: Mapping[str, Any]) -> "Recoder":
        return cls(flags, tuple(metadata.get("masks", ())), metadata.get("source"))

    def check_use(self, splits: Iterable[Sequence[Item]]) -> None:
        """Refuse a flag that would do nothing at all."""
        wanted = VIDEO_TYPES if self.flags.transcode else VISUAL_TYPES
        mains = (name for items in splits for item in items for name in main_fields(item.fields))
        if any(self.flags[1:]) and not any(field_type(name) in wanted for name in mains):
            what = (
                "--transcode is for videos"
                if self.flags.transcode
                else "--short-side is for images and videos"
            )
            raise UsageError(f"{what}, and there are none. Leave it out.")

    def recoded(self, item: Item) -> Sample | str:
        """The fields and their known sizes or, for a bad sample, the cause."""
        parts = {name: each for name, each in item.fields.items() if isinstance(each, FilePart)}
        fields = {n: stored_bytes(n, each) for n, each in item.fields.items() if n not in parts}
        try:
            if parts:
                return fields | {n: cut(p, self.flags.short_side) for n, p in parts.items()}, {}
            return self._changed(item, fields)
        except SourceChanged:
            raise
        except DataError as error:
            return str(error)

    def _changed(self, item: Item, fields: dict[str, bytes]) -> Sample:
        short_side, media = self.flags.short_side, dict(item.media)
        mains = main_fields(fields, self.masks)
        others = [name for name in fields if name not in mains]
        for name in mains:
            data, kind = fields[name], field_type(name)
            if kind in VIDEO_TYPES:
                cameras = [f for f in others if _is_camera(f, fields[f])]
                is_shrunk = _is_larger_video(data, short_side)
                known = *_UNSCALED, *cameras
                if is_shrunk and (paired := next((f for f in others if f not in known), None)):
                    raise _unknown(item, paired, "it goes with a video, and is no ordinary one")
                for own in name, *cameras:
                    if self.flags.transcode or _is_larger_video(fields[own], short_side):
                        media.pop(own, None)
                        made = transcode(fields.pop(own), short_side=short_side)
                        fields[retyped(own, "mp4")] = made
                others = [f for f in others if f not in cameras]
            elif kind in IMAGE_TYPES and short_side:
                size = (media.get(name) or probe(name, data))[:2]
                if min(size) <= short_side:
                    continue
                wanted = images.shrunk_size(size, short_side)
                fields[name], media[name] = images.shrunk_picture(data, size, wanted), (*wanted, 1)
                value = item.fields[name]
                if isinstance(value, SourceFile) and value.convert is native.tile_jpeg:
                    fields[name] = native.tile_jpeg(fields[name])
                for other in others:
                    if other == "json" and self.source == "coco":
                        fields[other] = shrunk_entry(fields[other], size, wanted, orientation(data))
                    elif other not in _UNSCALED:
                        fields[other] = self._paired(item, other, fields[other], size, wanted)
                        media.pop(other, None)
                others = []
        return fields, media

    def _paired(
        self, item: Item, field: str, data: bytes, size: images.Size, wanted: images.Size
    ) -> bytes:
        """A file that goes with an image of `size`, made to fit the image at its `wanted` size."""
        kind = field_type(field)
        if kind == "npy":
            if (array := images.shrunk_array(data, size, wanted)) is None:
                raise _unknown(item, field, "it is not one value for each pixel")
            return array
        if kind not in IMAGE_TYPES:
            raise _unknown(item, field, "it may hold places in pixels")
        if (own := probe(field, data)[:2]) != size:
            raise _unknown(item, field, f"it is {own[0]}x{own[1]}, not {size[0]}x{size[1]}")
        try:
            content = "values" if field in self.masks else images.holds(data)
            if content == "picture":
                return images.shrunk_picture(data, size, wanted)
            if content == "values":
                return images.shrunk_mask(data, wanted)
        except DataError as error:
            raise DataError(f"its {field}: {error}") from error
        raise _unknown(
            item, field, "its colours may be a picture or labels (for those, use --masks)"
        )


def _is_camera(field: str, data: bytes) -> bool:
    """Whether it is a video of 8 bits and 4:2:0. Any other may hold exact depths or labels."""
    if field_type(field) not in VIDEO_TYPES:
        return False
    with timed_media(io.BytesIO(data)) as source:
        return picture_stream(source).codec_context.pix_fmt in ("yuv420p", "yuvj420p")


def _is_larger_video(data: bytes, short_side: int | None) -> bool:
    if short_side is None:
        return False
    with timed_media(io.BytesIO(data)) as source:
        return is_larger(source, short_side)


def _unknown(item: Item, field: str, cause: str) -> UsageError:
    return UsageError(
        f"{item.path or item.origin or item.key}: --short-side cannot tell how to shrink its "
        f"{field}, since {cause}. Pack without --short-side, or without those files."
    )
