"""A rank's two lives on one store. In the second, the seeds differ."""

import os
import sys

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401

import wdsload
from tests.support.counting import numbers

life, rank = int(sys.argv[1]), int(os.environ["RANK"])
os.environ["WDSLOAD_RANK_CHECK"] = "120"
# gloo would find the last life's addresses in the store, which is not the point here.
dist.init_process_group("fake", rank=rank, world_size=2, store=next(dist.rendezvous("env://"))[0])
if life or rank == 0:
    try:
        for _ in numbers().shuffle(seed=rank).batch(2).load(workers=0):
            if not life:
                break
    except wdsload.StateError as error:
        print(error)
