"""Under torchrun: index a bucket together, and write each rank's latents into one split."""

import os
import sys

import torch

import wdsload

source, index_dir, out = sys.argv[1:]
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
data = wdsload.open(source, index_dir=index_dir).decode(number="cls")
with wdsload.ShardWriter(out, max_count=4, rank=rank, world_size=world_size) as writer:
    for batch in data.batch(2).load(workers=0):
        for key, number, valid in zip(
            batch["__key__"], batch["number"], batch["__valid__"], strict=True
        ):
            if valid:
                latents = (torch.arange(6.0).reshape(2, 3) / 7 + number).bfloat16()
                writer.write({"__key__": key, "npy": latents, "npz": {"mean": latents}})
