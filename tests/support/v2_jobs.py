"""The jobs whose states and batches are pinned in `tests/fixtures/v2`.

Release 6625870 ran this file to make those fixtures, so it may use only that release's API.
"""

import random

from torchvision.transforms import v2

import wdsload
from tests.support.released_jobs import NEAREST, ruler

# Saved selections and lists name their data by absolute URLs, so it is always served from here.
HOME = "s3://my-bucket/released"
STEPS_PINNED = 10
CROP = v2.Compose([v2.RandomResizedCrop(8, interpolation=NEAREST), v2.PILToTensor()])
SELECTIONS = {  # with the columns to compare
    "bitmap": ("score", "site"),
    "list": ("cls",),
    "table": ("caption",),
    "joined-shards": ("fields",),
    "command": ("rank",),
    "listed": ("cls",),
}
LISTS = {
    "plain": {"urls": f"{HOME}/theirs"},
    "refreshed": {"urls": f"{HOME}/theirs/*.tar"},
    "streamed": {"urls": f"{HOME}/theirs", "index": False},
}


def sample(n):
    size = [(60, 40), (40, 56), (48, 48)][n % 3]
    return {"__key__": f"s{n}", "png": ruler(*size), "json": {"tokens": 3 + n * 7 % 11}}


def write_heavy(pool, folder):
    """Three shards of about 4 MiB. Listed over and over, they pass 256 MiB."""
    # A state names the shards' bytes, and Pillow's versions compress differently.
    pictures = {stored["__key__"]: stored["png"] for stored in wdsload.open(pool)}
    with wdsload.ShardWriter(folder, max_count=41) as writer:
        for n in range(113):
            writer.write(sample(n) | {"png": pictures[f"s{n % 3}"], "bin": bytes(100_000)})
    return sorted(map(str, folder.glob("*.tar"))) * 30


def _with_draw(sample):
    return sample | {"draw": random.randrange(10**6)}


def _first(samples):
    return samples[0]


def _augmented(data):
    return data.decode(image="png").transform("image", CROP).map(_with_draw)


def jobs(pool, heavy):
    """Each job is a list of pipelines. A run takes each in turn, from the state of the last."""

    def small():
        return _augmented(wdsload.open(pool))

    def large():
        return _augmented(wdsload.open(heavy))

    def packs(data):
        return data.pack_sequences("json.tokens", 24, _first)

    def blend(large_share, small_share, *, prepare=lambda data: data):
        sources = {"large": prepare(large()), "small": prepare(small())}
        return wdsload.blend(sources, {"large": large_share, "small": small_share}, seed=5)

    def batches(data, *sizes):
        return [data.batch(global_size=size) for size in sizes]

    def buckets(data, *sizes, **options):
        return [data.bucket("width", global_size=size, **options) for size in sizes]

    return {
        "permuted": lambda: batches(large().shuffle(seed=1), 4),
        "permuted, resized": lambda: batches(large().shuffle(seed=1), 4, 10, 6),
        "shared buckets": lambda: buckets(large().shuffle(seed=2), 4),
        "shared buckets, resized": lambda: buckets(large().shuffle(seed=2), 4, 6),
        "packs": lambda: batches(packs(small()).shuffle(seed=3), 4),
        "packs in runs": lambda: batches(packs(large()).shuffle(seed=3), 4, 6),
        "balanced": lambda: batches(small().balance("cls", size=12).shuffle(seed=4), 4),
        "split by key": lambda: batches(small().split(by="key", a=0.7, b=0.3)["a"].shuffle(), 4),
        "stratified": lambda: batches(small().split(stratify="cls", a=0.5, b=0.5)["b"], 4),
        "rare part": lambda: batches(wdsload.mix([large(), small()], [99, 1]).shuffle(seed=6), 4),
        "thinned": lambda: batches(wdsload.mix([large(), small()], [9, 1], size=900).shuffle(), 4),
        "blend": lambda: batches(blend(0.7, 0.3), 6),
        "blend, changed": lambda: batches(blend(0.7, 0.3), 6) + batches(blend(0.4, 0.6), 4),
        "blend, dropped": lambda: [
            *batches(blend(1, 1), 4),
            *batches(blend(1, 0), 4),
            *batches(blend(1, 2), 4),
        ],
        "blend of packs": lambda: batches(blend(2, 1, prepare=packs), 4),
        "blend of buckets": lambda: buckets(blend(3, 1), 4),
        "blend of buckets, changed": lambda: buckets(blend(3, 1), 4) + buckets(blend(1, 1), 4),
        "blend of whole buckets": lambda: buckets(blend(1, 1), 4, drop_last=True),
    }


def _rows(batch):
    """Key, validity, the places that the crop's corners show, and the Python stage's number."""
    for row, key in enumerate(batch.get("__keys__", batch["__key__"])):
        corners = (batch["image"][row, :2, [0, -1], [0, -1]].T // 4).flatten().tolist()
        yield f"{key} {batch['__valid__'][row]:d} {corners} {batch['draw'][row]:d}"


def load(batches):
    return batches.load(workers=0, rank=1, world_size=2)


def next_steps(loader):
    return [" | ".join(_rows(batch)) for batch in loader.steps(loader.step + STEPS_PINNED)]


def open_list(name, options):
    return wdsload.open(**LISTS[name], index_dir=f"{HOME}/lists", storage_options=options)


def open_selection(name, options):
    return wdsload.open(f"{HOME}/selections/{name}", storage_options=options)


def keys_after(data, state):
    with data.shuffle(seed=9).batch(3).load(workers=0) as loader:
        loader.load_state_dict(state)
        return [key for batch in loader for key in batch["__key__"]]
