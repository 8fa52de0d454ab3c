"""The loader's promises through a real S3 server, with faults injected in front of it."""

import itertools
import json
import random
import shutil
import tarfile
import threading
import time
import tracemalloc
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xxhash
from torchvision.transforms import v2

import wdsload
from tests.support.budgets import collector_off
from tests.support.images import encode, picture
from tests.support.proxy import FAULTS, FaultProxy
from wdsload.errors import OutageError
from wdsload.read import room
from wdsload.storage import Store

MIB = 2**20
FEW_SAMPLES = 40_000  # a look-ahead so short that a shard is read in many requests


class Packed(NamedTuple):
    folder: object
    url: str

    @property
    def nbytes(self):
        return sum(path.stat().st_size for path in self.folder.glob("*.tar"))

    def members(self, shard):
        with tarfile.open(self.folder / shard) as tar:
            return tar.getmembers()


def pack(s3, folder, count, size, per_shard):
    draw = random.Random(0)
    with wdsload.ShardWriter(folder, max_count=per_shard) as writer:
        for number in range(count):
            payload = draw.randbytes(draw.randrange(size * 3 // 4, size * 5 // 4))
            writer.write({"__key__": f"k{number:05}", "bin": payload, "cls": number})
    return Packed(folder, s3.upload(folder))


@pytest.fixture(scope="module")
def small(s3, tmp_path_factory):
    return pack(s3, tmp_path_factory.mktemp("small"), 400, 2000, 100)


@pytest.fixture(scope="module")
def large(s3, tmp_path_factory):
    """Past the 256 MiB up to which a dataset is fetched whole."""
    packed = pack(s3, tmp_path_factory.mktemp("large"), 7200, 40_000, 900)
    yield packed
    shutil.rmtree(packed.folder)


@pytest.fixture
def copy(s3, small):
    """`small` at a URL of its own, to damage."""
    return small._replace(url=s3.upload(small.folder))


@pytest.fixture
def counting(proxy):
    """The proxy, for tests that count: a busy machine must not look like a stall."""
    proxy.options["stall_timeout"] = 60
    return proxy


def digested(url, options=None, **arguments):
    data = wdsload.open(url, storage_options=options, **arguments).decode(data="bin", label="cls")
    return data.transform("data", xxhash.xxh32_intdigest, threads=True)


def plain(batches):
    return [
        {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}
        for batch in batches
    ]


def in_runs(pipeline, **arguments):
    return pipeline.shuffle(seed=1, run=5).batch(4).load(workers=2, **arguments)


def test_a_mosaic_fetches_little_more_than_it_uses_in_long_requests(large, counting):
    data = digested(large.url, counting.options).shuffle().together(4, merge=lambda samples: {})
    ranks = [data.batch(8).load(workers=0, rank=rank, world_size=2) for rank in range(2)]
    keys = {key for loader in ranks for batch in loader for row in batch["__keys__"] for key in row}
    assert len(keys) == 7200 and len(counting.log) < 7200 / 10
    assert sum(request.bytes for request in counting.log) < 1.1 * 7200 * 40_000


def test_batches_are_the_same_wherever_the_data_is_stored(s3, tmp_path):
    folders = [(tmp_path, None), (s3.url(), s3.options), (f"memory:/{tmp_path}", None)]
    for folder, options in folders:
        with wdsload.ShardWriter(folder, max_count=16, storage_options=options) as writer:
            for number in range(50):
                image = encode(picture(48, 40, "RGB", number), "JPEG")
                writer.write({"__key__": str(number), "jpg": image, "cls": number})
    augment = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToImage()])

    def epoch(url, options):
        data = wdsload.open(url, storage_options=options).shuffle(seed=3)
        data = data.decode(image="jpg", label="cls").transform("image", augment)
        return plain(data.batch(8).load(workers=2))

    first, *others = [epoch(*place) for place in [*folders, (s3.http_url(folders[1][0]), None)]]
    assert sorted(label for batch in first for label in batch["label"]) == list(range(50))
    assert others == [first] * 3


