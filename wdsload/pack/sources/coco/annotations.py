"""What one COCO annotation must be, and its box and mask. Packing and loading share this."""

from typing import Any

import numpy as np

from wdsload.errors import DataError

_NUMBERS = frozenset({int, float})


def is_crowd(annotation: dict[str, Any]) -> bool:
    return str(annotation.get("iscrowd")).lower() in ("1", "1.0", "true")


def check_annotation(annotation: dict[str, Any], width: int, height: int) -> None:
    """Refuse what would be misread, and anything that pycocotools must not be given."""
    box, outline = annotation.get("bbox"), annotation.get("segmentation")
    is_box = isinstance(box, list) and _is_numbers(box, 1e9) and len(box) == 4 and min(box[2:]) >= 0
    if not is_box and (box or not outline):
        raise DataError(f"its bbox must be [left, top, width, height], not {str(box)[:60]}")
    if not outline:
        return
    if isinstance(outline, list):
        reach = 4 * max(width, height)  # drawing takes memory for each pixel of an edge
        if not all(_is_numbers(polygon, reach) and len(polygon) % 2 == 0 for polygon in outline):
            raise DataError("its polygons must be lists of x, y, x, y and so on, near the image")
    elif not isinstance(outline, dict) or outline.get("size") != [height, width]:
        raise DataError(f"its run-length mask must have the size [{height}, {width}]")
    elif sum(_runs(outline.get("counts"))) != width * height:
        raise DataError("the runs of its mask do not add up to the image's pixels")


def _is_numbers(values: Any, most: float) -> bool:
    if not isinstance(values, list) or not _NUMBERS.issuperset(map(type, values)):
        return False
    total = sum(map(abs, values))  # NaN if any is
    return total == total and max(map(abs, values), default=0) <= most


def _runs(counts: Any) -> list[int]:
    """The lengths of a mask's runs, from a list or from COCO's text form."""
    runs = counts
    if isinstance(counts, str):
        # Five bits a character, the sixth saying that more follow. From the fourth on, a number
        # is the difference from the one two before it.
        runs, number, shift = [], 0, 0
        for code in counts.encode(errors="replace"):
            number, shift = number | (code - 48 & 31) << shift, shift + 5
            if not code - 48 & 32 or shift > 60:
                number -= (code - 48 & 16) << shift - 4
                runs.append(number + (runs[-2] if len(runs) > 2 else 0))
                number = shift = 0
    if not isinstance(runs, list) or not all(type(run) is int and run >= 0 for run in runs):
        raise DataError("the counts of its run-length mask are damaged")
    return runs


def box_of(annotation: dict[str, Any], width: int, height: int) -> list[float]:
    """Left, top, right and bottom. An annotation with no box, or an empty one, takes its mask's."""
    box = annotation.get("bbox")
    if box and (min(box[2:]) > 0 or not annotation.get("segmentation")):
        return [box[0], box[1], box[0] + box[2], box[1] + box[3]]
    rows, columns = np.nonzero(mask_of(annotation, width, height))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0] * 4


def mask_of(annotation: dict[str, Any], width: int, height: int) -> np.ndarray:
    """uint8 [H,W] of 0 and 1: the pixels that COCO's own evaluation counts."""
    from pycocotools import mask

    outline = annotation.get("segmentation") or []
    if isinstance(outline, dict):
        counts = outline["counts"]
    elif polygons := [polygon for polygon in outline if len(polygon) >= 6]:
        counts = mask.merge(mask.frPyObjects(polygons, height, width))["counts"].decode()
    else:
        counts = [width * height]
    runs = _runs(counts)
    levels = (np.arange(len(runs)) % 2).astype(np.uint8)
    return levels.repeat(runs).reshape(width, height).T
