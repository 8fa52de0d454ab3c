"""The keys of musubi-tuner's and sd-scripts' dataset configs: their values, places and effect."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from wdsload.pack.sources.kohya.rules import EXTRACTIONS

_MOST_SIDE = 1 << 16

GENERAL, DATASET, SUBSET = "general", "a dataset", "a subset"


class KeyUse(enum.Enum):
    HONOURED = enum.auto()  # a field of Settings or of Augmentation
    FILES = enum.auto()  # says which files and captions are packed
    KEPT = enum.auto()  # the trainer's own business
    UNHONOURED = enum.auto()  # changes samples as the recipe cannot, so it must be off


class KeyRule(NamedTuple):
    accepts: Callable[[object], bool]
    expected: str
    places: tuple[str, ...]
    use: KeyUse
    kind: str  # "image" or "video", if it is for only one


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_side(value: object) -> bool:
    return type(value) is int and 0 < value <= _MOST_SIDE


def _is_resolution(value: object) -> bool:
    sides = value if isinstance(value, list) else [value, value]
    return len(sides) == 2 and all(map(_is_side, sides))


_Value = tuple[Callable[..., bool], str]
_COUNT: _Value = (_is_count, "a whole number above 0")
_SIDE: _Value = (_is_side, f"a whole number, 1 to {_MOST_SIDE}")
_WHOLE: _Value = (lambda v: type(v) is int and v >= 0, "a whole number, 0 or more")
_SHARE: _Value = (lambda v: type(v) in (int, float) and 0 <= v <= 1, "a number from 0 to 1")
_RATE: _Value = (lambda v: type(v) in (int, float) and 0 < v < math.inf, "a number above 0")
_SWITCH: _Value = (lambda v: isinstance(v, bool), "true or false, without quotes")
_TEXT: _Value = (lambda v: isinstance(v, str), "text in quotes")
_NAME: _Value = (lambda v: isinstance(v, str) and bool(v.strip()), "text in quotes")
_MARK: _Value = (lambda v: isinstance(v, str) and bool(v), "text in quotes")
_SIZE: _Value = (_is_resolution, f"[width, height] or one whole number, 1 to {_MOST_SIDE}")
_LENGTHS: _Value = (
    lambda v: isinstance(v, list) and bool(v) and all(map(_is_count, v)),
    "a list of whole numbers above 0",
)
_EXTRACTION: _Value = (
    lambda v: isinstance(v, str) and v.lower() in EXTRACTIONS,
    f"one of {', '.join(EXTRACTIONS)}",
)
_ANYTHING: _Value = (lambda v: True, "")


def _rules(
    places: tuple[str, ...], use: KeyUse, kind: str = "", /, **values: _Value
) -> dict[str, KeyRule]:
    return {key: KeyRule(*value, places, use, kind) for key, value in values.items()}


_UPPER, _ANYWHERE = (GENERAL, DATASET), (GENERAL, DATASET, SUBSET)
_BOTH = _rules(
    _UPPER,
    KeyUse.HONOURED,
    resolution=_SIZE,
    batch_size=_COUNT,
    enable_bucket=_SWITCH,
    bucket_no_upscale=_SWITCH,
)

MEDIA_KEYS = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
FORMER_NAMES = {
    "flux_kontext_no_resize_control": "no_resize_control",
    "qwen_image_edit_no_resize_control": "no_resize_control",
    "qwen_image_edit_control_resolution": "control_resolution",
}
MUSUBI_TUNER = {
    **_BOTH,
    **_rules(_UPPER, KeyUse.HONOURED, num_repeats=_COUNT, caption_extension=_NAME),
    **_rules((DATASET,), KeyUse.FILES, **dict.fromkeys(MEDIA_KEYS, _NAME)),
    **_rules(
        (DATASET,),
        KeyUse.FILES,
        control_directory=_NAME,
        cache_directory=_TEXT,
        multiple_target=_SWITCH,
    ),
    **_rules(
        (DATASET,), KeyUse.HONOURED, "image", control_resolution=_SIZE, no_resize_control=_SWITCH
    ),
    **_rules(
        (DATASET,),
        KeyUse.HONOURED,
        "video",
        target_frames=_LENGTHS,
        frame_extraction=_EXTRACTION,
        frame_stride=_COUNT,
        frame_sample=_COUNT,
        max_frames=_COUNT,
        source_fps=_RATE,
    ),
    **_rules(
        (DATASET,),
        KeyUse.KEPT,
        fp_latent_window_size=_COUNT,
        fp_1f_clean_indices=_ANYTHING,
        fp_1f_target_index=_ANYTHING,
        fp_1f_no_post=_SWITCH,
    ),
}
MUSUBI_TUNER |= {former: MUSUBI_TUNER[name] for former, name in FORMER_NAMES.items()}

SD_SCRIPTS_DEFAULTS: dict[str, Any] = {
    "caption_extension": ".caption",
    "bucket_reso_steps": 64,
    "min_bucket_reso": 256,
    "max_bucket_reso": 1024,
}
SD_SCRIPTS = {
    **_BOTH,
    **_rules(
        _UPPER,
        KeyUse.HONOURED,
        bucket_reso_steps=_SIDE,
        min_bucket_reso=_SIDE,
        max_bucket_reso=_SIDE,
    ),
    **_rules(
        _ANYWHERE,
        KeyUse.HONOURED,
        num_repeats=_WHOLE,
        caption_extension=_NAME,
        flip_aug=_SWITCH,
        random_crop=_SWITCH,
        caption_prefix=_TEXT,
        caption_suffix=_TEXT,
        caption_separator=_MARK,
        shuffle_caption=_SWITCH,
        keep_tokens=_WHOLE,
        keep_tokens_separator=_TEXT,
        secondary_separator=_TEXT,
        enable_wildcard=_SWITCH,
        caption_dropout_rate=_SHARE,
        caption_tag_dropout_rate=_SHARE,
    ),
    **_rules((SUBSET,), KeyUse.HONOURED, is_reg=_SWITCH),
    **_rules(
        (SUBSET,), KeyUse.FILES, image_dir=_NAME, metadata_file=_NAME, conditioning_data_dir=_NAME
    ),
    **_rules(_ANYWHERE, KeyUse.FILES, class_tokens=_TEXT),
    **_rules(_UPPER, KeyUse.FILES, validation_split=_SHARE, validation_seed=_WHOLE),
    **_rules(_UPPER, KeyUse.KEPT, network_multiplier=_ANYTHING),
    **_rules(
        _ANYWHERE,
        KeyUse.KEPT,
        cache_info=_SWITCH,
        custom_attributes=_ANYTHING,
        token_warmup_min=_WHOLE,  # does nothing without token_warmup_step
    ),
    **_rules(
        _ANYWHERE,
        KeyUse.UNHONOURED,
        color_aug=_SWITCH,
        alpha_mask=_SWITCH,
        face_crop_aug_range=_ANYTHING,
        token_warmup_step=_ANYTHING,
        caption_dropout_every_n_epochs=_WHOLE,
        resize_interpolation=_TEXT,
    ),
}
