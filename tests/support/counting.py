"""A tiny dataset of numbers, and the batches that a job of any size should draw from it."""

import wdsload

COUNT = 43


def write_numbers(folder, count=COUNT):
    with wdsload.ShardWriter(folder, max_count=10) as writer:
        for number in range(count):
            writer.write({"__key__": f"n{number:03d}", "cls": number})
    return folder


def numbers(folder="numbers"):
    return wdsload.open(folder).decode(number="cls")


def valid_numbers(batch):
    return batch["number"][batch["__valid__"]].tolist()


def steps_alone(batched, epochs=1):
    """Each step's numbers, for one rank that takes whole global batches."""
    loader = batched.load(workers=0, rank=0, world_size=1)
    return [valid_numbers(batch) for _ in range(epochs) for batch in loader]


def joined(ranks):
    """Each step's numbers, from each rank's list of steps."""
    return [[number for part in step for number in part] for step in zip(*ranks, strict=True)]
