"""A rank of the manual's vision-language job. It notes the weights after each step."""

import hashlib
import os
import signal
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

name, killed_at, steps = sys.argv[1], int(sys.argv[2]), []


def note(optimizer, *arguments):
    weights = [each for group in optimizer.param_groups for each in group["params"]]
    joined = torch.cat([each.detach().flatten() for each in weights])
    steps.append(hashlib.sha1(joined.numpy().tobytes()).hexdigest())
    with open(f"{name}-{os.environ['RANK']}.txt", "a") as file:
        print(steps[-1], file=file)
    if len(steps) == killed_at:
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(note)
with open("program.py") as program:
    exec(program.read())
