#!/usr/bin/env python
"""Train a small model on a packed dataset, alone or under torchrun, and evaluate it exactly.

    python scripts/train.py emnist shards
    torchrun --nproc-per-node 4 scripts/train.py folder s3://bucket/shards --checkpoint run.pt

Run the same command again, on any number of ranks, to continue from the checkpoint.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import wdsload  # noqa: E402
from scripts.train_tasks import SAMPLES, make_task, pack_sample  # noqa: E402
from wdsload.cli.arguments import at_least  # noqa: E402
from wdsload.errors import NotFoundError  # noqa: E402
from wdsload.storage import Store  # noqa: E402


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("source", choices=SAMPLES, help="what the dataset was packed as")
    add("url", nargs="?", help="a packed folder, on disk or S3 (default: pack the source's sample)")
    add("--samples", type=Path, default=ROOT.parent / "shared" / "data", help="where samples are")
    add("--epochs", type=at_least(1), default=3, help="default: 3")
    add("--steps", type=at_least(0), help="stop once this many steps are done in all")
    add("--global-size", type=at_least(1), default=24, help="of a batch; default: 24")
    add("--lr", type=float, default=0.03, help="default: 0.03")
    add("--seed", type=int, default=0)
    add("--workers", type=at_least(0), help="default: this rank's share of the cores")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    add("--checkpoint", metavar="URL", help="a file that every node can read; resumed if it exists")
    add("--checkpoint-every", type=at_least(1), default=50, metavar="STEPS", help="default: 50")
    add("--log-keys", type=Path, metavar="DIR", help="record the samples of each rank's steps")
    return parser.parse_intermixed_args(argv)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(line: str) -> None:
    if rank() == 0:
        print(line, flush=True)


def summed(tensor: Tensor) -> Tensor:
    """The sum over all ranks."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


@contextlib.contextmanager
def joined(kind: str | None) -> Iterator[torch.device]:
    """Join the launcher's job, if there is one, and give this rank's device."""
    device = torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise wdsload.UsageError("torch sees no CUDA device. Leave out --device cuda.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    if dist.is_initialized():
        dist.destroy_process_group()


class Checkpoint:
    """One object, written atomically, so that a kill never leaves model and loader out of step."""

    def __init__(self, url: str | None, **parts: Any) -> None:
        self._url, self._parts, self._store = url, parts, Store()

    def save(self, step: int) -> None:
        if self._url is not None and rank() == 0:
            states = {name: part.state_dict() for name, part in self._parts.items()}
            torch.save({"step": step, **states}, file := io.BytesIO())
            self._store.write(self._url, file.getvalue())

    def restore(self) -> int:
        """Returns the number of steps done."""
        if self._url is None:
            return 0
        try:
            saved = torch.load(io.BytesIO(self._store.read(self._url)), "cpu", weights_only=True)
        except NotFoundError:
            return 0
        self._parts["loader"].load_state_dict(saved["loader"])  # first: it refuses other data
        for name in "model", "optimizer":
            self._parts[name].load_state_dict(saved[name])
        say(f"Resumed after step {saved['step']}.")
        return saved["step"]


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> Tensor:
    """Descend the mean loss of all ranks' valid rows, whatever the padding and world size."""
    valid = batch["__valid__"]
    count = summed(valid.sum()).clamp(min=1)
    share = (model(batch) * valid).sum() / count
    optimizer.zero_grad()
    (share * (dist.get_world_size() if dist.is_initialized() else 1)).backward()  # DDP averages
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return share.detach()


def train(model: nn.Module, loader: wdsload.Loader, args: argparse.Namespace) -> int:
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    checkpoint = Checkpoint(args.checkpoint, model=model, optimizer=optimizer, loader=loader)
    step = checkpoint.restore()
    parallel = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    last_step = float("inf") if args.steps is None else args.steps
    while loader.epoch < args.epochs and step < last_step:
        epoch = loader.epoch
        for batch in loader:
            share = train_step(parallel, optimizer, batch)
            step += 1
            if args.log_keys:
                log_keys(args.log_keys, step, epoch, batch)
            if step % args.checkpoint_every == 0:
                checkpoint.save(step)
            if step == 1 or step % 20 == 0:
                say(f"epoch {epoch}, step {step}: loss {summed(share).item():.4f}")
            if step >= last_step:
                break
    checkpoint.save(step)
    return step


def log_keys(folder: Path, step: int, epoch: int, batch: dict[str, Any]) -> None:
    rows = zip(batch["__key__"], batch["__valid__"].tolist(), strict=True)
    record = {"step": step, "epoch": epoch, "keys": [key for key, is_valid in rows if is_valid]}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"rank-{rank()}.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")


@torch.no_grad()
def evaluate(model: Any, loader: wdsload.Loader, device: torch.device) -> dict[str, float]:
    """Sum over valid rows, reduce across ranks, and only then divide."""
    model.eval()
    totals = torch.zeros(3, dtype=torch.float64, device=device)
    classifies = hasattr(model, "predict")
    for batch in loader:
        valid = batch["__valid__"]
        totals[0] += valid.sum()
        totals[1] += model(batch)[valid].double().sum()
        if classifies:
            totals[2] += (model.predict(batch) == batch["label"])[valid].sum()
    count, loss, correct = summed(totals).tolist()
    metrics = {"samples": int(count), "loss": loss / count}
    return metrics | {"accuracy": correct / count} if classifies else metrics


def main(argv: list[str] | None = None) -> dict[str, Any]:
    """Returns the report that is printed last, as a line of JSON."""
    args = parse(argv)
    with joined(args.device) as device, tempfile.TemporaryDirectory() as scratch:
        url = args.url or pack_sample(args.source, args.samples, Path(scratch))
        task = make_task(args.source, url, args.global_size, args.seed)
        model = task.model.to(device)
        with task.train.load(workers=args.workers, device=device) as loader:
            steps = train(model, loader, args)
        with task.evaluation.load(workers=args.workers, device=device) as loader:
            metrics = evaluate(model, loader, device)
        report = {"steps": steps, "evaluated_on": task.evaluated_split, **metrics}
        say(json.dumps(report))
    return report


if __name__ == "__main__":
    try:
        main()
    except wdsload.Error as error:
        sys.exit(f"train.py: {error}")
