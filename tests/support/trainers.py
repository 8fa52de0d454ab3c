"""Tiny models and data for the tests of other projects' trainers."""

import json
import os
from pathlib import Path

import torch
import transformers

import wdsload
from tests.support.images import picture
from tests.support.ranks import ROOT
from wdsload.transformers import Trainer

# timm's train.py and validate.py are in its repository, but not in its package.
TIMM_SCRIPTS = Path(os.environ.get("TIMM_SCRIPTS", ROOT.parent / "shared" / "data" / "timm"))
CLASSES = ["bird", "cat", "dog"]
SPLITS = {"train": 26, "val": 17}


def write_captioned(folder):
    for split, count in SPLITS.items():
        with wdsload.ShardWriter(folder, split=split, metadata={"classes": CLASSES}) as writer:
            for n in range(count):
                caption = f"a {'small ' * (n % 5)}{CLASSES[n % 3]} number {n}"
                sample = {"jpg": picture(48, 40, seed=count + n), "cls": n % 3, "txt": caption}
                writer.write(sample | {"__key__": f"{split}{n}"})
    return folder


def write_clip_config(folder):
    folder.mkdir()
    config = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 8, "head_width": 4, "patch_size": 8},
        "text_cfg": {"context_length": 12, "width": 4, "heads": 1, "layers": 1},
    }
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


class Echo(torch.nn.Module):
    """Predicts the numbers that it is given, and notes them. Its loss starts as their mean."""

    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, number, labels=None):
        self.seen.append(number.tolist())
        return {"loss": (number * self.scale).mean(), "logits": number}


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=128, n_embd=8, n_layer=1, n_head=1, n_positions=64, initializer_range=1.0
    )
    return transformers.GPT2LMHeadModel(config), pad_tokens


def pad_tokens(samples):
    rows = [torch.tensor(each["input_ids"]) for each in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return transformers.BatchEncoding({"input_ids": labels.clamp(min=0), "labels": labels})


def captions(data):
    return data.decode(text="txt").map(lambda each: {"input_ids": list(each["text"].encode())})


def trainer_of(model, folder, collator=None, train=None, **options):
    options = {"use_cpu": True, "disable_tqdm": True, "dataloader_num_workers": 1} | options
    arguments = transformers.TrainingArguments(str(folder), **options)
    return Trainer(model, arguments, data_collator=collator, train_dataset=train)
