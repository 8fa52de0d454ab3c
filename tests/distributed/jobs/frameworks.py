"""Two ranks train under Lightning and Accelerate, and resume from every kind of checkpoint."""

import itertools
import logging
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar

import wdsload
from tests.support.counting import numbers, valid_numbers
from tests.support.ranks import fork_ranks
from wdsload.lightning import DataModule


class Recorder(lightning.LightningModule):
    def __init__(self, estimates_steps):
        super().__init__()
        self.layer, self.estimates_steps = torch.nn.Linear(1, 1), estimates_steps
        self.seen = {"train": [], "epochs": [], "val": [], "bars": []}

    def training_step(self, batch, batch_idx):
        self.seen["train"].append(valid_numbers(batch))
        self.seen["epochs"].append(self.current_epoch)
        self.seen["bars"].append(self.trainer.progress_bar_callback.total_train_batches)
        return (self.layer(batch["number"][:, None] / 50) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.seen["val"].append(valid_numbers(batch))

    def predict_step(self, batch, batch_idx):
        return valid_numbers(batch)

    def configure_optimizers(self):
        if self.estimates_steps:
            assert self.trainer.estimated_stepping_batches == 12
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def trainer_of(*callbacks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        logger=False,
        callbacks=[TQDMProgressBar(refresh_rate=0), *callbacks],
        enable_checkpointing=bool(callbacks),
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **{"max_epochs": 2} | options,
    )


def blended():
    return wdsload.blend({"a": numbers(), "b": numbers().select([0, 1])}, {"a": 3, "b": 1})


def fit(*callbacks, val=False, size=4, resume=None, estimates=False, save_as=None, **options):
    torch.manual_seed(0)
    train = blended() if options.pop("is_blend", False) else numbers().shuffle()
    model, trainer = Recorder(estimates), trainer_of(*callbacks, **options)
    data = DataModule(train, numbers() if val else None, batch_size=size, workers=1)
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    if save_as:
        trainer.save_checkpoint(save_as)
    dist.barrier()
    return model.seen | {"weight": model.layer.weight.item()}


def savers(folder):
    """They save in the middle of an epoch, on its last batch, after validation, and at its end."""
    keep = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    return [
        ModelCheckpoint(filename="batch-{step}", every_n_train_steps=2, **keep),
        ModelCheckpoint(filename="epoch-{step}", save_on_train_epoch_end=True, **keep),
        type("AfterValidation", (ModelCheckpoint,), {})(
            filename="val-{step}", save_on_train_epoch_end=False, **keep
        ),
    ]


def under_lightning(rank):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    found = {}
    setups = {
        "plain": {},
        "validated": {"val": True},
        "often": {"val": True, "val_check_interval": 3},
        "limited": {"limit_train_batches": 4},
    }
    for setup, options in setups.items():
        found[setup] = fit(*savers(setup), **options)
        for path in sorted(Path(setup).glob("*.ckpt")):
            if int(path.stem.split("-")[1]) <= 8:
                found[f"{setup}/{path.stem}"] = fit(resume=path, **options)
    found["estimates"] = fit(resume="plain/batch-2.ckpt", estimates=True)
    found["by_steps"] = fit(resume="plain/epoch-6.ckpt", max_steps=12, max_epochs=-1)
    found["by_steps/validated"] = fit(resume="validated/epoch-6.ckpt", max_steps=12, val=True)
    for name, size in itertools.product(["batch-2", "batch-6"], [2, 8]):
        found[f"size-{size}/{name}"] = fit(resume=f"validated/{name}.ckpt", val=True, size=size)
    for stop in 4, 6, 8:
        fit(max_steps=stop, val=True, save_as="stopped.ckpt")
        found[f"stopped-{stop}"] = fit(resume="stopped.ckpt", val=True)
        found[f"stopped-{stop}/by_steps"] = fit(resume="stopped.ckpt", max_steps=12)
    found["blend"] = fit(savers("blend")[0], is_blend=True, max_steps=8)
    found["blend/batch-4"] = fit(resume="blend/batch-4.ckpt", is_blend=True, max_steps=8)
    loader = numbers().shuffle().batch(4).load(workers=1)
    evaluation, model = numbers().batch(4).load(workers=1), Recorder(False)
    trainer_of().fit(model, loader, evaluation, ckpt_path="validated/batch-2.ckpt")
    found["bare_loaders"] = model.seen | {"weight": model.layer.weight.item()}
    data = DataModule(predict=numbers().batch(global_size=8))
    found["predicted"] = trainer_of().predict(Recorder(False), datamodule=data)
    return found


class Scorer(lightning.LightningModule):
    """It knows nothing of __valid__, and has buffers, which DDP broadcasts in a forward."""

    def __init__(self, gathers=False):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
        self.total, self.seen, self.gathers = torchmetrics.SumMetric(), [], gathers

    def training_step(self, batch, batch_idx):
        return self.layers(batch["number"][:, None].float()).sum()

    def validation_step(self, batch, batch_idx):
        values = batch[0].float()
        self.seen += batch[0].tolist()
        self.total(values)
        self.log("total", self.total)
        self.log("mean", values.mean(), sync_dist=True)
        self.log("both", values.mean(), sync_dist=True, on_step=True)
        self.log("least", values.min(), sync_dist=True, reduce_fx="min")
        self.log("own", values.mean())
        if self.gathers:
            self.all_gather(values)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return batch[0].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def evaluating(rank):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    first = {count: numbers().select(range(1, count + 1)) for count in (1, 9, 11)}
    batched = {f"first {count}": data.batch(4) for count, data in first.items()}
    batched["buckets"] = first[11].bucket(lambda each: min(each.key, "n003"), 4)
    found = {}
    for name, data in batched.items():
        data = data.to_tuple("number")
        module = DataModule(numbers().batch(4), data, data, data, workers=0)
        for stage in "fit", "validate", "test", "predict":
            model, trainer = Scorer(), trainer_of(limit_train_batches=1)
            options = {"verbose": False} if stage in ("validate", "test") else {}
            predicted = getattr(trainer, stage)(model, datamodule=module, **options)
            seen = [n for step in predicted for n in step] if stage == "predict" else model.seen
            logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
            found[f"{name}/{stage}"] = {"seen": seen, "logged": logged}
    padded = DataModule(
        val=first[9].to_tuple("number", "__valid__"), batch_size=4, valid_only=False
    )
    trainer_of().validate(model := Scorer(gathers=True), datamodule=padded, verbose=False)
    found["padded"] = len(model.seen)
    try:
        module = DataModule(val=first[1].to_tuple("number"), batch_size=4, workers=0)
        trainer_of().validate(Scorer(gathers=True), datamodule=module, verbose=False)
    except (wdsload.UsageError, RuntimeError) as error:  # the other rank's, once this one has left
        found["refusal"] = str(error)
    return found


def under_accelerate(rank):
    def train(stop=None, resume=False):
        torch.manual_seed(0)
        accelerator, model, seen = Accelerator(cpu=True), torch.nn.Linear(1, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        loader = numbers().shuffle().batch(4).load(workers=1, device=accelerator.device)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state("accelerate", map_location="cpu")
        batches = (batch for _ in range(loader.epoch, 2) for batch in loader)
        for batch in itertools.islice(batches, stop):
            seen.append(valid_numbers(batch))
            optimizer.zero_grad()
            accelerator.backward((model(batch["number"][:, None] / 50) - 1).square().mean())
            optimizer.step()
        if stop:
            accelerator.save_state("accelerate")
        accelerator.wait_for_everyone()
        weight = accelerator.unwrap_model(model).weight.item()
        return {"train": seen, "length": len(loader), "weight": weight}

    return {"whole": train(), "before": train(stop=4), "after": train(resume=True)}


def scheduled(rank):
    def rates(batches, load, accumulated=1, epochs=3):
        plugin = GradientAccumulationPlugin(num_steps=accumulated, sync_with_dataloader=False)
        accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
        total = epochs * len(batches) // accumulated
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)
        optimizer, loader, scheduler = accelerator.prepare(optimizer, load(batches), scheduler)
        seen = []
        for _ in itertools.chain.from_iterable([loader] * epochs):
            with accelerator.accumulate():
                seen.append(scheduler.get_last_lr()[0])
                optimizer.step()
                scheduler.step()
        return seen

    def both(size, drop_last=False, **options):
        plain = torch.utils.data.DataLoader(range(len(numbers())), size, drop_last=drop_last)
        batches = numbers().shuffle().batch(size, drop_last=drop_last)
        ours = rates(batches, lambda each: each.load(workers=0), **options)
        return ours, rates(plain, lambda each: each, **options)

    found = {"even": both(2), "uneven": both(4), "dropped": both(6, drop_last=True)}
    return found | {"accumulated": both(2, accumulated=3)}


def with_lightning(version):
    with mock.patch("lightning.__version__", version):
        DataModule(numbers().batch(2))


def misused(rank):
    def refusal(function):
        with pytest.raises(wdsload.UsageError) as caught:
            function()
        return str(caught.value)

    return [
        refusal(lambda: DataModule(numbers())),
        refusal(lambda: DataModule(numbers().batch(2), batch_size=4)),
        refusal(lambda: DataModule(numbers().batch(2).load())),
        refusal(lambda: DataModule(numbers().batch(2)).test_dataloader()),
        refusal(lambda: DataModule(wdsload.open("pipe:true", index=False), batch_size=2)),
        *(refusal(partial(with_lightning, version)) for version in ("2.4.0", "2.7.0rc1")),
    ]


if __name__ == "__main__":
    fork_ranks(under_lightning, 2)
    fork_ranks(evaluating, 2)
    fork_ranks(under_accelerate, 2)
    fork_ranks(scheduled, 2)
    fork_ranks(misused, 1)
