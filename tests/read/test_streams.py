"""`open(..., index=False)`."""

import contextlib
import gc
import gzip
import json
import logging
import pickle
import queue
import random
import shutil
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

import wdsload
from tests.support.budgets import collector_off
from tests.support.images import encode, picture
from tests.support.promises import keys_of, loaders, run_job
from tests.support.shards import numbered, write_packed, write_tar, write_tars
from wdsload.format.tar.unpacking import PlainTar
from wdsload.read.stream import portions
from wdsload.read.stream import shards as feeds
from wdsload.read.stream import steps as stream_steps

COUNTS = [13, 1, 0, 22, 7, 18]
TOTAL = sum(COUNTS)
KEYS = [key for key, _ in numbered(TOTAL)]
AUGMENT = v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.ToImage()])


def streamed(urls, **options):
    return wdsload.open(urls, index=False, **options)


def write_sizes(folder, counts):
    sizes = {f"part-{number:03d}.tar": count for number, count in enumerate(counts)}
    (folder / "sizes.json").write_text(json.dumps(sizes))


def with_noise(sample):
    return sample | {"noise": random.random()}


def warnings(caplog):
    return "\n".join(r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)


@pytest.fixture
def bare(tmp_path):
    write_tars(tmp_path / "bare", COUNTS)
    return tmp_path / "bare"


@pytest.fixture
def counted(tmp_path):
    write_tars(tmp_path / "counted", COUNTS)
    write_sizes(tmp_path / "counted", COUNTS)
    return tmp_path / "counted"


@pytest.fixture
def photos(tmp_path):
    samples = []
    for number in range(30):
        field, kind = ("png", "PNG") if number % 3 else ("jpg", "JPEG")
        image = encode(picture(20 + number, 24, "RGB", number), kind)
        samples.append((f"p{number:02d}", {field: image, "cls": b"%d" % number}))
    write_packed(tmp_path / "photos", samples, max_count=8)
    return tmp_path / "photos"


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    children, threads = set(psutil.Process().children(recursive=True)), set(threading.enumerate())
    yield
    assert "wdsload-stream" not in {each.name for each in set(threading.enumerate()) - threads}
    for child in set(psutil.Process().children(recursive=True)) - children:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert child.status() == psutil.STATUS_ZOMBIE


@settings(derandomize=True, max_examples=200, deadline=None)
@given(counts=st.lists(st.integers(0, 12), min_size=1, max_size=8), world=st.integers(1, 9))
def test_portions_hold_each_sample_once(counts, world):
    order = portions.shard_order(len(counts), 5)
    everything = [(shard, at) for shard, count in enumerate(counts) for at in range(count)]

    def held(own):
        return [(p.shard, at) for p in own for at in range(counts[p.shard]) if p.holds(at)]

    exact = [list(portions.counted_portions(order, counts, r, world)) for r in range(world)]
    rough = [list(portions.uncounted_portions(order, r, world)) for r in range(world)]
    for ranks in exact, rough:
        assert sorted(sample for own in ranks for sample in held(own)) == everything
    lengths = [len(held(own)) for own in exact]
    assert max(lengths) - min(lengths) <= 1
    checked = [p.shard for own in exact for p in own if p.stop == counts[p.shard]]
    assert sorted(checked) == list(range(len(counts)))


def test_unshuffled_samples_are_those_of_the_index(bare):
    assert list(streamed(bare)) == list(wdsload.open(bare))
    assert list(streamed(bare).decode()) == list(wdsload.open(bare).decode())


def test_open_reads_no_shard_and_a_huge_set_starts_with_a_few(tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "real.tar", numbered(2000))
    opened, stream_samples = [], feeds.stream_samples

    def every_name_is_that_shard(store, url, **options):
        opened.append(url)
        return stream_samples(store, str(shard), **options)

    monkeypatch.setattr(feeds, "stream_samples", every_name_is_that_shard)
    pipeline = streamed(f"{tmp_path}/x-{{00000..19999}}.tar", count=4 * 10**7).shuffle().batch(8)
    with pipeline.load(workers=0, rank=3, world_size=8) as loader:
        assert not opened
        assert len(loader) == 4 * 10**7 // 64
        assert len(next(iter(loader))["__key__"]) == 8
    assert len(opened) == stream_steps.LANES + feeds.OPENED_AHEAD


