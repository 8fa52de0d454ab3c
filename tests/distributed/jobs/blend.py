"""Under torchrun: train on a blend up to a step, from the checkpoint if there is one."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import wdsload

if __name__ == "__main__":
    bucket, weights, total = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo")
    sources = {name: wdsload.open(f"{bucket}/{name}").shuffle(run=3) for name in weights}
    with wdsload.blend(sources, weights).decode(n="cls").batch(4).load(workers=1) as loader:
        if Path("checkpoint/.metadata").exists():  # a quicker rank may have made the folder
            dcp.load({"loader": loader}, checkpoint_id="checkpoint")
        steps = [[*zip(b["__source__"], b["__key__"], strict=True)] for b in loader.steps(total)]
        dcp.save({"loader": loader}, checkpoint_id="checkpoint")
    Path(f"until{total}-{dist.get_rank()}.json").write_text(json.dumps(steps))
    dist.destroy_process_group()
