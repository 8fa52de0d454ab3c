"""Present packs so that a transformers model keeps their documents apart.

It does that where positions start again, but only if it has no attention mask and no cache. With
flash attention, it also must have a single row.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map
from transformers import BatchFeature
from transformers.utils.generic import is_flash_attention_requested

from wdsload.common.concatenation import BOUNDARIES, Concatenation
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition


def is_concatenated(definition: Definition) -> bool:
    merges = (branch.merging and branch.merging.merge for branch in definition.branches)
    return any(isinstance(merge, Concatenation) for merge in merges)


class PackInputs:
    def __init__(self, model: Any) -> None:
        models = [each for each in model.modules() if hasattr(type(each), "config_class")]
        arguments = inspect.signature([*models, model][0].forward).parameters
        configs = [each.config for each in models if hasattr(each, "config")]
        self._is_decoder = "use_cache" in arguments
        self._is_flash = any(is_flash_attention_requested(c.get_text_config()) for c in configs[:1])
        marks = [getattr(each, "image_token_id", None) for each in configs]
        self._image_token = marks[0] if marks and "pixel_values" in arguments else None
        finders = (each for each in model.modules() if hasattr(type(each), "get_rope_index"))
        self._find_positions: Callable[..., Any] | None = getattr(
            next(finders, None), "get_rope_index", None
        )
        self._joined_rows: tuple[int, ...] | None = None  # the last batch's rows and tokens

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {name: value for name, value in batch.items() if name != BOUNDARIES}
        positions, self._joined_rows = inputs.get("position_ids"), None
        is_placed = self._is_decoder and torch.is_tensor(positions)
        if is_placed and self._is_flash:
            self._joined_rows = shape = inputs["position_ids"].shape[-2:]
            inputs = {name: _reshaped(v, shape, (1, shape.numel())) for name, v in inputs.items()}
            inputs["position_ids"] = batch["position_ids"].flatten(-2).unsqueeze(-2)
        inputs = {name: _joined(value) for name, value in inputs.items()}
        for name in (name for name, value in batch.items() if isinstance(value, BatchFeature)):
            inputs |= {key: value for key, value in inputs.pop(name).items() if len(value)}
        if is_placed:
            _check_labels(batch)
            self._check_pixels(inputs)
            inputs["use_cache"] = False
            if torch.is_tensor(mask := inputs.get("attention_mask")) and mask.ndim == 2:
                del inputs["attention_mask"]
            if self._find_positions and inputs["position_ids"].ndim == 2:
                if self._image_token is not None and "image_grid_thw" in inputs:
                    inputs["mm_token_type_ids"] = (inputs["input_ids"] == self._image_token).int()
                inputs["position_ids"] = _spatial_positions(inputs, self._find_positions)
        return inputs

    def in_rows(self, results: Any) -> Any:
        """The last batch's logits or labels, with a row for each pack."""
        if (shape := self._joined_rows) is None:
            return results
        return tree_map(lambda each: _reshaped(each, (1, math.prod(shape)), shape), results)

    def _check_pixels(self, inputs: Mapping[str, Any]) -> None:
        """The model would take the images' tokens for words."""
        if self._image_token is None or not torch.is_tensor(ids := inputs.get("input_ids")):
            return
        tensors = filter(torch.is_tensor, tree_leaves(dict(inputs)))
        has_pixels = "pixel_values" in inputs or any(map(torch.is_floating_point, tensors))
        if not has_pixels and (ids == self._image_token).any():
            raise UsageError(
                "This batch has the tokens of images, but not their pixels. Keep what the image "
                "processor made in each sample, as in map(lambda s: s | chat_inputs(...))."
            )


def _check_labels(batch: Mapping[str, Any]) -> None:
    if not isinstance(rows := batch.get("labels"), list) or BOUNDARIES not in batch:
        return
    first = rows[0][0] if isinstance(rows[0], list) else None
    if getattr(first, "shape", None) == (length := int(batch[BOUNDARIES][1]),) and length > 1:
        raise UsageError(
            "The labels are not joined as their tokens are. Name them too, as in concatenate("
            '"input_ids", "labels").'
        )


def _reshaped(value: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    is_by_token = torch.is_tensor(value) and value.shape[:2] == old
    return value.reshape(*new, *value.shape[2:]) if is_by_token else value


def _spatial_positions(inputs: dict[str, Any], find: Callable[..., Any]) -> torch.Tensor:
    """[4, rows, tokens], as Qwen2-VL and its kin take them: in the text; time, row and column."""
    plain, grids = inputs["position_ids"], inputs.get("image_grid_thw")
    if torch.is_tensor(inputs.get("video_grid_thw")):
        raise UsageError(
            "The Trainer places images in a pack, but not videos. Make position_ids of shape "
            "[4, rows, tokens] with a map after batch."
        )
    if not torch.is_tensor(grids):
        return plain.expand(4, -1, -1)
    if not torch.is_tensor(kinds := inputs.get("mm_token_type_ids")) or kinds.shape != plain.shape:
        raise UsageError(
            "This model places images by their tokens' types. Join those too, as in "
            'concatenate("input_ids", "labels", "mm_token_type_ids").'
        )
    ids, kinds, flat = (each.cpu().reshape(1, -1) for each in (inputs["input_ids"], kinds, plain))
    positions, grids = flat.repeat(4, 1, 1), grids.cpu()
    bounds = [*(flat[0] == 0).nonzero()[:, 0].tolist(), plain.numel()]
    for own in itertools.starmap(slice, itertools.pairwise(bounds)):
        if count := int(kinds[0, own].unique_consecutive().count_nonzero()):
            found = find(ids[:, own], mm_token_type_ids=kinds[:, own], image_grid_thw=grids[:count])
            positions[1:, :, own], grids = found[0], grids[count:]
    return positions.view(4, *plain.shape).to(plain.device)


def _joined(value: Any) -> Any:
    """Tensors that `concatenate` has left in lists, such as the images' patches, as one."""
    if not isinstance(value, list) or not all(isinstance(row, list | None) for row in value):
        return value
    parts = [part for row in value for part in row or () if part is not None]
    is_joinable = parts and all(torch.is_tensor(part) and part.ndim for part in parts)
    return torch.cat(parts) if is_joinable and len({p.shape[1:] for p in parts}) == 1 else value