@pytest.mark.parametrize("world", [1, 2, 4, 9, 70])
@pytest.mark.parametrize("shuffled", [False, True])
def test_with_shard_counts_every_sample_comes_once_in_equal_steps(counted, world, shuffled, caplog):
    pipeline = streamed(counted).shuffle(3) if shuffled else streamed(counted)
    ranks = loaders(pipeline.batch(4), world)
    steps, state = run_job(ranks)
    assert sorted(keys_of(steps)) == KEYS
    assert {len(loader) for loader in ranks} == {len(steps)} == {-(-TOTAL // (4 * world))}
    assert state["finished"]
    assert not warnings(caplog)


@pytest.mark.parametrize("source", ["counted", "bare"])
def test_drop_last_gives_only_full_batches(request, source, caplog):
    pipeline = streamed(request.getfixturevalue(source), count=TOTAL).batch(8, drop_last=True)
    assert [len(step) for step in run_job(loaders(pipeline, 1))[0]] == [8] * 7
    assert len(pipeline) == len(list(pipeline)) == 7
    assert not warnings(caplog)


@pytest.mark.parametrize(("shuffled", "count"), [(False, TOTAL - 1), (True, TOTAL - 9)])
def test_a_cut_that_is_large_or_always_the_same_raises(bare, shuffled, count):
    pipeline = streamed(bare, count=count)
    with pytest.raises(wdsload.DataError, match=r"would be lost.*`wdsload index`.*skip"):
        list((pipeline.shuffle() if shuffled else pipeline).batch(4).load(workers=0))


def test_a_true_total_does_not_hide_that_uneven_ranks_lose_samples(bare):
    with pytest.raises(wdsload.DataError, match=r"Rank 1 of 2.* 16 samples.*differ in length"):
        run_job(loaders(streamed(bare, count=TOTAL).batch(4), 2))


def test_a_shuffle_may_cut_a_few_other_samples_each_epoch(bare, caplog):
    loader = streamed(bare, count=TOTAL - 2).shuffle().batch(4).load(workers=0)
    assert sorted({key for _ in range(3) for batch in loader for key in batch["__key__"]}) == KEYS
    assert "is cut: 2 samples" in warnings(caplog)


def test_a_stream_that_ends_before_its_first_batch_raises(bare):
    with pytest.raises(wdsload.UsageError, match=r"61 samples, which give no batch.*drop_last"):
        list(streamed(bare).batch(TOTAL + 1, drop_last=True).load(workers=0))


def test_with_skip_uneven_ranks_are_padded_or_cut_and_say_so(bare, caplog):
    ranks = loaders(streamed(bare, count=TOTAL, on_error="skip").batch(4), 2)
    steps, _ = run_job(ranks)
    assert len(steps) == len(ranks[0]) == 8
    assert sorted(keys_of(steps)) == KEYS[: 14 + 31]
    assert "ran out after 14 of its 31 samples" in warnings(caplog)
    assert "is cut: 16 samples" in warnings(caplog)


def test_with_a_total_ranks_share_fewer_shards_exactly(tmp_path, caplog):
    samples = write_tars(tmp_path, [41])
    steps, _ = run_job(loaders(streamed(tmp_path, count=41).shuffle().batch(3), 4))
    assert sorted(keys_of(steps)) == [key for key, _ in samples]
    assert not warnings(caplog)


@pytest.mark.parametrize("count", [1, TOTAL - 1, TOTAL + 1, 5 * TOTAL])
@pytest.mark.parametrize("world", [1, 3])
def test_a_wrong_total_keeps_the_steps_and_is_logged(bare, count, world, caplog):
    pipeline = streamed(bare, count=count, on_error="skip")
    ranks = loaders(pipeline.shuffle().batch(4), world, workers=1)
    steps, _ = run_job(ranks)
    assert len(steps) == len(ranks[0])
    assert len(set(keys_of(steps))) == len(keys_of(steps))
    assert f"The count of {count} is wrong" in warnings(caplog)


def test_long_padding_is_not_a_few_samples_over_and_over(tmp_path):
    write_tars(tmp_path, [200])
    batches = list(streamed(tmp_path, count=400).batch(200).load(workers=0))
    assert not batches[1]["__valid__"].any()
    assert len(set(batches[1]["__key__"])) == 200


def test_a_count_with_no_samples_at_all_raises(tmp_path):
    write_tars(tmp_path, [0, 0])
    with pytest.raises(wdsload.DataError, match="no samples"):
        list(streamed(tmp_path, count=5).batch(2).load(workers=1))


@pytest.mark.parametrize(("shard", "claimed"), [(3, 21), (3, 25), (5, 17), (5, 19), (1, 0)])
def test_a_stale_shard_count_raises_or_is_evened_out(counted, shard, claimed, caplog):
    counts = [*COUNTS[:shard], claimed, *COUNTS[shard + 1 :]]
    write_sizes(counted, counts)
    found = f"has {COUNTS[shard]} samples, but its manifest or sidecar file says {claimed}"
    with pytest.raises(wdsload.DataError, match=f"part-00{shard}.tar {found}.*wdsload index"):
        run_job(loaders(streamed(counted).batch(4), 1, workers=1))

    ranks = loaders(streamed(counted, on_error="skip").shuffle().batch(4), 3, workers=1)
    steps, _ = run_job(ranks)
    assert len(steps) == len(ranks[0])
    assert len(set(keys_of(steps))) == len(keys_of(steps)) == min(TOTAL, sum(counts))
    assert sum(each.stats()["bad_samples"] for each in ranks) == max(sum(counts) - TOTAL, 0)
    assert found in warnings(caplog)


def test_without_a_count_one_rank_reads_to_the_end(bare):
    pipeline = streamed(bare).shuffle().batch(8)
    loader = pipeline.load(workers=2)
    for unsized in pipeline, loader:
        assert unsized
        with pytest.raises(TypeError, match="count"):
            len(unsized)
    first, second = ([key for batch in list(loader) for key in batch["__key__"]] for _ in "12")
    assert sorted(first) == sorted(second) == KEYS
    assert first != second
    assert loader.epoch == 2
    with pytest.raises(wdsload.UsageError, match=r"count=.*`wdsload index`"):
        pipeline.load(rank=0, world_size=2)


def test_batches_depend_on_neither_workers_nor_timing(photos, monkeypatch):
    def job(workers, seed=1, **options):
        pipeline = streamed(photos).shuffle(seed).decode(image="jpg;png", label="cls")
        pipeline = pipeline.transform("image", AUGMENT).map(with_noise).batch(4)
        ranks = [pipeline.load(workers=workers, rank=r, world_size=2, **options) for r in (0, 1)]
        return run_job(ranks)[0]

    expected, stream_samples = job(0), feeds.stream_samples

    def halting(*arguments, **options):
        for sample in stream_samples(*arguments, **options):
            time.sleep(random.Random().random() / 200)
            yield sample

    assert keys_of(job(0, seed=2)) != keys_of(expected)
    monkeypatch.setattr(feeds, "stream_samples", halting)
    assert job(2) == job(1, lookahead=1) == expected


@pytest.mark.parametrize("device", [None, "cpu"])
def test_images_take_the_same_path_as_with_an_index(photos, device):
    resize = v2.Compose([v2.Resize((8, 8)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def loader(index):
        pipeline = wdsload.open(photos, index=index).decode(image="jpg;png", label="cls")
        return pipeline.transform("image", resize).batch(7).load(workers=2, device=device)

    assert run_job([loader(False)])[0] == run_job([loader(True)])[0]
    paths = [
        [line for line in loader(index).explain().splitlines() if line.startswith(("dec", "work"))]
        for index in (False, True)
    ]
    assert paths[0] == paths[1]


def test_a_field_transformed_under_its_own_name_needs_no_processes(photos):
    text = streamed(photos).decode().transform("png", AUGMENT).batch(2).load(workers=2).explain()
    assert "2 threads" in text


def test_a_manifest_gives_metadata_and_a_tokenizer(tmp_path, bare):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "text": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    write_packed(tmp_path / "packed", numbered(4), metadata={"classes": ["a"]})
    tokenizer.save(str(tmp_path / "packed" / "words.json"))
    pipeline = streamed(tmp_path / "packed")
    assert (pipeline.fields, pipeline.metadata["classes"]) == (("cls", "txt"), ["a"])
    (batch,) = pipeline.decode().tokenize("txt", "words.json").batch(4).load(workers=1)
    assert batch["lengths"].tolist() == [0, 2, 4, 6]
    assert streamed(bare).metadata == {}


@pytest.mark.parametrize(("samples", "nbytes", "most"), [(50, 2**30, 50), (10**6, 30 * 512, 31)])
def test_the_buffer_is_bounded_in_count_and_bytes(monkeypatch, samples, nbytes, most):
    monkeypatch.setattr(stream_steps, "BUFFER_SAMPLES", samples)
    monkeypatch.setattr(stream_steps, "BUFFER_BYTES", nbytes)
    source = (feeds.Streamed("", {}, number, 512) for number in range(1000))
    order = [sample.shard for sample in stream_steps._shuffled(source, 0)]
    assert sorted(order) == list(range(1000))
    assert most // 2 < max(number - place for place, number in enumerate(order)) < most


def test_a_shard_is_read_only_a_bounded_way_ahead(bare, monkeypatch):
    made, waits = [], threading.Semaphore(0)

    def endless(*arguments, **options):
        while len(made) < 1000:
            made.append(len(made))
            yield str(made[-1]), {"bin": bytes(1000)}
        raise AssertionError("nothing held the reading back")

    class Watched(queue.SimpleQueue):
        def get(self):
            if threading.current_thread().name == "wdsload-stream" and self.empty():
                waits.release()
            return super().get()

    monkeypatch.setattr(feeds, "stream_samples", endless)
    monkeypatch.setattr(feeds, "queue", SimpleNamespace(SimpleQueue=Watched))
    with streamed(min(bare.iterdir())).batch(2).load(workers=0, lookahead=60_000) as loader:
        batches = iter(loader)
        next(batches)
        assert waits.acquire(timeout=60), "the reading thread never waited"
        assert 2 < len(made) < 60


def test_a_shuffled_batch_mixes_shards(tmp_path):
    write_tars(tmp_path, [100] * 12)
    batch = next(iter(streamed(tmp_path).shuffle().batch(64)))
    assert len({int(key[1:]) // 100 for key in batch["__key__"]}) >= stream_steps.LANES


@pytest.mark.parametrize(
    ("source", "count", "world"), [("counted", None, 3), ("bare", 90, 2), ("bare", None, 1)]
)
def test_a_state_resumes_exactly_without_decoding_again(request, source, count, world):
    decoded = []

    def noting(sample):
        decoded.append(sample["__key__"])
        return with_noise(sample)

    folder = request.getfixturevalue(source)
    pipeline = streamed(folder, count=count).shuffle(4).decode().map(noting).batch(5)
    expected, _ = run_job(loaders(pipeline, world))
    for cut in 0, 1, 3, len(expected):
        before, state = run_job(loaders(pipeline, world, workers=cut % 2), cut)
        decoded.clear()
        ranks = loaders(pipeline, world, 0, state)
        if state["finished"]:
            assert before == expected
            assert ranks[0].epoch == 1
            continue
        assert before + run_job(ranks)[0] == expected
        assert len(decoded) <= (len(expected) - cut) * 5 * world


def test_a_state_that_does_not_fit_is_refused(counted, bare, tmp_path):
    pipeline, indexed = streamed(counted).shuffle(), wdsload.open(counted).shuffle()
    _, state = run_job(loaders(pipeline.batch(4), 2), 2)
    for other, world, message in [
        (pipeline.batch(8), 1, "world size 2 and global batch size 8, but this loader has 1 and 8"),
        (pipeline.batch(3), 2, "has 2 and 6"),
        (streamed(counted).batch(4), 2, "with shuffle"),
        (streamed(bare, count=50).shuffle().batch(4), 2, "other data"),
        (indexed.batch(4), 2, "saved with index=False"),
    ]:
        with pytest.raises(wdsload.StateError, match=message):
            loaders(other, world, state=state)
    with pytest.raises(wdsload.StateError, match="saved with an index"):
        loaders(pipeline.batch(4), 1, state=indexed.batch(4).load().state_dict())
    moved = shutil.copytree(counted, tmp_path / "moved")
    assert len(run_job(loaders(streamed(moved).shuffle().batch(4), 2, state=state))[0]) == 6


def test_between_epochs_the_sizes_may_change(counted):
    _, state = run_job(loaders(streamed(counted).shuffle().batch(4), 2))
    ranks = loaders(streamed(counted).shuffle().batch(5), 3, state=state)
    steps, state = run_job(ranks)
    assert (sorted(keys_of(steps)), state["epoch"]) == (KEYS, 1)


def test_a_state_past_the_end_of_the_data_is_refused(bare):
    _, state = run_job(loaders(streamed(bare).batch(4), 1), 10)
    write_tars(bare, [1] * len(COUNTS))
    with pytest.raises(wdsload.StateError, match="ends after 2"):
        run_job(loaders(streamed(bare).batch(4), 1, 1, state))


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.select([0]),
        lambda p: p.filter(bool),
        lambda p: p.split(a=0.5, b=0.5),
        lambda p: p.repeat(2),
        lambda p: p.expand(list),
        lambda p: p.bucket(len, 2),
        lambda p: p.shuffle(run=1),
        lambda p: wdsload.mix([p, p]),
        lambda p: p[0],
    ],
)
def test_what_needs_an_index_says_so(counted, call):
    with pytest.raises(wdsload.UsageError, match=r"needs an index.*index=False"):
        call(streamed(counted))


@pytest.mark.parametrize("source", ["counted", "bare"])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_dataloaders_workers_share_the_samples(request, source):
    pipeline = streamed(request.getfixturevalue(source)).shuffle().decode(label="cls")
    loader = torch.utils.data.DataLoader(
        pickle.loads(pickle.dumps(pipeline)), 4, num_workers=4, persistent_workers=source == "bare"
    )
    first, second = ([key for batch in loader for key in batch["__key__"]] for _ in "12")
    assert sorted(first) == sorted(second) == KEYS
    assert first != second


def test_compressed_shards_and_pipes_stream(bare):
    for path in sorted(bare.iterdir()):
        path.with_suffix(".tgz").write_bytes(gzip.compress(path.read_bytes()))
    expected = list(streamed(f"{bare}/*.tar").shuffle())
    assert list(streamed(f"{bare}/*.tgz").shuffle()) == expected
    assert list(streamed(f"pipe:cat {bare}/part-{{000..005}}.tgz").shuffle()) == expected


def test_s3_and_http_give_the_same_batches_through_faults(counted, s3, proxy):
    def job(urls, **options):
        return run_job(loaders(streamed(urls, **options).shuffle().batch(4), 2, workers=1))[0]

    url = s3.upload(counted)
    assert job(s3.http_url(url) + "/part-{000..005}.tar") == job(counted)
    proxy.rate, proxy.only = 0.3, r"\.tar$"
    assert job(url, storage_options=proxy.options) == job(counted)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["break", "close", "error"])
def test_an_early_end_leaves_no_thread_or_process(tmp_path, workers, ending):
    shard = write_tar(tmp_path / "a.tar", numbered(3000))
    stalling = [f"pipe:head -c 3000000 {shard}; sleep 60{number}" for number in range(3)]
    pipeline = streamed(stalling).map(lambda sample: {"x": 1 / (ending != "error")})
    loader, threads = pipeline.batch(2).load(workers=workers), set(threading.enumerate())
    if ending == "error":
        with pytest.raises(ZeroDivisionError):
            list(loader)
    elif ending == "close":
        next(batches := iter(loader))
        loader.close()
        with pytest.raises(wdsload.UsageError, match="ended by close"):
            list(batches)
    else:
        for _ in loader:
            break
    assert set(threading.enumerate()) <= threads


def test_a_failing_command_is_never_skipped(bare):
    with pytest.raises(wdsload.StorageError, match="exit status 3"):
        list(streamed(f"pipe:cat {bare}/part-000.tar; exit 3", on_error="skip"))


def test_a_cut_shard_raises_after_the_batches_before_it(bare):
    path = bare / "part-003.tar"
    path.write_bytes(path.read_bytes()[:20_000])
    keys = []
    with pytest.raises(wdsload.DataError, match=r"part-003\.tar, at sample 's000"):
        for batch in streamed(bare).batch(2).load(workers=2):
            keys += batch["__key__"]
    assert keys == KEYS[:18]


@pytest.mark.parametrize("size", [1, 4])
def test_skip_fills_the_places_of_bad_and_lost_samples(counted, size, caplog):
    samples = numbered(13)
    samples[0][1]["cls"] = samples[5][1]["cls"] = b"no number"
    write_tar(counted / "part-000.tar", samples)
    write_sizes(counted, [13, 1, 0, 22, 5, 18])
    (counted / "part-004.tar").unlink()
    shards = f"{counted}/part-{{000..005}}.tar"
    with pytest.raises(wdsload.DataError, match=r"part-000\.tar, sample 's00000'"):
        list(streamed(shards).decode().batch(size).load(workers=1))

    pipeline = streamed(shards, on_error="skip").decode().batch(size)
    loader = pipeline.load(workers=2)
    batches = list(loader)
    assert len(batches) == len(loader)
    valid = [k for b in batches for k, ok in zip(b["__key__"], b["__valid__"], strict=True) if ok]
    assert valid == KEYS[1:5] + KEYS[6:36] + KEYS[43:]
    assert all(b["cls"].tolist() == [int(key[-1]) for key in b["__key__"]] for b in batches)
    assert loader.stats()["bad_samples"] == 7
    assert "part-004.tar" in warnings(caplog)
    (resumed,) = loaders(pipeline, 1, 0, run_job(loaders(pipeline, 1), 3)[1])
    assert [b["__key__"] for b in resumed] == [b["__key__"] for b in batches[3:]]


def test_skip_gives_up_past_the_bad_share(counted, bare):
    for folder in counted, bare:
        for number in 0, 3:
            (folder / f"part-00{number}.tar").write_bytes(b"junk")
        with pytest.raises(wdsload.DataError, match="max_bad_share"):
            list(streamed(folder, on_error="skip").batch(4).load(workers=1))


def test_a_misspelt_field_is_answered_with_those_present(bare):
    with pytest.raises(wdsload.DataError, match=r"no field 'text', only \['cls', 'txt'\]"):
        list(streamed(bare).decode(caption="text"))


def test_explain_says_which_promises_are_lacking(counted, bare):
    def lacks(folder, **options):
        lines = streamed(folder, **options).shuffle().batch(4).load().explain().splitlines()
        assert "None" not in "".join(lines)
        return "\n".join(line for line in lines if line.startswith("lacks"))

    assert all(word in lacks(bare) for word in ("world size", "resuming", "checksums"))
    assert "exactly once" in lacks(bare, count=TOTAL)
    assert "exactly once" not in lacks(counted)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_break_frees_the_samples_and_buffers_without_the_collector(tmp_path, workers):
    def held():
        return sum(type(each) in (feeds.Streamed, PlainTar) for each in gc.get_objects())

    write_tars(tmp_path, [400] * 3)
    loader = streamed(tmp_path).batch(4).load(workers=workers, lookahead="16KiB")
    with collector_off():
        before = held()
        for _ in range(5):
            next(iter(loader))
        assert held() <= before
