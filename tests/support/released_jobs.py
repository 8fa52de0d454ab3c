"""The jobs whose states, keys and crops are pinned in `tests/fixtures/v1-runs`.

The first release ran this file to make those fixtures, so it may use only that release's API.
"""

import itertools
import random

import numpy as np
from torchvision.transforms import InterpolationMode, v2

import wdsload

NEAREST = InterpolationMode.NEAREST
CHAINS = {
    "resized": [v2.RandomResizedCrop(8, interpolation=NEAREST), v2.RandomHorizontalFlip()],
    "padded": [v2.Resize(20, NEAREST), v2.RandomCrop(16, padding=2), v2.RandomVerticalFlip()],
}
STEPS_PINNED = 6  # of each of two passes


def ruler(width, height):
    """A picture whose red and green levels tell each pixel's place."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    return np.stack([4 * x, 4 * y, np.full_like(x, 255)], axis=2).astype(np.uint8)


def write_heavy(rulers, folder):
    """Three shards of about 4 MiB. Listed over and over, they pass 256 MiB."""
    pictures = [sample["png"] for sample in wdsload.open(rulers)]
    with wdsload.ShardWriter(folder, max_count=41) as writer:
        for n in range(113):
            sample = {"png": pictures[n % len(pictures)], "bin": bytes(100_000)}
            writer.write({"__key__": f"h{n}", **sample})
    return sorted(map(str, folder.glob("*.tar"))) * 30


def _with_draw(sample):
    return sample | {"draw": random.randrange(10**6)}


def _augmented(data):
    data = data.decode(**dict.fromkeys(CHAINS, "png"))
    for name, chain in CHAINS.items():
        data = data.transform(name, v2.Compose([*chain, v2.PILToTensor()]))
    return data.map(_with_draw)


def jobs(rulers, heavy):
    """Each kind of pipeline, as a function that makes it."""

    def small(**options):
        return _augmented(wdsload.open(rulers, **options))

    def chosen():
        wide = small().filter(lambda m: m.width > 40).split(seed=3, a=0.75, b=0.25)["a"]
        return wide.expand(lambda m: ["x", "y"]).repeat(2).shuffle(seed=5)

    def thinned():
        parts = [_augmented(wdsload.open(heavy)), small()]
        return wdsload.mix(parts, [3, 1], size=40).shuffle(seed=8)

    return {
        "plain": lambda: small().batch(global_size=4),
        "shuffled": lambda: small().shuffle(seed=1).batch(global_size=4),
        "runs": lambda: small().shuffle(seed=2, run=3).batch(global_size=4),
        "default runs": lambda: _augmented(wdsload.open(heavy)).shuffle(4).batch(global_size=4),
        "selection": lambda: chosen().batch(global_size=6),
        "buckets": lambda: small().shuffle(seed=6).bucket(lambda m: m.width, global_size=4),
        "mix": lambda: (
            wdsload.mix([small().select(range(5)), small()], [1, 2])
            .shuffle(seed=7)
            .batch(global_size=6)
        ),
        "thinned mix": lambda: thinned().batch(global_size=4),
        "streamed": lambda: small(index=False).shuffle(seed=9).batch(global_size=4),
    }


def _rows(batch):
    """Key, validity, the places that each crop's corners show, and the Python stage's number."""
    for row, key in enumerate(batch["__key__"]):
        crops = (batch[name][row, :2, [0, -1], [0, -1]].T // 4 for name in CHAINS)
        corners = " ".join(",".join(map(str, crop.flatten().tolist())) for crop in crops)
        yield f"{key} {batch['__valid__'][row]:d} {corners} {batch['draw'][row]:d}"


def run_on(batches, state=None):
    """Rank 1 of 2's first steps of two passes: after `state`, and in the epoch after that."""
    passes = []
    with batches.load(workers=0, rank=1, world_size=2) as loader:
        if state is not None:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, loader.epoch + 2):
            loader.set_epoch(epoch)
            steps = itertools.islice(loader, STEPS_PINNED)
            passes.append([row for batch in steps for row in _rows(batch)])
    return passes
