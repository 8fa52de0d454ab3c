"""Scale the objects of a COCO entry along with its image."""

import json
from typing import Any

import numpy as np

from wdsload.pack.recode.images import Size, nearest
from wdsload.pack.sources.coco.annotations import mask_of


def shrunk_entry(data: bytes, size: Size, wanted: Size, turn: int) -> bytes:
    """Both sizes are upright. The entry gains `source_size`, for evaluating on the originals."""
    entry = json.loads(data)
    if entry.get("ignore_exif") and turn >= 5:
        size, wanted = size[::-1], wanted[::-1]
    entry.setdefault("source_size", size[::-1])
    entry["width"], entry["height"] = wanted
    scales = wanted[0] / size[0], wanted[1] / size[1]
    for each in entry["annotations"]:
        outline = each.get("segmentation")
        if outline and isinstance(outline, dict):
            each["segmentation"] = _shrunk_runs(mask_of(each, *size), wanted)
        elif outline:
            each["segmentation"] = [_scaled(polygon, scales) for polygon in outline]
        for name, factors in ("bbox", scales), ("keypoints", (*scales, 1)):
            if isinstance(each.get(name), list):
                each[name] = _scaled(each[name], factors)
        if "area" in each:
            (each["area"],) = _scaled([each["area"]], (scales[0] * scales[1],))
    return json.dumps(entry, separators=(",", ":")).encode()


def _scaled(values: list[Any], factors: tuple[float, ...]) -> list[Any]:
    return [
        round(value * factors[at % len(factors)], 3) if type(value) in (int, float) else value
        for at, value in enumerate(values)
    ]


def _shrunk_runs(mask: np.ndarray, wanted: Size) -> dict[str, Any]:
    rows, columns = nearest(mask.shape[0], wanted[1]), nearest(mask.shape[1], wanted[0])
    levels = mask[rows][:, columns].T.reshape(-1)
    changes = np.flatnonzero(np.diff(levels, prepend=0))
    counts = np.diff(changes, prepend=0, append=len(levels))
    return {"size": wanted[::-1], "counts": counts.tolist()}
