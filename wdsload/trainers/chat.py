"""A conversation as a model's inputs, and its length before any image is decoded."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from wdsload.common.concatenation import IGNORED_LABEL
from wdsload.errors import UsageError

Messages = Iterable[Mapping[str, Any]]
_BY_TOKEN = "input_ids", "mm_token_type_ids", "token_type_ids"


def chat_length(processor: Any, messages: Messages, sizes: Sequence[tuple[int, int]] = ()) -> int:
    """The length of `chat_inputs`, for images of these widths and heights."""
    text = _rendered(processor, messages)
    _check_marks(processor, text, len(sizes), "Pass all its images' sizes, as in metadata.sizes")
    length = len(_tokenizer(processor)(text, **_options(processor, text))["input_ids"])
    if not sizes:
        return length
    try:
        counted = processor._get_num_multimodal_tokens(image_sizes=[(h, w) for w, h in sizes])
    except (ValueError, ZeroDivisionError):
        return length  # an unreadable or refused image, which is a bad sample when it is loaded
    return length + int(sum(counted.num_image_tokens)) - len(sizes)


def chat_inputs(
    processor: Any, messages: Messages, images: Sequence[Any] | Mapping[str, Any] = ()
) -> dict[str, Any]:
    """One sample's inputs by the chat template, with "labels" for the assistant's turns only.

    `processor` may be a tokenizer. `images` are those that the messages mark, in their order, or
    what its image processor made of them. That is left as it is, and is no part of the result.
    """
    text = _rendered(processor, messages := [*messages])
    options = _options(processor, text) | {"return_offsets_mapping": True, "return_tensors": "pt"}
    if isinstance(images, Mapping):
        marks = range(text.count(processor.image_token))
        if (grids := images.get("image_grid_thw")) is not None:
            _check_marks(processor, text, len(grids), "Have decode's pattern match all its images")
        tokens = [processor.replace_image_token(images, image_idx=at) for at in marks]
        texts, places = processor.get_text_with_replacements([text], tokens)
        inputs = dict(processor.tokenizer(texts, **options), text_replacement_offsets=places)
        if "mm_token_type_ids" in processor.model_input_names:
            kinds = processor.create_mm_token_type_ids(inputs["input_ids"])
            inputs["mm_token_type_ids"] = torch.from_numpy(np.array(kinds))
    elif processor is not _tokenizer(processor):
        options |= {"images": [*images] or None, "return_text_replacement_offsets": True}
        inputs = dict(processor(text=[text], **options))
    else:
        _check_marks(processor, text, len(images), "Pass a processor that takes images")
        inputs = dict(processor([text], **options))
    starts, stops = inputs.pop("offset_mapping")[0].T
    (placed,) = inputs.pop("text_replacement_offsets", None) or [[]]

    def expanded(at: int) -> int:
        """Each image's one mark has become all its tokens."""
        before = [each for each in placed if each["span"][1] <= at]
        return at + before[-1]["new_span"][1] - before[-1]["span"][1] if before else at

    is_taught = torch.zeros(len(starts), dtype=torch.bool)
    for start, stop in _answers(processor, messages, text):
        is_taught |= (stops > expanded(start)) & (starts < expanded(stop))
    for start, stop in (each["new_span"] for each in placed):
        is_taught &= (stops <= start) | (starts >= stop)
    inputs.pop("attention_mask", None)
    inputs |= {name: inputs[name][0] for name in _BY_TOKEN if name in inputs}
    return inputs | {"labels": inputs["input_ids"].where(is_taught, IGNORED_LABEL)}


def _answers(
    processor: Any, messages: Sequence[Mapping[str, Any]], text: str
) -> list[tuple[int, int]]:
    """Where in the text each of the assistant's turns lies, from its prompt's end to its own."""
    spans = []
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = _rendered(processor, messages[:at], add_generation_prompt=True)
        turn = text if at == len(messages) - 1 else _rendered(processor, messages[: at + 1])
        if not (text.startswith(turn) and turn.startswith(prompt)):
            raise UsageError(
                f"The chat template writes turn {at} differently when others follow it, so its "
                "labels cannot be placed. Set chat_template to one that only adds each turn."
            )
        spans.append((len(prompt), len(turn)))
    if not spans:
        roles = sorted({message["role"] for message in messages})
        raise UsageError(
            f'No turn has the role "assistant", so none has a loss; there are {roles}.'
        )
    return spans


def _check_marks(processor: Any, text: str, images: int, way_out: str) -> None:
    mark = None if processor is _tokenizer(processor) else getattr(processor, "image_token", None)
    if (marks := text.count(str(mark)) if mark else 0) != images:
        raise UsageError(
            f"The conversation marks {marks} images for this {type(processor).__name__}, but has "
            f"{images}. {way_out}; or correct its messages, or leave it out with where or filter."
        )


def _rendered(processor: Any, messages: Messages, **options: bool) -> str:
    for message in (messages := [*messages]):
        if "role" not in message:
            raise UsageError(
                'Each message needs a "role", as in {"role": "user", "content": "Hello"}, but one '
                f"has {sorted(message)}. Rename those first."
            )
    return str(processor.apply_chat_template(messages, tokenize=False, **options))


def _tokenizer(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


def _options(processor: Any, text: str) -> dict[str, Any]:
    """As `apply_chat_template` does: a processor adds the first token unless the template has."""
    tokenizer = _tokenizer(processor)
    has_first = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return {"add_special_tokens": tokenizer is not processor and not has_first}
