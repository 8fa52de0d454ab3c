"""A LightningDataModule for any pipeline or recipe, which resumes at the batch where it stopped."""

import math
import re
from collections.abc import Iterator
from typing import Any

from wdsload.errors import UsageError
from wdsload.job.job import Job
from wdsload.loader import Loader
from wdsload.pipeline import Pipeline
from wdsload.read.exclusions import excluding

try:
    import lightning
    from lightning.pytorch import Callback, LightningDataModule
except ModuleNotFoundError as error:
    raise UsageError("This needs Lightning. Run: pip install 'wdsload[lightning]'") from error

__all__ = ["DataModule"]

_VERSIONS = "lightning>=2.5,<2.7"  # whose checkpoints `_AlignProgress` knows; as in pyproject.toml


class DataModule(LightningDataModule):
    """Loads each pipeline on every data-parallel rank of the Trainer.

    Pipelines that are not yet batched get `batch_size` on each rank, or `global_size` over all.
    `drop_last` applies to `train` alone. Other options go to `Pipeline.load`. Validation, test and
    prediction get valid rows alone, unless `valid_only=False` asks for the padded batches.
    """

    def __init__(
        self,
        train: Pipeline | None = None,
        val: Pipeline | None = None,
        test: Pipeline | None = None,
        predict: Pipeline | None = None,
        *,
        batch_size: int | None = None,
        global_size: int | None = None,
        drop_last: bool = False,
        **load_options: Any,
    ) -> None:
        super().__init__()
        if not (2, 5) <= tuple(map(int, re.findall(r"\d+", lightning.__version__)[:2])) < (2, 7):
            raise UsageError(
                f"DataModule corrects Lightning's private counters on a resume, and does not know "
                f"those of version {lightning.__version__}. Run: pip install '{_VERSIONS}'. Or "
                "give pipeline.batch(n).load() straight to the Trainer, which needs no DataModule."
            )
        given = {"train": train, "val": val, "test": test, "predict": predict}
        self._pipelines = {
            split: _batched(split, data, batch_size, global_size, drop_last and split == "train")
            for split, data in given.items()
            if data is not None
        }
        is_sized = (batch_size, global_size, drop_last) != (None, None, False)
        if is_sized and all(data is given[split] for split, data in self._pipelines.items()):
            raise UsageError(
                "These pipelines are already batched, so leave out batch_size, global_size and "
                "drop_last."
            )
        self._is_endless = train is not None and bool(train._definition.blend)
        try:
            len(() if self._is_endless else self._pipelines.get("train", ()))
        except TypeError as error:
            # Lightning would read a batch ahead, which every resume would then skip.
            raise UsageError(f"Lightning needs the length of train. {error}") from error
        # All at once, since each key is in the data of only one of them.
        definitions = [data._definition for data in self._pipelines.values()]
        definitions = excluding(definitions, load_options.pop("exclude", None))
        for split, definition in zip(self._pipelines, definitions, strict=True):
            self._pipelines[split] = type(self._pipelines[split])(definition)
        self._load_options = load_options
        self._loaders: dict[str, Loader] = {}
        self._last_state: dict[str, Any] = {}

    def train_dataloader(self) -> "Loader | _OneLongEpoch":
        loader = self._loader("train")
        return _OneLongEpoch(loader) if self._is_endless else loader

    def val_dataloader(self) -> Loader | list[Loader]:
        is_optional = self.trainer is not None and self.trainer.state.fn == "fit"
        return [] if is_optional and "val" not in self._pipelines else self._loader("val")

    def test_dataloader(self) -> Loader:
        return self._loader("test")

    def predict_dataloader(self) -> Loader:
        return self._loader("predict")

    def state_dict(self) -> dict[str, Any]:
        loader = self._loaders.get("train")
        return self._last_state if loader is None else {"train": loader.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self.trainer
        if "train" not in state_dict or (trainer is not None and trainer.state.fn != "fit"):
            return
        # Lightning restores loaders too, but not once estimated_stepping_batches has been read.
        loader = self._loader("train")
        loader.load_state_dict(state_dict["train"])
        if trainer is not None and not self._is_endless:
            trainer.callbacks.append(_AlignProgress(loader))  # type: ignore[attr-defined]

    def teardown(self, stage: str | None = None) -> None:
        self._last_state = self.state_dict()  # for a save_checkpoint after fit
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _loader(self, split: str) -> Loader:
        if split not in self._pipelines:
            raise UsageError(f"This DataModule has no {split} pipeline. Pass {split}= to it.")
        if split not in self._loaders:
            self._loaders[split] = self._load(self._pipelines[split], split)
        return self._loaders[split]

    def _load(self, data: Pipeline, split: str) -> Loader:
        options, trainer = self._options(), self.trainer
        if split == "train" or not options.pop("valid_only", True):
            return data.load(**options)
        if trainer is None:
            return data.load(**options, valid_only=True)
        from wdsload.trainers import uneven_steps  # once the version is checked

        loader = data._valid_rows(0).load(**options)
        limit = getattr(trainer, f"limit_{split}_batches")
        is_regular = loader._feed.is_full_until_last_step
        reaches_end = trainer.world_size > 1 and isinstance(limit, float) and limit == 1
        if reaches_end and is_regular and _ends_idle(data, options.get("world_size", 1)):
            uneven_steps.refuse_idle_ranks(trainer)  # now, and not after an epoch of training
        uneven_steps.allow_uneven_steps(trainer, loader, len(loader) - 1 if is_regular else 0)
        return loader

    def _options(self) -> dict[str, Any]:
        options = dict(self._load_options)
        if self.trainer is None:
            return options
        options.setdefault("workers", Job.cores(self.trainer.num_devices))
        if not options.keys() & {"rank", "world_size", "group"}:
            # The strategy knows which ranks share the data under model parallelism.
            sharing = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
            options |= {
                "rank": sharing.get("rank", 0),
                "world_size": sharing.get("num_replicas", 1),
            }
        return options


class _OneLongEpoch:
    """A blend's loader with a length, without which Lightning would read a batch ahead."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return 2**31 - 1

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _AlignProgress(Callback):
    """Makes Lightning's counters say what the loader has left, just before it reads them."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]
        loop, position = checkpoint["loops"]["fit_loop"], self._loader._position
        epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
        is_counted_done = epochs["current"]["processed"] == epochs["current"]["ready"]
        has_ended = position.finished or batches["is_last_batch"]  # as by limit_train_batches

        if is_counted_done and has_ended:
            # Under max_steps it would end this epoch again, and so skip the next one's number.
            if trainer.max_steps != -1:
                batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
                for counters in epochs.values():
                    counters["completed"] = counters["processed"]
            return
        if is_counted_done and position.history:
            # It counts an epoch that max_steps or early stopping cut short as done.
            for counters in epochs.values():
                counters["processed"] = counters["completed"] = counters["ready"] - 1
        if position.history and (position.finished or not has_ended):
            # It ends an epoch by its own count, which is wrong at another global batch size.
            left = 0 if position.finished else self._loader._feed.steps_left(position) or 0
            shift = len(self._loader) - left - batches["current"]["ready"]
            batches["current"] = {name: n + shift for name, n in batches["current"].items()}


def _ends_idle(data: Pipeline, world: int) -> bool:
    """Whether the last rank gets only padding in the last step."""
    batching, count = data._definition.batching, data._definition.count or 0
    if batching is None or batching.drop_last or not isinstance(batching.size, int):
        return False
    rows = count % (batching.size * (1 if batching.is_global else world))
    return 0 < rows <= (world - 1) * math.ceil(rows / world)


def _batched(
    split: str, data: Pipeline, size: int | None, global_size: int | None, drop_last: bool
) -> Pipeline:
    if not isinstance(data, Pipeline):
        raise UsageError(
            f"{split} must be a pipeline from wdsload.open or a recipe, on which load has not "
            f"been called; this is a {type(data).__name__}."
        )
    if data._definition.batching is not None:
        return data
    if (size is None) == (global_size is None):
        raise UsageError(f"{split} is not batched: give DataModule batch_size or global_size.")
    return data.batch(size, global_size=global_size, drop_last=drop_last)
