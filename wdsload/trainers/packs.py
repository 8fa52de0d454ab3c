"""Present packs so that a transformers model keeps their documents apart.

It does that where positions start again, but only if it has no attention mask and no cache.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import BatchFeature

from wdsload.common.concatenation import BOUNDARIES, Concatenation
from wdsload.errors import UsageError
from wdsload.spec.definition import Definition


def is_concatenated(definition: Definition) -> bool:
    merges = (branch.merging and branch.merging.merge for branch in definition.branches)
    return any(isinstance(merge, Concatenation) for merge in merges)


class PackInputs:
    def __init__(self, model: Any) -> None:
        models = (each for each in model.modules() if hasattr(type(each), "config_class"))
        self._is_decoder = "use_cache" in inspect.signature(next(models, model).forward).parameters
        finders = (each for each in model.modules() if hasattr(type(each), "get_rope_index"))
        self._find_positions: Callable[..., Any] | None = getattr(
            next(finders, None), "get_rope_index", None
        )

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {name: _joined(value) for name, value in batch.items() if name != BOUNDARIES}
        for name in (name for name, value in batch.items() if isinstance(value, BatchFeature)):
            inputs |= {key: value for key, value in inputs.pop(name).items() if len(value)}
        if self._is_decoder and torch.is_tensor(positions := inputs.get("position_ids")):
            inputs["use_cache"] = False
            if torch.is_tensor(mask := inputs.get("attention_mask")) and mask.ndim == 2:
                del inputs["attention_mask"]
            if self._find_positions and positions.ndim == 2:
                inputs["position_ids"] = _spatial_positions(inputs, self._find_positions)
        return inputs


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
