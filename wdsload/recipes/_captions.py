"""Make a training caption from a stored one, as an sd-scripts config asks."""

import random
import re

from wdsload.pack.sources.kohya.rules import Augmentation

_WILDCARD = re.compile(r"\{\{|\}\}|\{([^}]+)\}")


def caption_for(stored: str, rules: Augmentation, train: bool) -> str:
    """Outside training nothing is drawn: the first line and the first choice are taken."""
    if train and rules.caption_dropout_rate and random.random() < rules.caption_dropout_rate:
        return ""
    pick = random.choice if train and rules.enable_wildcard else lambda choices: choices[0]
    line = pick([line.strip() for line in stored.split("\n") if line.strip()] or [""])
    caption = " ".join(filter(None, (rules.caption_prefix, line, rules.caption_suffix)))
    if rules.enable_wildcard:
        caption = _WILDCARD.sub(lambda m: pick(m[1].split("|")) if m[1] else m[0][0], caption)
    if rules.shuffle_caption or rules.caption_tag_dropout_rate:
        head, free, tail = _tags(caption, rules)
        if train:
            free = [tag for tag in free if random.random() >= rules.caption_tag_dropout_rate]
        if train and rules.shuffle_caption:
            random.shuffle(free)
        caption = ", ".join(head + free + tail)
    if rules.secondary_separator:
        caption = caption.replace(rules.secondary_separator, rules.caption_separator)
    return caption


def _tags(caption: str, rules: Augmentation) -> list[list[str]]:
    """The tags that stay in front, those that may move or go, and those that stay behind."""
    mark = rules.keep_tokens_separator
    parts = caption.split(mark, 2) if mark else [caption]
    tags = [[t.strip() for t in part.split(rules.caption_separator) if t.strip()] for part in parts]
    if len(tags) == 1:
        return [tags[0][: rules.keep_tokens], tags[0][rules.keep_tokens :], []]
    return [*tags, []][:3]
