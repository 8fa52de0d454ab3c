"""Under torchrun: precompute latents, train on them without the images, then lose a rank."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torchvision.transforms import v2

import wdsload

dist.init_process_group("gloo")
place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}

images = wdsload.open("images").select(range(20)).decode(image="jpg;png")
images = images.transform("image", v2.PILToTensor())
with wdsload.ShardWriter("latents", max_count=4, **place) as writer:
    for batch in images.bucket(lambda m: (m.height, m.width), 2).load(workers=0):
        latents = batch["image"][:, :, ::8, ::8].bfloat16()
        for key, latent, valid in zip(batch["__key__"], latents, batch["__valid__"], strict=True):
            if valid:
                writer.write({"__key__": key, "latent.npy": latent})
dist.barrier()

joined = wdsload.open("indexes-only").select(range(20)).join(wdsload.open("latents"))
train = joined.shuffle().decode(latent="latent.npy").attach("index")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 1))
steps = []
for batch in train.bucket(lambda m: (m.height, m.width), 2).load(workers=1):
    model(batch["latent"].float()).mean().backward()
    latents, numbers = (batch[name][batch["__valid__"]].tolist() for name in ("latent", "index"))
    steps.append([batch["__bucket__"], str(batch["latent"].dtype), numbers, latents])
Path(f"steps-{place['rank']}.json").write_text(json.dumps(steps))

writers = [wdsload.ShardWriter(to, max_count=1, append=True, **place) for to in ("latents", "lost")]
for writer in writers:
    for number in range(3):
        writer.write({"__key__": f"{place['rank']}-{number}", "txt": "unfinished"})
    if place["rank"] == 0:
        writer.close()
dist.barrier()
if place["rank"] == 1:
    os.kill(os.getpid(), signal.SIGKILL)
