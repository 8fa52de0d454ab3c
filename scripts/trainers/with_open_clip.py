#!/usr/bin/env python
"""Run open_clip's own training program on wdsload. It takes all of that program's flags.

    torchrun --nproc-per-node 2 scripts/trainers/with_open_clip.py --model ViT-B-32 \
        --train-data shards --val-data shards --name run --resume latest

Run the same command again to continue from the last finished epoch.
"""

import sys

import open_clip_train.main
import torch
from torch.nn.parallel import DistributedDataParallel

from wdsload.open_clip import get_data


def allow_cpu_ranks() -> None:
    """open_clip names its device to DistributedDataParallel, which refuses a CPU."""
    wrap = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda self, module, device_ids=None, **options: wrap(
        self, module, **options
    )


def main(argv: list[str]) -> None:
    if not torch.cuda.is_available():
        allow_cpu_ranks()
    open_clip_train.main.get_data = get_data
    open_clip_train.main.main(argv)


if __name__ == "__main__":
    main(sys.argv[1:])
