"""Let Lightning evaluate on valid rows alone, though a rank may then have none in a step.

Such a rank skips the step. All that Lightning would exchange in it, or later for what it logged,
is kept alike on every rank.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric, _Sync
from torch.nn.parallel import DistributedDataParallel

from wdsload.errors import UsageError
from wdsload.loader import Loader

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all"),
    *("barrier", "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce"),
)
_WAY_OUT = (
    "Pass valid_only=False to DataModule, which pads such steps, and leave out the rows whose "
    "__valid__ is false."
)

# The loaders that give {} for a step with no valid row, and the first step that may be short.
_first_short_steps: "weakref.WeakKeyDictionary[Loader, int]" = weakref.WeakKeyDictionary()


def allow_uneven_steps(trainer: Trainer, loader: Loader, first_short_step: int) -> None:
    _first_short_steps[loader] = first_short_step
    evaluations = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    steps = [(loop, "_evaluation_step") for loop in evaluations]
    for loop, name in [*steps, (trainer.predict_loop, "_predict_step")]:
        vars(loop)[name] = functools.partial(_step, loop, getattr(type(loop), name))


def _step(
    loop: Any, run: Callable[..., None], batch: Any, step: int, number: int, *more: Any
) -> None:
    """In place of a loop's own step, `run`, for the loader of this number."""
    trainer, loader = loop.trainer, loop._combined_loader.flattened[number]
    go = functools.partial(run, loop, batch, step, number, *more)
    if not isinstance(loader, Loader) or step < _first_short_steps.get(loader, step + 1):
        return go()
    is_idle = type(batch) is dict and not batch
    if trainer.world_size == 1:
        return None if is_idle else go()
    idle = torch.tensor(int(is_idle), device=trainer.strategy.root_device)
    dist.all_reduce(idle)
    results = getattr(loop, "_results", None)  # predictions log nothing
    if not idle:
        go()
    else:
        _prepare_model(trainer)
        if not is_idle:
            with _alone(results):
                go()
        if results is not None:
            results.dataloader_idx = number if loop.num_dataloaders > 1 else None
            _share_logged_names(trainer, results, is_idle, loop.batch_progress.is_last_batch)
    for metric in results.values() if results else ():
        # Lightning averages this count over the ranks, which would round an integer down.
        if hasattr(metric, "cumulated_batch_size"):
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)


def refuse_idle_ranks(trainer: Trainer) -> None:
    """For a loader that leaves some rank no sample in a step."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
        raise UsageError(
            f"A rank would have no sample left for a step, but under {type(strategy).__name__} no "
            f"rank can run the model without the others. {_WAY_OUT}"
        )


def _prepare_model(trainer: Trainer) -> None:
    refuse_idle_ranks(trainer)
    if isinstance(model := trainer.strategy.model, DistributedDataParallel):
        if model.will_sync_module_buffers():  # as the first forward after training does
            model._sync_buffers()
        model.require_forward_param_sync = False


@contextlib.contextmanager
def _alone(results: Any) -> Iterator[None]:
    """A value logged for this step stays the rank's own. Any other exchange would hang."""

    def update_metrics(key: str, *more: Any) -> None:
        sync = results[key].meta.sync
        should, sync.should = sync.should, False
        try:
            type(results).update_metrics(results, key, *more)
        finally:
            sync.should = should

    def refuse(name: str, *given: Any, **named: Any) -> NoReturn:
        raise UsageError(
            f"This step calls {name}, but another rank has no sample left for it and would never "
            f"answer. {_WAY_OUT} Or make the call at the epoch's end."
        )

    collectives = {name: getattr(dist, name) for name in _COLLECTIVES}
    vars(dist).update({name: functools.partial(refuse, name) for name in collectives})
    if results is not None:
        results.update_metrics = update_metrics
    try:
        yield
    finally:
        vars(dist).update(collectives)
        if results is not None:
            del results.update_metrics


def _share_logged_names(trainer: Trainer, results: Any, is_idle: bool, is_last: bool) -> None:
    """An idle rank takes part in the epoch's end for each logged name, and adds nothing to it."""
    logged = [] if is_idle else [_described(key, metric) for key, metric in results.valid_items()]
    everyones: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(everyones, logged)
    module = trainer.lightning_module
    for key, meta, sync, state in next(filter(None, everyones), []) if is_idle else ():
        if key not in results:
            meta.sync = _Sync(fn=trainer.strategy.reduce, **sync)
            results[key] = _ResultMetric(meta, is_tensor=state is not None).to(module.device)
        metric = results[key]
        if state is None:
            metric.value = module.get_submodule(meta.metric_attribute)
        elif is_last and not sync["_should"] and getattr(metric, "cumulated_batch_size", 1) == 0:
            # A mean of nothing is NaN, at which callbacks that monitor it would stop all ranks.
            vars(metric).update({name: each.to(module.device) for name, each in state.items()})
        metric.has_reset, metric._computed = False, None  # as after an update
        metric._update_count += 1


def _described(key: str, metric: Any) -> tuple[Any, ...]:
    """Without the strategy and the module, which must not be pickled."""
    sync = metric.meta.sync
    state = {name: getattr(metric, name).cpu() for name in metric._defaults}
    if sync.group is not None:
        raise UsageError(f"A rank with no sample left cannot join a sync_dist_group. {_WAY_OUT}")
    settings = {"_should": sync.should, "_op": sync.op, "rank_zero_only": sync.rank_zero_only}
    return key, replace(metric.meta, _sync=None), settings, state or None