def test_a_state_saved_on_s3_holds_no_secret_and_resumes_on_disk(s3, small):
    loader = in_runs(digested(small.url, s3.options))
    head = plain(itertools.islice(loader, 30))
    state = json.dumps(loader.state_dict())
    shown = f"{state} {loader!r} {loader.explain()}"
    assert s3.options["secret"] not in shown and s3.options["key"] not in shown
    on_disk = in_runs(digested(small.folder))
    on_disk.load_state_dict(json.loads(state))
    assert head + plain(on_disk) == plain(in_runs(digested(small.folder)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_tenth_of_requests_failing_changes_no_batch(s3, small, scheme, seed):
    upstream = s3.endpoint if scheme == "s3" else s3.http_endpoint
    with FaultProxy(upstream, seed=seed, rate=0.1) as proxy:
        url = small.url if scheme == "s3" else s3.http_url(small.url, proxy.endpoint)
        options = s3.options | {"endpoint_url": proxy.endpoint, "stall_timeout": 0.2}
        loader = in_runs(digested(url, options), lookahead=FEW_SAMPLES)
        assert plain(loader) == plain(in_runs(digested(small.folder)))
    assert proxy.totals()["faults"] > 5
    assert loader.stats()["retries"] > 0


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("run", [1, 5])
def test_bytes_garbled_on_the_way_are_fetched_again(proxy, small, tmp_path, on_error, run):
    def epoch(url, options=None, **arguments):
        data = digested(url, options, on_error=on_error, **arguments)
        return plain(data.shuffle(run=run).batch(4).load(workers=2))

    proxy.only, proxy.rate, proxy.faults = r"\.tar$", 0.1, ("garbled",)
    proxy.script("garbled", "garbled")
    assert epoch(small.url, proxy.options, cache_dir=tmp_path) == epoch(small.folder)


def test_foreign_tars_are_indexed_and_read_through_faults(s3, proxy, small, tmp_path):
    for shard in small.folder.glob("*.tar"):
        shutil.copy(shard, tmp_path)
    url = s3.upload(tmp_path)
    proxy.only = r"\.tar$"
    proxy.script(*FAULTS)
    assert plain(in_runs(digested(url, proxy.options))) == plain(in_runs(digested(small.folder)))


def test_a_server_that_ignores_range_sends_each_shard_once(counting, small):
    counting.ignore_range = True
    loader = in_runs(digested(small.url, counting.options), lookahead=FEW_SAMPLES)
    assert plain(loader) == plain(in_runs(digested(small.folder)))
    assert len(counting.reads()) == 4


def test_an_outage_of_30_seconds_is_survived_with_the_default_settings(s3, proxy, small):
    options = s3.options | {"endpoint_url": proxy.endpoint}
    batches = iter(in_runs(digested(small.url, options), lookahead=FEW_SAMPLES))
    head = plain(itertools.islice(batches, 3))
    proxy.outage(30)
    assert head + plain(batches) == plain(in_runs(digested(small.folder)))
    assert proxy.totals()["faults"]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_lasting_outage_raises_and_the_state_resumes(proxy, small, on_error):
    data = digested(small.url, proxy.options | {"deadline": 1}, on_error=on_error)
    loader, seen = in_runs(data, lookahead=FEW_SAMPLES), []
    with pytest.raises(OutageError, match="deadline of 1 s"):
        for batch in loader:
            seen.append(batch)
            proxy.outage(fault="503")
    assert loader.stats()["bad_samples"] == 0
    proxy.outage(0)
    resumed = in_runs(digested(small.url, proxy.options))
    resumed.load_state_dict(loader.state_dict())
    assert plain(seen) + plain(resumed) == plain(in_runs(digested(small.folder)))


@pytest.mark.parametrize("fault", ["silent", "stall", "trickle", "503"])
@pytest.mark.timeout(60)
def test_leaving_during_a_fault_waits_for_nothing_and_leaves_no_thread(proxy, small, fault):
    before = set(threading.enumerate())
    patient = proxy.options | {"deadline": 900, "stall_timeout": 900}
    proxy.only = r"000001\.tar$"
    proxy.outage(fault=fault)
    for _ in digested(small.url, patient).batch(4).load(workers=2):
        while not proxy.totals()["faults"]:
            time.sleep(0.01)
        break
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"proxy"}


def test_requests_that_the_budget_makes_short_get_more_connections(s3, small):
    data = digested(small.url, s3.options).shuffle(run=2).batch(100)
    before = set(threading.enumerate())
    for _ in data.load(workers=2, lookahead=FEW_SAMPLES):
        started = set(threading.enumerate()) - before
        assert 32 < sum(each.name == "wdsload-fetch" for each in started) <= 64
        break


@pytest.fixture
def rooms(monkeypatch):
    """The look-ahead memory that is alive, with the cycle collector off."""
    alive, make = weakref.WeakValueDictionary(), room.Room.__init__

    def note(made, size):
        make(made, size)
        alive[object()] = made.memory.obj

    monkeypatch.setattr(room.Room, "__init__", note)
    with collector_off():
        yield alive


def test_each_break_frees_the_look_ahead_at_once(proxy, small, rooms):
    proxy.only, proxy.rate, proxy.faults = r"\.tar$", 0.1, ("reset", "cut", "503")
    loader = in_runs(digested(small.url, proxy.options), lookahead=FEW_SAMPLES)
    for epoch in range(20):
        loader.set_epoch(epoch)
        for _ in loader:
            assert len(rooms) == 1
            break
        assert not rooms


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_that_is_kept_does_not_keep_the_look_ahead(proxy, small, rooms, workers):
    loader = digested(small.url, proxy.options | {"deadline": 1}).batch(4).load(workers=workers)
    proxy.only = r"\.tar$"
    proxy.outage(fault="reset")
    with pytest.raises(OutageError) as caught:
        plain(loader)
    assert caught.value and not rooms


def test_a_look_ahead_that_the_system_refuses_is_an_error_and_no_hang(s3, small, monkeypatch):
    def refuse(size):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(room, "new_bytes", refuse)
    with pytest.raises(wdsload.UsageError, match="smaller lookahead"):
        plain(digested(small.url, s3.options).batch(4).load(workers=2, timeout=20))


def damaged(packed, how):
    """The last shard's bytes with damage from sample k00350 on."""
    data = bytearray((packed.folder / "train-000003.tar").read_bytes())
    member = next(m for m in packed.members("train-000003.tar") if m.name == "k00350.bin")
    if how == "flipped":
        data[member.offset_data + 7] ^= 1
    elif how == "replaced":
        data[member.offset_data :] = data[member.offset_data :][::-1]
    else:
        del data[member.offset if how == "cut at a header" else member.offset_data + 7 :]
    return data


DAMAGE = ["flipped", "replaced", "cut in data", "cut at a header"]


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_shard_raises_naming_shard_and_key(s3, copy, how):
    Store(s3.options).write(f"{copy.url}/train-000003.tar", damaged(copy, how))
    key = "k00350" if how in ("flipped", "replaced") else r"k003\d\d"
    with pytest.raises(wdsload.DataError, match=rf"train-000003\.tar, sample '{key}'"):
        plain(digested(copy.url, s3.options).batch(4).load(workers=2))


@pytest.mark.parametrize("how", [*DAMAGE, "removed"])
def test_a_shard_changed_while_it_is_read_raises_naming_shard_and_key(s3, copy, how):
    batches = iter(digested(copy.url, s3.options).batch(4).load(workers=0, lookahead=FEW_SAMPLES))
    while "k00300" not in next(batches)["__key__"]:
        pass
    if how == "removed":
        Store(s3.options).remove(f"{copy.url}/train-000003.tar")
    else:
        Store(s3.options).write(f"{copy.url}/train-000003.tar", damaged(copy, how))
    with pytest.raises(wdsload.DataError, match=r"train-000003\.tar, sample 'k003\d\d'"):
        plain(batches)


@pytest.mark.parametrize("how", DAMAGE)
def test_skipping_keeps_the_steps_and_every_intact_sample(s3, copy, how):
    Store(s3.options).write(f"{copy.url}/train-000003.tar", damaged(copy, how))
    data = digested(copy.url, s3.options, on_error="skip").shuffle(run=5).batch(global_size=8)
    loaders = [data.load(workers=2, rank=rank, world_size=2) for rank in range(2)]
    ranks = [plain(loader) for loader in loaders]
    assert [len(batches) for batches in ranks] == [50, 50]
    valid = [
        label
        for batch in itertools.chain(*ranks)
        for label, is_valid in zip(batch["label"], batch["__valid__"], strict=True)
        if is_valid
    ]
    lost = {350} if how == "flipped" else set(range(350, 400))
    assert sorted(valid) == sorted(set(range(400)) - lost)
    assert sum(loader.stats()["bad_samples"] for loader in loaders) == len(lost)


def test_skipping_raises_past_its_share(s3, copy):
    Store(s3.options).write(f"{copy.url}/train-000003.tar", damaged(copy, "cut in data"))
    with pytest.raises(wdsload.DataError, match="max_bad_share"):
        plain(in_runs(digested(copy.url, s3.options, on_error="skip", max_bad_share=0.05)))


def test_a_repaired_shard_is_not_hidden_by_the_cache(s3, copy, tmp_path):
    store, url = Store(s3.options), f"{copy.url}/train-000003.tar"
    store.write(url, damaged(copy, "cut in data"))
    with pytest.raises(wdsload.DataError):
        plain(in_runs(digested(copy.url, s3.options, cache_dir=tmp_path)))
    store.write(url, (copy.folder / "train-000003.tar").read_bytes())
    repaired = digested(copy.url, s3.options, cache_dir=tmp_path)
    assert plain(in_runs(repaired)) == plain(in_runs(digested(copy.folder)))


@pytest.mark.parametrize(("world", "size"), [(1, 32), (4, 64)])
def test_an_epoch_fetches_each_byte_once_in_long_requests(counting, large, world, size):
    labels = []
    for rank in range(world):
        data = digested(large.url, counting.options).shuffle().batch(global_size=size)
        for batch in data.load(workers=2, rank=rank, world_size=world):
            labels += batch["label"][batch["__valid__"]].tolist()
    assert sorted(labels) == list(range(7200))
    totals = counting.totals()
    assert totals["bytes"] <= 1.05 * large.nbytes
    assert totals["bytes"] / totals["requests"] >= MIB


@pytest.mark.parametrize(("steps", "new_size"), [(1, 32), (100, 32), (1, 16), (100, 48)])
def test_resuming_fetches_nothing_that_was_consumed(counting, large, steps, new_size):
    first = digested(large.folder).shuffle(run=50).batch(32).load(workers=0)
    consumed = {key for batch in itertools.islice(first, steps) for key in batch["__key__"]}
    resumed = digested(large.url, counting.options).shuffle().batch(new_size).load(workers=2)
    resumed.load_state_dict(first.state_dict())
    assert sum(len(batch["__key__"]) for batch in resumed) == 7200 - len(consumed)
    for shard in large.folder.glob("*.tar"):
        spans = np.array([request.range for request in counting.reads(shard.name)]).reshape(-1, 2)
        for member in large.members(shard.name):
            if member.name.partition(".")[0] in consumed:
                assert not (
                    (spans[:, 0] <= member.offset_data) & (member.offset_data < spans[:, 1])
                ).any()


def test_resuming_permuted_runs_fetches_again_only_those_under_way(counting, large):
    first = digested(large.folder).shuffle().batch(32).load(workers=0)
    list(first.steps(150))
    resumed = digested(large.url, counting.options).shuffle().batch(32).load(workers=2)
    resumed.load_state_dict(first.state_dict())
    assert len(list(resumed)) == 75
    totals = resumed.stats()
    assert totals["bytes"] <= large.nbytes / 3 + 32 * 2 * MIB
    assert totals["bytes"] / totals["requests"] >= MIB / 2


def test_memory_obeys_the_look_ahead_though_a_batch_is_far_larger(s3, tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        for number in range(32):
            writer.write(
                {"__key__": str(number), "bin": bytes([number]) * 5_000_000, "cls": number}
            )
    data = digested(s3.upload(tmp_path), s3.options).repeat(8).shuffle(run=2).batch(128)
    tracemalloc.start()
    try:
        sizes = [len(batch["label"]) for batch in data.load(workers=2, lookahead="32MB")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [128, 128]  # 640 MB each
    assert peak < 32e6 + 2 * 40e6  # and each worker's two samples, in up to four copies


def test_with_a_cache_the_second_epoch_fetches_nothing(counting, large, tmp_path):
    def epoch(number):
        labels = []
        for rank in range(2):
            data = digested(large.url, counting.options, cache_dir=tmp_path).shuffle().batch(16)
            loader = data.load(workers=2, rank=rank, world_size=2)
            loader.set_epoch(number)
            labels += [label for batch in plain(loader) for label in batch["label"]]
        assert sorted(labels) == list(range(7200))

    epoch(0)
    assert counting.totals()["bytes"] <= 1.05 * large.nbytes
    counting.log.clear()
    epoch(1)
    assert {request.path.rpartition("/")[2] for request in counting.log} == {"shardindex.json"}
    shutil.rmtree(tmp_path)


def test_a_cache_that_is_too_small_or_deleted_changes_no_batch(s3, small, tmp_path):
    cache = tmp_path / "cache"
    data = digested(small.url, s3.options, cache_dir=cache, cache_size="200kB")
    seen = []
    for step, batch in enumerate(in_runs(data, lookahead=FEW_SAMPLES)):
        seen.append(batch)
        if step in (10, 11, 40):
            shutil.rmtree(cache, ignore_errors=True)
    assert plain(seen) == plain(in_runs(digested(small.folder)))
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) <= 200_000
