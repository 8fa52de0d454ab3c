"""Build the pipeline that `preview` and `bench` run: a recipe, the user's own, or the usual one."""

import argparse
import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from wdsload.cli import arguments
from wdsload.common.arguments import whole
from wdsload.dataset.dataset import Dataset
from wdsload.errors import Error, StageError, UsageError
from wdsload.format.media_headers import IMAGE_TYPES, field_type
from wdsload.pack.flags import at_least

if TYPE_CHECKING:  # they import torch
    from wdsload.pipeline import Pipeline

RECIPES = ("folder", "coco", "captcha", "emnist", "formulas", "kohya", "prompts")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
USUAL_CHAIN = "RandomResizedCrop(224), flip, Normalize"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_url(parser)
    parser.add_argument("--split", help="default: the only one, else train")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--recipe",
        nargs="?",
        const="packed",
        choices=(*RECIPES, "packed"),
        metavar="SOURCE",
        help=f"run a recipe: {', '.join(RECIPES)} (default: the one that it was packed for; "
        f"folder is {USUAL_CHAIN})",
    )
    choice.add_argument(
        "--pipeline",
        metavar="FILE.py:NAME",
        help="run your own: a Pipeline, or a function from the URL to one",
    )
    choice.add_argument(
        "--transform", metavar="FILE.py:NAME", help="run your own transform on each image"
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=arguments.key_and_value,
        metavar="KEY=VALUE",
        help="an argument for the recipe or your function, such as size=256; repeat for more",
    )
    arguments.add_on_error(parser, "on a bad sample, stop (default) or go on")


def is_chosen(args: argparse.Namespace) -> bool:
    if args.option and not (args.recipe or args.pipeline):
        raise UsageError("--option goes to --recipe or --pipeline, and neither is given.")
    return bool(args.recipe or args.pipeline or args.transform)


def shuffled(args: argparse.Namespace) -> "Pipeline":
    from wdsload import pipeline

    return pipeline.open(args.url, split=args.split, **_open_options(args)).shuffle(seed=args.seed)


def chosen(args: argparse.Namespace, dataset: Dataset) -> "Pipeline":
    """The pipeline that the flags name."""
    if args.transform:
        return with_images(shuffled(args), dataset, _import_object(args.transform))
    if args.pipeline:
        return _own_pipeline(args)
    name = dataset.metadata.get("source", "folder") if args.recipe == "packed" else args.recipe
    if name not in RECIPES:
        raise UsageError(f"No recipe loads {name!r}. Name one of {', '.join(RECIPES)}.")
    options = dict(args.option)
    if name == "folder":
        size = whole("size", options.pop("size", 224), 1)
        if options:
            raise UsageError("The folder recipe has one option, size.")
        return with_images(shuffled(args), dataset, usual_chain(size))
    defaults = {"split": dataset.split, "seed": args.seed, **_open_options(args)}
    from wdsload import recipes

    return getattr(recipes, name)(args.url, **defaults | options)


def image_fields(dataset: Dataset) -> list[str]:
    """The fields that hold a sample's main image: `png` before `mask.png`."""
    fields = [field for field in dataset.fields if field_type(field) in IMAGE_TYPES]
    return [field for field in fields if "." not in field] or fields[:1]


def with_images(
    pipeline: "Pipeline", dataset: Dataset, transform: Callable[..., object]
) -> "Pipeline":
    """The samples that have an image, with the label and the caption if all have those."""
    if not (fields := image_fields(dataset)):
        raise UsageError(
            f"There is no image field among {', '.join(dataset.fields)}. For clips or other "
            "values, name a pipeline of your own with --pipeline."
        )
    counts = dataset.field_counts
    if sum(counts[field] for field in fields) < dataset.count:
        pipeline = pipeline.filter(lambda sample: any(field in sample.fields for field in fields))
    words = {"label": "cls", "text": "txt"}
    names = {name: field for name, field in words.items() if counts.get(field) == dataset.count}
    from wdsload import decoders

    image = ";".join(fields), decoders.image()
    return pipeline.decode(image=image, allow_pickle=False, **names).transform("image", transform)


def batched(pipeline: "Pipeline", size: int) -> "Pipeline":
    try:
        return pipeline.batch(size)
    except UsageError:  # it has its batches already
        return pipeline


def rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    """A batch as samples again. A tuple is taken for an image and a label."""
    if not isinstance(batch, Mapping):
        batch = dict(zip(("image", "label"), batch, strict=False))
    columns = {
        name: column
        for name, column in batch.items()
        if name != "__bucket__" and hasattr(column, "__len__") and len(column)
    }
    for row in range(min(map(len, columns.values()), default=0)):
        yield {name: column[row] for name, column in columns.items()}


def usual_chain(size: int) -> Callable[..., object]:
    import torch
    from torchvision.transforms import v2

    return v2.Compose(
        [
            v2.RandomResizedCrop(size),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def _open_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: vars(args).get(name) for name in ("storage_options", "on_error", "cache_dir")}


def _own_pipeline(args: argparse.Namespace) -> "Pipeline":
    from wdsload.pipeline import Pipeline

    pipeline = _import_object(args.pipeline)
    if not isinstance(pipeline, Pipeline) and callable(pipeline):
        url = args.url[0] if len(args.url) == 1 else args.url
        try:
            takes_url = bool(inspect.signature(pipeline).parameters)
            pipeline = pipeline(*[url] * takes_url, **dict(args.option))
        except Error:
            raise
        except Exception as error:
            raise StageError(f"{args.pipeline} raised {error!r}") from error
    if not isinstance(pipeline, Pipeline):
        raise UsageError(
            f"{args.pipeline} gives a {type(pipeline).__name__}, not a Pipeline. "
            "Name or return the pipeline as it is before .load()."
        )
    return pipeline


def _import_object(place: str) -> Any:
    """The object that `file.py:name` or `package.module:name` names."""
    source, _, name = place.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(f"{place!r} should be a file and a name in it, such as train.py:augment.")
    folder = os.getcwd()
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise UsageError(f"{source}: there is no such file.")
        folder = os.path.dirname(os.path.abspath(source))
    sys.path.insert(0, folder)  # as for a script, so that it finds the modules beside it
    try:
        if source.endswith(".py"):
            names = runpy.run_path(source)
        else:
            names = vars(importlib.import_module(source))
    except Error:
        raise
    except SystemExit as stop:
        raise StageError(
            f"{source} exited (with {stop.code!r}) while it was imported. Move its argument "
            'parsing and training under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise StageError(f"Importing {source} raised {error!r}") from error
    if name not in names:
        raise UsageError(f"{source} has no {name!r}.")
    return names[name]
