"""Rank 0 evaluates while the others wait: first with the job's rank, then as a world of one."""

import torch.distributed as dist

import wdsload
from tests.support.counting import numbers, valid_numbers

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    for place in {}, {"rank": 0, "world_size": 1}:
        loader = numbers().batch(4).load(workers=0, **place)
        try:
            print(sum(len(valid_numbers(batch)) for batch in loader))
        except wdsload.UsageError as error:
            print(error)
dist.barrier()
dist.destroy_process_group()
