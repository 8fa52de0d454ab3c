#!/usr/bin/env python
"""Train a timm model with RandAugment and FastCollateMixup, on a folder packed with a val split.

    torchrun --nproc-per-node 2 scripts/trainers/with_timm.py shards run.pt

Run the same command again to continue from the last finished epoch. timm's own train.py is not in
its package; docs/guides/trainers.md gives the lines to change in it.
"""

import argparse
import json
from pathlib import Path

import timm
import torch
from timm import utils
from timm.data import FastCollateMixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2

import wdsload
from wdsload.timm import across_ranks, create_dataset, create_loader


@across_ranks
def validate(model, loader, loss_fn, args) -> dict[str, float]:
    meters = {"loss": utils.AverageMeter(), "top1": utils.AverageMeter()}
    model.eval()
    with torch.no_grad():
        for images, labels in loader:
            scores = model(images)
            meters["loss"].update(loss_fn(scores, labels).item(), len(labels))
            meters["top1"].update(utils.accuracy(scores, labels)[0].item(), len(labels))
    return {name: meter.avg for name, meter in meters.items()}


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--model", default="test_vit")
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank; an even number")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    device = utils.init_distributed_device(args)

    utils.random_seed(0)
    classes = len(wdsload.open(args.url).metadata["classes"])
    model = timm.create_model(args.model, num_classes=classes).to(device)
    optimizer, first_epoch = create_optimizer_v2(model, "adamw", 1e-3), 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch = saved["epoch"] + 1
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if args.distributed else model

    shared = timm.data.resolve_model_data_config(model) | {"device": device}
    train = create_loader(
        create_dataset("", args.url, "train"),
        batch_size=args.batch_size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5",
        collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=classes),
        **shared,
    )
    val = create_loader(create_dataset("", args.url, "val"), batch_size=args.batch_size, **shared)

    for epoch in range(first_epoch, args.epochs):
        train.dataset.set_epoch(epoch)
        wrapped.train()
        for images, targets in train:
            optimizer.zero_grad()
            SoftTargetCrossEntropy()(wrapped(images), targets).backward()
            optimizer.step()
        if utils.is_primary(args):
            partial = args.checkpoint.with_suffix(".partial")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"epoch": epoch}, partial)
            partial.replace(args.checkpoint)
    metrics = validate(model, val, torch.nn.CrossEntropyLoss(), args)
    if utils.is_primary(args):
        print(json.dumps(metrics))
    return metrics


if __name__ == "__main__":
    main()
