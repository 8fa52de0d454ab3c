"""Hugging Face's Trainer for pipelines, with an exact resume and an exact evaluation."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from wdsload.common.extras import require
from wdsload.errors import StateError, UsageError
from wdsload.loader import Loader
from wdsload.pipeline import Pipeline
from wdsload.read.exclusions import Keys

require("transformers", "5.26", "6", __name__)
require("accelerate", "1.1", "2", __name__)

import transformers  # noqa: E402
from transformers.trainer_utils import has_length  # noqa: E402

from wdsload.trainers.chat import chat_inputs, chat_length  # noqa: E402
from wdsload.trainers.gathering import StepGather  # noqa: E402
from wdsload.trainers.inputs import EndlessInputs, ModelCollate, ModelInputs  # noqa: E402
from wdsload.trainers.packs import PackInputs, is_concatenated  # noqa: E402

__all__ = ["Trainer", "chat_inputs", "chat_length"]

_STATE_FILE = "wdsload_state.json"
_Counts = tuple[int, int, int, int, int, int | None, int]


class Trainer(transformers.Trainer):
    """Takes pipelines wherever `transformers.Trainer` takes datasets.

    Each checkpoint holds the loader's state. On a resume that state decides where the data goes on,
    and the Trainer's own counters are set to match.
    """

    exclude: Keys | None = None  # as in `Pipeline.load`, for the training data
    _checkpoint: str | None = None  # the one being resumed
    _train_inputs: ModelInputs | None = None
    _resumed_at: tuple[int, int] | None = None  # the epoch, and the batches to count as taken
    _evaluation: tuple[ModelInputs, StepGather] | None = None

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *more: Any, **options: Any
    ) -> Any:
        if isinstance(dataset, Loader):
            raise UsageError("The Trainer calls load itself. Give it the pipeline.")
        if not isinstance(dataset, Pipeline):
            return super()._get_dataloader(dataset, description, batch_size, *more, **options)
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "This Trainer gives each rank its own samples, so it cannot do tensor, context or "
                "sequence parallelism. Write a loop with Accelerate and load(group=...)."
            )
        args, is_training, wanted = self.args, options.get("is_training", False), None
        if args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            wanted = self._signature_columns
        data = self._shuffled(dataset) if is_training else dataset
        if data._definition.batching is None:
            data = data.batch(batch_size, drop_last=is_training and args.dataloader_drop_last)
        batching = data._definition.batching
        assert batching is not None
        collate = batching.collate or self.data_collator
        packs = PackInputs(self.model) if is_concatenated(data._definition) else None
        if packs and type(collate) is transformers.DataCollatorWithPadding:  # a tokenizer's default
            collate = transformers.default_data_collator
        if is_collated := collate is not transformers.default_data_collator:
            collate = ModelCollate(collate, wanted, is_own=batching.collate is not None)
            data = data._with(
                "collated for the Trainer", batching=replace(batching, collate=collate)
            )
        if isinstance(self.exclude, Iterator):  # each training loader needs it
            self.exclude = list(self.exclude)
        loader = (data if is_training else data._valid_rows(1)).load(
            workers=args.dataloader_num_workers or None,
            device=args.device if args.device.type == "cuda" else None,
            rank=args.process_index,
            world_size=args.world_size,
            start_method=args.dataloader_multiprocessing_context,
            exclude=self.exclude if is_training else None,
        )
        count = data._definition.count if has_length(loader) else None
        kind = EndlessInputs if is_training and count is None else ModelInputs
        return kind(loader, count, wanted, is_collated, packs)

    def _shuffled(self, data: Pipeline) -> Pipeline:
        args, strategy = self.args, self.args.train_sampling_strategy
        if strategy not in ("random", "sequential"):
            raise UsageError(
                f"train_sampling_strategy={strategy!r} does not work on a pipeline. Leave it out, "
                "and group the samples with bucket."
            )
        if strategy == "sequential" or data._definition.shuffle is not None:
            return data
        return data.shuffle(args.seed if args.data_seed is None else args.data_seed)

    def _inner_training_loop(self, *more: Any, **options: Any) -> Any:
        self._checkpoint = options.get("resume_from_checkpoint")
        return super()._inner_training_loop(*more, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> _Counts:
        values = super().set_initial_training_values(args, dataloader)
        self._train_inputs = dataloader if isinstance(dataloader, ModelInputs) else None
        self._resumed_at = None
        if self._train_inputs is None or self._checkpoint is None or args.ignore_data_skip:
            return values
        loader, saved = dataloader.loader, _saved_in(self._checkpoint)
        loader.load_state_dict(saved["loader"])
        if isinstance(dataloader, EndlessInputs):
            return values

        # The Trainer divides its step by an epoch's, which is wrong at another global batch size.
        epochs, updates, others, max_steps = values[0], values[1], values[2:6], values[6]
        position, window = loader._position, args.gradient_accumulation_steps
        left = len(loader) if position.finished else loader._feed.steps_left(position)
        self._resumed_at = loader.epoch, (len(loader) - left) // window * window
        extra = saved["global_step"] + math.ceil(left / window) - (loader.epoch + 1) * updates
        if args.max_steps > 0:
            return math.ceil((max_steps - extra) / updates), updates, *others, max_steps
        return epochs, updates, *others, max_steps + extra

    def _init_training_state(self, *more: Any, **options: Any) -> tuple[int, int]:
        counted = super()._init_training_state(*more, **options)
        return self._resumed_at or counted

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ModelInputs):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that no checkpoint is otherwise complete without it.
        if self._train_inputs is not None and self.args.should_save:
            step, state = self.state.global_step, self._train_inputs.loader.state_dict()
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"version": 1, "global_step": step, "loader": state}
            (folder / _STATE_FILE).write_text(json.dumps(saved))
        with _own_weight_names(self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            super()._save_checkpoint(model, trial)

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(dataloader, ModelInputs):
            return super().evaluation_loop(dataloader, *more, **options)
        args, accelerator = self.args, self.accelerator
        self.gather_function = gather = StepGather(accelerator)
        self._evaluation = dataloader, gather
        # The gather weights each rank's own mean, so the loss must not be scaled before.
        averages, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        accelerator.gradient_state._add_dataloader(dataloader)  # for batch_eval_metrics
        try:
            output = super().evaluation_loop(dataloader, *more, **options)  # type: ignore[arg-type]
        finally:
            accelerator.gradient_state._remove_dataloader(dataloader)
            args.average_tokens_across_devices, self._evaluation = averages, None
            self.gather_function = accelerator.gather_for_metrics
        return output._replace(num_samples=gather.samples)

    def prediction_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *more, **options)
        batches, gather = self._evaluation
        rows = int(batches.valid.sum())
        items = self._get_num_items_in_batch([inputs], self.args.device)
        loss, logits, labels = super().prediction_step(model, inputs, *more, **options)
        if batches.packs:
            logits, labels = batches.packs.in_rows((logits, labels))
        gather.begin_step(
            rows, loss, rows if items is None else float(torch.as_tensor(items).sum())
        )
        return loss, tuple(logits) if isinstance(logits, list) else logits, gather.evened(labels)


@contextmanager
def _own_weight_names(model: object) -> Iterator[None]:
    """save_pretrained gives some weights their older names, which a resume would not load."""
    if isinstance(model, transformers.PreTrainedModel):
        vars(model)["save_pretrained"] = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        vars(model).pop("save_pretrained", None)


def _saved_in(checkpoint: str) -> dict[str, Any]:
    path = Path(checkpoint, _STATE_FILE)
    try:
        saved = json.loads(path.read_text())
        version = saved["version"]
    except (FileNotFoundError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(
            f"{path} is missing or damaged, so the place in the data is unknown. Resume from "
            "another checkpoint, or set ignore_data_skip=True to begin that epoch again."
        ) from error
    if version != 1:
        raise StateError(f"{path} has format version {version}. Upgrade wdsload.")
    return saved
