#!/usr/bin/env python
"""Train a tiny ViT with Hugging Face's Trainer, on a folder that was packed with a val split.

    torchrun --nproc-per-node 2 scripts/trainers/with_transformers.py shards run

Run the same command again to continue from the last checkpoint in `run`.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from torchvision.transforms import v2
from transformers.trainer_utils import get_last_checkpoint

import wdsload
from wdsload.transformers import Trainer


def images(url: str, split: str, *steps: v2.Transform) -> wdsload.Pipeline:
    chain = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    data = wdsload.open(url, split=split).decode(pixel_values="jpg;png", labels="cls")
    return data.transform("pixel_values", chain)


def score(result: transformers.EvalPrediction) -> dict[str, float]:
    is_right = result.predictions.argmax(1) == result.label_ids
    return {"accuracy": is_right.mean(), "samples": len(is_right)}


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("output", type=Path)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-steps", type=int, default=2)
    args = parser.parse_args(argv)

    train = images(args.url, "train", v2.RandomResizedCrop(32), v2.RandomHorizontalFlip())
    transformers.set_seed(0)
    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        hidden_dropout_prob=0.1,
        num_labels=len(train.metadata["classes"]),
    )
    trainer = Trainer(
        model=transformers.ViTForImageClassification(config),
        args=transformers.TrainingArguments(
            str(args.output),
            per_device_train_batch_size=args.batch_size,
            per_device_eval_batch_size=args.batch_size,
            num_train_epochs=args.epochs,
            learning_rate=1e-3,
            save_steps=args.save_steps,
            use_cpu=not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
        ),
        train_dataset=train,
        eval_dataset=images(args.url, "val", v2.Resize(32), v2.CenterCrop(32)),
        compute_metrics=score,
    )
    args.output.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    metrics = trainer.evaluate()
    if trainer.is_world_process_zero():
        print(json.dumps(metrics))
    return metrics


if __name__ == "__main__":
    main()
