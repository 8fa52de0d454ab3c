"""A small model for each source. `forward(batch)` gives one loss per row, shape [B].

They show that the batches train, and are not meant to be good. Every parameter is used at every
step and none of them has batch norm or dropout, so a row's loss depends on that row alone.
"""

import itertools
import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Batch = dict[str, Any]


def build(source: str, pipeline: Any) -> nn.Module:
    """The model for `source`, sized for what `wdsload.recipes.<source>` returned."""
    if source == "emnist":
        return Classifier(len(pipeline.metadata["vocabulary"]))
    if source == "captcha":
        return Transcriber(3, len(pipeline.metadata["vocabulary"]))
    if source == "formulas":
        return Transcriber(
            1, len(json.loads(pipeline.read_file("tokenizer.json"))["model"]["vocab"])
        )
    if source in ("kohya", "prompts"):
        return Reconstructor()
    raise ValueError(f"There is no model for {source!r}.")


def _shrinker(*channels: int) -> nn.Sequential:
    """Convolutions that each halve the image."""
    layers: list[nn.Module] = []
    for before, after in itertools.pairwise(channels):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(1, after), nn.ReLU()]
    return nn.Sequential(*layers)


class Classifier(nn.Module):
    """Names the character in a 28×28 image."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(_shrinker(1, 16, 32), nn.Flatten(), nn.Linear(32 * 49, classes))

    def forward(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch["image"]), batch["label"], reduction="none")

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        """Class ids [B], to compare with `batch["label"]`."""
        return self.logits(batch["image"]).argmax(1)


class Transcriber(nn.Module):
    """Predicts each next token from those before it, attending to the image's columns."""

    def __init__(self, channels: int, vocabulary: int, width: int = 64, columns: int = 32) -> None:
        super().__init__()
        self.see = _shrinker(channels, 8, 16, width)
        self.places = nn.Parameter(0.1 * torch.randn(columns, width))
        self.embed = nn.Embedding(vocabulary, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.logits = nn.Linear(2 * width, vocabulary)

    def forward(self, batch: Batch) -> Tensor:
        tokens, counts = batch["tokens"], batch["lengths"] - 1
        columns = F.adaptive_avg_pool2d(self.see(batch["image"]), (1, len(self.places)))
        columns = columns[:, :, 0].transpose(1, 2) + self.places
        states = self.recur(self.embed(tokens[:, :-1]))[0]
        seen = F.scaled_dot_product_attention(states, columns, columns)
        logits = self.logits(torch.cat([states, seen], 2)).transpose(1, 2)
        losses = F.cross_entropy(logits, tokens[:, 1:], reduction="none")
        is_real = torch.arange(losses.shape[1], device=losses.device) < counts[:, None]
        return (losses * is_real).sum(1) / counts


class Reconstructor(nn.Module):
    """Rebuilds images or video frames from a narrow code, given the caption and any control."""

    def __init__(self, width: int = 32, side: int = 64) -> None:
        super().__init__()
        self.side = side
        self.encode = _shrinker(6, 16, width)
        self.read = nn.EmbeddingBag(256, width)
        self.decode = nn.Sequential(nn.Conv2d(width, 3 * 16, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, batch: Batch) -> Tensor:
        frames = self._thumbnails(batch["video" if "video" in batch else "image"])
        control = self._thumbnails(batch["control"]) if "control" in batch else 0 * frames
        captions = self._captions(batch["text"], frames.device)
        per_frame = captions.repeat_interleave(len(frames) // len(captions), 0)
        code = self.encode(torch.cat([frames, control], 1)) + per_frame[:, :, None, None]
        return (self.decode(code) - frames).square().reshape(len(captions), -1).mean(1)

    def _thumbnails(self, pixels: Tensor) -> Tensor:
        if pixels.ndim == 5:
            pixels = pixels.transpose(1, 2).flatten(0, 1)
        return F.adaptive_avg_pool2d(pixels, self.side)

    def _captions(self, texts: list[str], device: torch.device) -> Tensor:
        # The mean of the bytes' embeddings needs no tokenizer. The 0 keeps a caption non-empty.
        encoded = [[0, *text.encode()] for text in texts]
        starts = torch.tensor([0, *map(len, encoded[:-1])], device=device).cumsum(0)
        return self.read(
            torch.tensor([byte for row in encoded for byte in row], device=device), starts
        )
