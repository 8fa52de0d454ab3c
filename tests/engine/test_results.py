"""Large results reach the user in the memory that a worker wrote, and stay as they are."""

import contextlib
import itertools
import multiprocessing
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import ToTensor

import wdsload
from tests.support import datasets
from tests.support.images import picture
from tests.support.promises import check_promises
from tests.support.resources import descriptors
from wdsload.engine import blocks
from wdsload.engine.mailbox import Mailbox

pytestmark = pytest.mark.skipif(not blocks.CAN_SHARE, reason="needs Linux")
SIZE = 2**14  # of float32, so 16 pages


def filled(n, size=SIZE):
    return torch.arange(size, dtype=torch.float32).add_(n)


def joined(samples):
    return {"x": torch.cat([each["x"] for each in samples])}


def unequal(n):
    return filled(n, SIZE + n % 4 * 5000)


def transformed(fn, size=8, **options):
    return lambda data: data.transform("x", fn).batch(size, **options)


def packed(**options):
    return lambda data: data.transform("x", unequal).pack_sequences("cls", 90, **options).batch(2)


PIPELINES = {
    "stacked": transformed(filled),
    "stacked by several workers": transformed(filled, 48),
    "lists": transformed(lambda n: [filled(n), filled(-n).view(128, -1).T, n]),
    "arrays": transformed(lambda n: (filled(n).numpy(), np.arange(0))),
    "dicts": transformed(lambda n: {"a": unequal(n), "b": [filled(n).bfloat16()]}),
    "torchvision's": transformed(lambda n: [tv_tensors.Mask(filled(n).view(128, -1))]),
    "collate": transformed(unequal, collate=joined),
    "torch's collate": transformed(
        lambda n: [filled(n), filled(n).numpy()], collate=default_collate
    ),
    "buckets": lambda data: data.transform("x", lambda n: filled(n, SIZE * (1 + n % 2))).bucket(
        lambda m: m.index % 2, 48
    ),
    "packs": packed(),
    "merged packs": packed(merge=lambda samples: {"x": joined(samples)["x"][-SIZE:]}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 48)
    return wdsload.open(folder).decode(x="cls")


def assert_same(found, expected):
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        assert torch.equal(ours, theirs) if torch.is_tensor(ours) else np.array_equal(ours, theirs)


def shared_sizes():
    """The memory that each of the loader's files takes, by its inode."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            if "memfd:wdsload" in os.readlink(link):
                status = link.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sizes


def shared_bytes(batch):
    """The memory that the file behind the batch's first tensor takes."""
    address = next(filter(torch.is_tensor, tree_leaves(batch["x"]))).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *_ = line.split()
        if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
            return shared_sizes()[int(inode)]


@pytest.mark.parametrize("name", PIPELINES)
def test_results_are_the_same_and_the_loader_copies_none(data, name, monkeypatch):
    pipeline, copied, view = PIPELINES[name](data.repeat(8)), [], Mailbox.view
    expected = list(pipeline.load(workers=0))
    with pipeline.load(workers=2) as loader:
        kept = list(loader)
        monkeypatch.setattr(Mailbox, "view", lambda s, at, n: copied.append(n) or view(s, at, n))
        for found, batch in zip(loader, expected, strict=True):
            assert_same(found, batch)
    assert 0 < max(copied) < 2 * SIZE
    assert_same(kept, expected)


def test_a_step_whose_shape_changes_between_epochs_is_right(data):
    sizes = [SIZE]
    with (
        data.repeat(4)
        .transform("x", lambda n: filled(n, *sizes))
        .batch(48)
        .load(workers=2) as loader
    ):
        for sizes[0] in SIZE, 3 * SIZE, 5:
            for batch in loader:
                numbers = [datasets.keys(48).index(key) for key in batch["__key__"]]
                assert torch.equal(batch["x"], torch.stack([filled(n, *sizes) for n in numbers]))


def test_a_worker_takes_no_fresh_pages_and_memory_stays_bounded(data):
    def views(n):
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return [filled(n, 4 * SIZE), filled(n, 4 * SIZE), faults]

    others = shared_sizes()
    with data.repeat(50).transform("x", views).batch(16).load(workers=1) as loader:
        kept, faults = [], []
        for batch in loader:
            kept.append(batch["x"][5][1])  # which must not keep the rest of its batch
            faults.append(batch["x"][0][2])
        own = [size for inode, size in shared_sizes().items() if inode not in others]
        assert sum(own) - shared_bytes(batch) < 2 * 5 * 2**20  # two mailboxes
        assert shared_bytes(batch) < (len(kept) + 2 * 8 * 32) * 16 * SIZE
    assert np.median(np.diff(faults[50::10])) < 160 * 128 / 10  # of 160 samples' pages


def test_memory_goes_back_when_the_user_lets_go_of_an_epoch(data):
    with data.repeat(40).transform("x", lambda n: [filled(n)]).batch(8).load(workers=1) as loader:
        batches = list(loader)
        full = shared_bytes(batches[0])
        del batches[1:]
        assert shared_bytes(batches[0]) < full / 4
        assert torch.equal(batches[0]["x"][0][0], filled(0))


def test_kept_batches_hold_no_descriptor_after_close(data):
    before = descriptors()
    with data.repeat(8).transform("x", filled).batch(8).load(workers=1) as loader:
        last = list(loader)[-1]
    assert not descriptors() - before
    assert torch.equal(last["x"][-1], filled(47))


def test_a_forked_process_keeps_its_batch_when_the_parent_lets_go(data):
    context = multiprocessing.get_context("fork")
    may_look = context.Event()

    def look(held, total):
        may_look.wait(60)
        os._exit(int(held[0]["x"].numpy().sum() != total))

    with (
        data.repeat(20)
        .transform("x", lambda n: torch.rand(SIZE))
        .batch(8)
        .load(workers=1) as loader
    ):
        for step, batch in enumerate(loader):
            if step == 40:
                held = [batch]
                child = context.Process(target=look, args=(held, batch["x"].numpy().sum()))
                child.start()
                held.clear()
        del batch
    may_look.set()
    child.join()
    assert child.exitcode == 0


def test_blocks_that_a_fork_has_seen_wait_at_no_cost_and_return_when_it_ends(data, monkeypatch):
    settled, settle = [], blocks.Blocks._settle
    monkeypatch.setattr(blocks.Blocks, "_settle", lambda *a: settled.append(1) or settle(*a))
    with data.repeat(20).transform("x", lambda n: [filled(n)]).batch(8).load(workers=1) as loader:
        kept = list(loader)
        full = shared_bytes(kept[-1])
        for _ in loader:  # its worker was forked while they were kept
            kept.clear()
        assert len(settled) < 4 * 960
        assert shared_bytes(list(itertools.islice(loader, 2))[1]) < full / 2


@pytest.mark.parametrize("place", ["collate", "map"])
def test_code_in_a_worker_may_keep_what_it_gets(tmp_path, place):
    with wdsload.ShardWriter(tmp_path) as writer:
        for n in range(96):
            writer.write({"__key__": f"k{n}", "jpg": picture(64, 64, seed=n)})
    kept = []

    def keep(given):
        image = (given[0] if place == "collate" else given)["x"]
        kept.append((image, image.clone()))
        return {"x": image, "is_intact": all(torch.equal(*pair) for pair in kept)}

    images = wdsload.open(tmp_path).decode(x="jpg").transform("x", ToTensor())
    batches = images.batch(4, collate=keep) if place == "collate" else images.batch(4).map(keep)
    assert all(batch["is_intact"] for batch in batches.load(workers=1))


def test_bad_samples_leave_the_others_rows_right(tmp_path):
    def picky(n):
        if n == 40:
            raise wdsload.DataError("no good")
        return filled(n)

    folder = datasets.write_numbers(tmp_path, 192)
    pipeline = wdsload.open(folder, on_error="skip").decode(x="cls").transform("x", picky).batch(48)
    with pipeline.load(workers=2) as loader:
        for _ in range(2):
            loader.set_epoch(0)
            assert_same(list(loader), list(pipeline.load(workers=0)))


def test_torchs_collate_gives_what_it_gives_alone(data):
    def mixed(n):
        return {"a": filled(n), "b": [filled(n).to(torch.int64 if n % 2 else torch.half)], "c": "c"}

    samples = data.transform("x", mixed)
    expected = default_collate([mixed(n) for n in range(4)])
    assert_same(samples.batch(4, collate=default_collate)[0]["x"], expected)


def test_the_promises_hold(data):
    noisy = data.shuffle(seed=1).transform("x", lambda n: torch.rand(SIZE))
    check_promises(lambda size: noisy.batch(global_size=size))
