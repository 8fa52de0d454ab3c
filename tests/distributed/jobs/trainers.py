"""Two ranks run each trainer's example whole, then killed and resumed. They note the weights."""

import hashlib
import json
import os
import re
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

import wdsload
from scripts.trainers import with_open_clip, with_timm, with_transformers
from tests.support.counting import numbers
from tests.support.ranks import ROOT, fork_ranks
from tests.support.trainers import TIMM_SCRIPTS, Echo, captions, language_model, trainer_of

assert transformers.ViTForImageClassification and transformers.GPT2LMHeadModel  # imported once


def run(name, program, killed_at=None):
    def on_rank(rank):
        steps = []

        def note(optimizer, *arguments):
            weights = [each for group in optimizer.param_groups for each in group["params"]]
            joined = torch.cat([each.detach().flatten() for each in weights])
            steps.append(hashlib.sha1(joined.numpy().tobytes()).hexdigest())
            if len(steps) == killed_at:
                Path(f"{name}-{rank}.json").write_text(json.dumps({"steps": steps}))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        register_optimizer_step_post_hook(note)
        return {"result": program(), "steps": steps}

    on_rank.__name__ = name
    fork_ranks(on_rank, 2, is_killed=killed_at is not None)


def whole_and_resumed(name, program, killed_at):
    run(f"{name}_whole", lambda: program(f"{name}-a"))
    run(f"{name}_killed", lambda: program(f"{name}-b"), killed_at)
    run(f"{name}_resumed", lambda: program(f"{name}-b"))


def open_clip(name):
    flags = "--model local-dir:clip --train-data shards --val-data shards --batch-size 4 --epochs 2"
    flags += f" --workers 1 --device cpu --precision fp32 --warmup 2 --name {name} --resume latest"
    with_open_clip.main(flags.split())


def timm_script(name):
    """timm's file with the changes that the manual gives."""
    text = (TIMM_SCRIPTS / name).read_text()
    manual = (ROOT / "docs/guides/trainers.md").read_text()
    added = re.search(r"^\+(from wdsload\.timm .*)", manual, re.M)[1]
    text = text.replace("\n_logger = ", f"\n{added}\n_logger = ", 1)
    if name == "train.py":
        text = text.replace("\ndef validate(", "\n@across_ranks\ndef validate(", 1)
    names = {"__name__": name}
    exec(compile(text, name, "exec"), names)
    return names["main"]


def timm_train(name):
    with_open_clip.allow_cpu_ranks()  # timm names its device too
    flags = "--data-dir shards --model test_vit --num-classes 3 --img-size 160 -b 4 --epochs 2 -j 1"
    flags += " --device cpu --aa rand-m9 --mixup 0.8 --cutmix 1 --mixup-off-epoch 1 --lr 0.01"
    flags += f" --warmup-epochs 0 --output . --experiment {name}"
    if Path(name, "last.pth.tar").exists():
        flags += f" --resume {name}/last.pth.tar"
    sys.argv[1:] = flags.split()
    timm_script("train.py")()


def timm_validate(rank):
    flags = "--data-dir shards --model test_vit --num-classes 3 -b 3 -j 1 --device cpu"
    flags += (
        " --checkpoint train_py-a/last.pth.tar --results-format json --results-file scores.json"
    )
    sys.argv[1:] = flags.split()
    timm_script("validate.py")()


def evaluations():
    """Results on two ranks, for comparing with one."""
    found = {}
    for count in 1, 8, 9, 17:
        trainer = trainer_of(Echo(), "echo", per_device_eval_batch_size=4)
        output = trainer.predict(numbers().select(range(count)).map(lambda s: s | {"labels": 0}))
        found[count] = output.predictions.tolist(), output.metrics["test_loss"]
    trainer = trainer_of(Echo(), "echo", per_device_eval_batch_size=4, eval_do_concat_batches=False)
    listed = numbers().select(range(11)).batch(4)
    listed = listed.map(
        lambda batch: batch | {"labels": [{"id": n[None]} for n in batch["number"]]}
    )
    trainer.data_collator = torch.utils.data.default_collate
    found["lists"] = [
        int(each["id"][0]) for batch in trainer.predict(listed).label_ids for each in batch
    ]
    model, collator = language_model()
    trainer = trainer_of(model, "lm", collator, per_device_eval_batch_size=4)
    found["tokens"] = trainer.evaluate(captions(wdsload.open("shards", split="val")))["eval_loss"]
    return found


if __name__ == "__main__":
    whole_and_resumed("transformers", lambda name: with_transformers.main(["shards", name]), 3)
    run("evaluations", evaluations)
    whole_and_resumed("timm", lambda name: with_timm.main(["shards", f"{name}.pt"]), 5)
    whole_and_resumed("open_clip", open_clip, 5)
    if (TIMM_SCRIPTS / "train.py").exists():
        whole_and_resumed("train_py", timm_train, 5)
        fork_ranks(timm_validate, 1)
