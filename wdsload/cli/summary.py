"""The figures that `wdsload inspect` gives for one split."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsload.cli.reading import class_name, read_field, rows_in_turn, sample_numbers
from wdsload.cli.terminal import byte_size, counted, say, say_table, shortened
from wdsload.common.progress import progress_bar
from wdsload.dataset.dataset import Dataset, Rows
from wdsload.format.media_headers import MULTI_HOT_FIELD
from wdsload.ops.decode.fields import npy_rows
from wdsload.plan.selection import Everything, Selection

# Labels lie between the images, so counting all of them costs a pass over the data.
_WHOLE_LOCAL_BYTES, _WHOLE_REMOTE_BYTES = 4 << 30, 256 << 20
_LOCAL_SAMPLE, _REMOTE_SAMPLE = 100_000, 2_000
_LONGEST_LABEL = 64
_SIDE_STEPS = (1, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096)
_MOST_CLASSES_SHOWN = 20
_BAR_LENGTH = 30


def summarize(dataset: Dataset, selection: Selection, limit: int | None) -> dict[str, Any]:
    """Counts are exact. Sizes and classes are those of the `examined` samples.

    So is the coverage of fields, where a selection has only some of the dataset's samples.
    """
    if limit is None:
        whole = _WHOLE_LOCAL_BYTES if dataset.is_local else _WHOLE_REMOTE_BYTES
        sample = _LOCAL_SAMPLE if dataset.is_local else _REMOTE_SAMPLE
        limit = selection.count if dataset.nbytes <= whole else sample
    examined, is_whole = min(limit, selection.count), isinstance(selection, Everything)
    numbers = None
    if examined < selection.count or not is_whole:
        numbers = selection.resolve(sample_numbers(selection.count, limit), 0).number
    present, sizes = np.zeros((2, len(dataset.fields)), np.int64)
    shapes: Counter[tuple[int, int]] = Counter()
    labels: Counter[int | None] = Counter()
    with progress_bar(f"reading {dataset.split}", examined, "sample") as bar:
        for rows in rows_in_turn(dataset, numbers):
            present += (rows.cells["size"] >= 0).sum(0)
            sizes += rows.cells["size"].clip(0).sum(0)
            media = rows.cells[rows.cells["width"] > 0]
            shapes.update(zip(media["width"].tolist(), media["height"].tolist(), strict=True))
            if "cls" in dataset.fields:
                labels.update(_labels(dataset, rows))
            elif MULTI_HOT_FIELD in dataset.fields:
                labels.update(_multi_hot_labels(dataset, rows))
            bar.update(len(rows))

    unreadable = labels.pop(None, 0)
    if labels and isinstance(names := dataset.metadata.get("classes"), list):
        labels.update(dict.fromkeys(range(len(names)), 0))  # a class that is missing matters most
    scaled = [round(count * selection.count / max(examined, 1)) for count in present.tolist()]
    having = dataset.field_counts if is_whole else dict(zip(dataset.fields, scaled, strict=True))
    return {
        "samples": selection.count,
        **({} if is_whole else {"chosen_from": dataset.count}),
        "shards": dataset.shard_count,
        "bytes": dataset.nbytes,
        "examined": examined,
        "fields": {
            field: {
                "samples": having[field],
                "coverage": having[field] / max(selection.count, 1),
                "mean_bytes": round(size / count) if count else None,
            }
            for field, count, size in zip(
                dataset.fields, present.tolist(), sizes.tolist(), strict=True
            )
        },
        "classes": [
            {"id": label, "name": class_name(dataset.metadata, label), "samples": count}
            for label, count in sorted(labels.items())  # type: ignore[type-var]
            if label is not None
        ],
        "unreadable_labels": unreadable,
        "image_sizes": _image_sizes(shapes),
    }


def _multi_hot_labels(dataset: Dataset, rows: Rows) -> Iterator[int | None]:
    sizes = rows.cells["size"][:, rows.fields.index(MULTI_HOT_FIELD)]
    for value in read_field(dataset, rows[sizes >= 0], MULTI_HOT_FIELD):
        row = npy_rows(np.frombuffer(value, np.uint8)[None]) if isinstance(value, bytes) else None
        yield from [None] if row is None else np.flatnonzero(row).tolist()


def _labels(dataset: Dataset, rows: Rows) -> list[int | None]:
    sizes = rows.cells["size"][:, rows.fields.index("cls")]
    labels: list[int | None] = [None] * int((sizes > _LONGEST_LABEL).sum())
    for value in read_field(dataset, rows[(sizes >= 0) & (sizes <= _LONGEST_LABEL)], "cls"):
        try:
            labels.append(int(value) if isinstance(value, bytes) else None)
        except ValueError:
            labels.append(None)
    return labels


def _image_sizes(shapes: Counter[tuple[int, int]]) -> dict[str, Any] | None:
    if not shapes:
        return None
    sides, counts = np.array(list(shapes)), list(shapes.values())
    steps = np.searchsorted(_SIDE_STEPS, sides.min(1), "right") - 1
    totals = np.bincount(steps, counts).astype(int).tolist()
    ends = [*(side - 1 for side in _SIDE_STEPS[1:]), None]
    return {
        "width": {"min": int(sides[:, 0].min()), "max": int(sides[:, 0].max())},
        "height": {"min": int(sides[:, 1].min()), "max": int(sides[:, 1].max())},
        "most_common": [
            {"width": width, "height": height, "images": count}
            for (width, height), count in shapes.most_common(3)
        ],
        "short_side": [
            {"from": _SIDE_STEPS[step], "to": ends[step], "images": totals[step]}
            for step in range(steps.min(), len(totals))
        ],
    }


def print_summary(split: str, summary: dict[str, Any]) -> None:
    samples, shards = counted(summary["samples"], "sample"), counted(summary["shards"], "shard")
    samples += f", chosen from {summary['chosen_from']:,}" if "chosen_from" in summary else ""
    say(f"{split}: {samples} in {shards}, {byte_size(summary['bytes'])}")
    if summary["examined"] < summary["samples"]:
        say(f"  Sizes and classes are of {summary['examined']:,} random samples; --all reads all.")
    table = [("field", "samples", "coverage", "mean size")]
    for field, facts in summary["fields"].items():
        # Rounded down, so that one missing field in a million does not read as 100%.
        coverage = f"{facts['samples'] * 1000 // max(summary['samples'], 1) / 10:g}%"
        mean = "" if facts["mean_bytes"] is None else byte_size(facts["mean_bytes"])
        table.append((shortened(field, 40), f"{facts['samples']:,}", coverage, mean))
    if summary["fields"]:
        say_table(table, "<>>>")
    if summary["classes"]:
        _print_classes(summary["classes"])
    if summary["unreadable_labels"]:
        bad = counted(summary["unreadable_labels"], "label")
        say(f"  {bad} damaged or not a number; `wdsload verify --decode` names them.")
    if sizes := summary["image_sizes"]:
        ranges = (
            f"{side} {sizes[side]['min']}-{sizes[side]['max']}" for side in ("width", "height")
        )
        common = (f"{s['width']}x{s['height']} ({s['images']:,})" for s in sizes["most_common"])
        say(f"  image sizes: {', '.join(ranges)}; most common {', '.join(common)}")
        _print_bars(
            [
                (f"short side {s['from']}" + (f"-{s['to']}" if s["to"] else "+"), s["images"])
                for s in sizes["short_side"]
            ]
        )


def _print_classes(classes: list[dict[str, Any]]) -> None:
    counts = [entry["samples"] for entry in classes]
    say(f"  classes: {len(classes):,}, of {min(counts):,} to {max(counts):,} samples each")
    if len(classes) > _MOST_CLASSES_SHOWN:
        say("  (the largest and smallest; --json has all)")
        ranked = sorted(classes, key=lambda entry: -entry["samples"])
        classes = ranked[: _MOST_CLASSES_SHOWN // 2] + ranked[-_MOST_CLASSES_SHOWN // 2 :]
    _print_bars([(shortened(f"{c['id']} {c['name'] or ''}", 40), c["samples"]) for c in classes])


def _print_bars(bars: list[tuple[str, int]]) -> None:
    most = max(count for _, count in bars)
    rows = [(name, f"{count:,}", "#" * -(-count * _BAR_LENGTH // most)) for name, count in bars]
    say_table(rows, "<><", indent="    ")
