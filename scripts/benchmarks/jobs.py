"""The work that every contender is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.data import WORDS, Shards
from benchmarks.recipes import MEAN, RECIPES, STD

SIDE = 224
MAX_TOKENS = 77


@dataclass(frozen=True)
class Job:
    shards: Shards
    chain: str = "train"  # or eval, tiny, lambda, trivial, jitter, or one of RECIPES
    batch: int = 64
    device: str | None = None
    shuffle: bool = True
    limit: int | None = None  # on the samples of wdsload's epoch
    endpoint: str | None = None  # of an S3 server that has the shards under `remote_folder`

    @property
    def peers_chain(self) -> str:
        """Peers do not get wdsload's help, so they run another case's recipe."""
        return "dino" if self.chain == "dino-compiled" else self.chain

    @property
    def has_captions(self) -> bool:
        return self.chain in ("trivial", "jitter")

    @property
    def target(self) -> str:
        return "mask.png" if self.chain == "segmentation" else "cls"

    @property
    def fields(self) -> tuple[str, ...]:
        return self.shards.field, self.target, *["txt"] * self.has_captions

    @property
    def remote_folder(self) -> str:
        return f"my-bucket/public/{self.shards.folder.name}"

    @property
    def shuffle_buffer(self) -> int:
        return min(1000, self.shards.count // len(self.shards.tars))


class Feed(NamedTuple):
    """Endless batches, each (images, labels) or (images, labels, tokens).

    The images may be a list of views, and the labels masks.
    """

    batches: Iterator[Any]
    ahead: int  # how many it may prepare before they are asked for
    burst: int = 1  # how many tend to arrive together


def pillow_chain(name: str, *, as_bytes: bool = False) -> Any:
    """In torchvision's first API, which costs less per Pillow image than v2 does."""
    from torchvision import transforms as v1

    if name in RECIPES:
        return RECIPES[name]()
    if name == "lambda":
        chain = pillow_chain("train")
        return lambda image: chain(image)
    if name == "tiny":
        return v1.ToTensor()
    crop = [v1.RandomResizedCrop(SIDE), v1.RandomHorizontalFlip()]
    finish = [v1.PILToTensor()] if as_bytes else [v1.ToTensor(), v1.Normalize(MEAN, STD, True)]
    erase = v1.RandomErasing(0.25, inplace=True)
    steps = {
        "train": [*crop, *finish],
        "eval": [v1.Resize(256), v1.CenterCrop(SIDE), *finish],
        "trivial": [*crop, v1.TrivialAugmentWide(), *finish, erase],
        "jitter": [*crop, v1.ColorJitter(0.4, 0.4, 0.4), *finish, erase],
    }
    return v1.Compose(steps[name])


def normalized(levels: Any) -> Any:
    """A uint8 NCHW batch as contiguous floats, on its own device."""
    import torch

    mean, std = torch.tensor([MEAN, STD]).to(levels.device, non_blocking=True)[..., None, None]
    return levels.contiguous().float().sub_(255 * mean).mul_(1 / (255 * std))


def caption_tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<pad>"], show_progress=False)
    tokenizer.train_from_iterator(WORDS, trainer)
    return tokenizer


def caption_tokens() -> Callable[[str], Any]:
    """How a peer turns a caption into a tensor of MAX_TOKENS ids."""
    import torch

    tokenizer = caption_tokenizer()
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding(length=MAX_TOKENS)
    return lambda text: torch.tensor(tokenizer.encode(text).ids)
