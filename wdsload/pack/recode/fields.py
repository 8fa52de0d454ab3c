"""Tell a sample's own image, video or sound from the files that go with it."""

from collections.abc import Collection, Iterable

from wdsload.format.media_headers import RECORDED_TYPES, field_type


def main_fields(fields: Iterable[str], masks: Collection[str] = ()) -> list[str]:
    """ "jpg" is the picture itself, "depth.png" goes with it. Without the first, all are equal."""
    media = [name for name in fields if field_type(name) in RECORDED_TYPES and name not in masks]
    return [name for name in media if "." not in name] or media


def retyped(field: str, kind: str) -> str:
    return field.removesuffix(field_type(field)) + kind
