"""`load(exclude=)`: these samples are never read or delivered, and all else stays as it was."""

import shutil
import tarfile
from collections import Counter

import pytest

import wdsload
from tests.support import datasets
from tests.support.datasets import flip_a_bit, keys, open_pictures, train_chain
from tests.support.promises import check_endless, check_promises, loaders, run_job
from wdsload import StateError, UsageError
from wdsload.dataset.reader import DatasetReader

GONE = ["s0000", "s0009", "s0010", "s0022"]


class Without:
    """A pipeline whose every loader excludes these."""

    def __init__(self, pipeline, exclude=GONE):
        self._pipeline, self._exclude = pipeline, exclude

    def load(self, **options):
        return self._pipeline.load(exclude=self._exclude, **options)


def unseen(sample):
    assert sample["__key__"] not in GONE
    return sample


def all_keys(batches):
    return [key for batch in batches for key in batch["__key__"]]


def valid_keys(batches):
    pairs = (zip(batch["__key__"], batch["__valid__"], strict=True) for batch in batches)
    return [key for pair in pairs for key, is_valid in pair if is_valid]


def members(shard):
    with tarfile.open(shard) as tar:
        return [(m.name.split(".")[0], m.offset_data, m.offset_data + m.size) for m in tar]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return datasets.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 40, 10)


KINDS = {
    "stored": lambda data, size: data.batch(global_size=size),
    "shuffled": lambda data, size: data.shuffle(4).batch(global_size=size),
    "buckets": lambda data, size: data.shuffle(1).bucket("width", global_size=size),
    "mix": lambda data, size: wdsload.mix([data.shuffle(), data.repeat(2)]).batch(global_size=size),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_promises_hold_for_the_rest(pictures, kind):
    data = open_pictures(pictures).transform("image", train_chain())
    clean, _ = run_job(loaders(KINDS[kind](data, 6), 1))
    steps = check_promises(lambda size: Without(KINDS[kind](data, size)))
    assert steps == [[row for row in step if row["__key__"] not in GONE] for step in clean]


@pytest.mark.parametrize("is_bucketed", [False, True])
def test_the_promises_of_a_blend_hold_for_the_rest(numbers, tmp_path, is_bucketed):
    sources = {"a": numbers, "b": datasets.write_numbers(tmp_path, 9, prefix="b")}
    sources = {name: wdsload.open(url).decode(label="cls") for name, url in sources.items()}
    blend = wdsload.blend(sources, {"a": 3, "b": 1})

    def batched(size):
        if is_bucketed:
            return Without(blend.bucket(lambda sample: sample.cls % 2, global_size=size))
        return Without(blend.batch(global_size=size))

    check_endless(batched, {"a": set(keys(40)) - set(GONE), "b": set(keys(9, "b"))})


def test_a_pack_loses_only_its_excluded_members(pictures):
    packs = open_pictures(pictures).shuffle().map(unseen, threads=True).pack_sequences("frames", 3)
    packs = packs.map(lambda pack: {"label": pack["label"]}, threads=True)
    steps = check_promises(lambda size: Without(packs.batch(global_size=size)))
    found = [key for step in steps for row in step for key in row["__keys__"]]
    assert sorted(found) == sorted(set(keys(23)) - set(GONE))


@pytest.mark.parametrize("world", [1, 4])
def test_each_is_replaced_as_a_bad_one_would_be(numbers, tmp_path, world):
    damaged = shutil.copytree(numbers, tmp_path / "damaged")
    for key in GONE:
        flip_a_bit(damaged, key, "cls")

    def rows(pipeline):
        batches = [batch for loader in loaders(pipeline, world) for batch in loader]
        return all_keys(batches), valid_keys(batches)

    def batched(**options):
        return wdsload.open(damaged, **options).shuffle().decode(label="cls").batch(3)

    assert rows(Without(batched())) == rows(batched(on_error="skip"))


@pytest.mark.parametrize("workers", [0, 1])
def test_they_are_no_padding_no_substitute_and_in_no_step(numbers, workers):
    kept = {"s0007", "s0033"}

    def check(sample):
        assert sample["__key__"] in kept
        return sample

    data = wdsload.open(numbers).select(range(37)).shuffle().map(check).batch(2)
    ranks = loaders(Without(data, set(keys(40)) - kept), 3, workers)
    batches = [batch for loader in ranks for batch in loader]
    assert sorted(valid_keys(batches)) == sorted(kept)
    assert set(all_keys([*batches, *map(ranks[0].batch_at, range(9))])) == kept


def test_a_takedown_in_mid_run_keeps_the_state_and_the_order(numbers):
    data = wdsload.open(numbers).shuffle()
    first = data.batch(4).load(workers=0)
    list(first.steps(3))
    state, rest = first.state_dict(), valid_keys(first.steps(25))
    with pytest.raises(StateError, match=r"load\(exclude=keys\)"):
        data.where("key != 's0009'").batch(4).load().load_state_dict(state)
    second = data.batch(4).load(workers=0, exclude=GONE)
    second.load_state_dict(state)
    assert valid_keys(second.steps(25)) == [key for key in rest if key not in GONE]
    assert second.state_dict() == first.state_dict()
    assert "exclude 4 sample(s)" in second.explain()


@pytest.mark.parametrize("kept", [slice(39), slice(1, 40)])
def test_a_takedown_in_a_blend_is_told_of_exclude(numbers, kept):
    def load(data):
        return wdsload.blend({"a": data}, {"a": 1}).batch(4).load(workers=0)

    data = wdsload.open(numbers)
    with pytest.raises(StateError, match="exclude="):
        load(data.select(kept)).load_state_dict(load(data.select(slice(40))).state_dict())


def test_they_are_not_bad_samples_and_no_spot_check_reads_them(tmp_path):
    folder = datasets.write_numbers(tmp_path, 100, 10)
    for number in range(5):
        (folder / f"train-00000{number}.tar").unlink()
    for key in keys(100)[90:]:
        flip_a_bit(folder, key, "cls")
    data = wdsload.open(folder, on_error="skip").decode(label="cls").batch(global_size=20)
    ranks = loaders(Without(data, keys(50)), 2)  # the second finds a fifth of its rows bad
    strict = wdsload.open(folder, on_error="skip", max_bad_share=0.15).decode(label="cls")
    tested = loaders(Without(strict.batch(global_size=20), keys(50)), 2)
    for each in ranks, tested:
        assert sorted(valid_keys(batch for loader in each for batch in loader)) == keys(90)[50:]
        assert [loader.stats()["bad_samples"] for loader in each] == [0, 10]


def test_a_local_shard_is_not_read_whole_around_them(numbers, monkeypatch):
    kept = []
    monkeypatch.setattr("wdsload.read.local._File.keep", lambda file, *_: kept.append(file.shard))
    list(wdsload.open(numbers).shuffle().batch(4).load(workers=0, exclude=GONE))
    assert [shard.name.rpartition("/")[2] for shard in kept] == ["train-000003.tar"]


@pytest.mark.parametrize("way", ["stored", "kept whole", "runs", "joined", "cached"])
def test_no_request_covers_their_bytes(numbers, s3, proxy, tmp_path, way):
    def opened(**options):
        return wdsload.open(s3.upload(numbers), storage_options=proxy.options, **options)

    data = opened(cache_dir=tmp_path) if way == "cached" else opened()
    if way == "joined":
        own = ({"__key__": key, "json": {}} for key in keys(40))
        data = wdsload.open(datasets.write(tmp_path, own)).join(data)
    if way != "stored":
        data = data.shuffle(run=None if way == "kept whole" else 5)
    with data.decode(text="txt").batch(8).load(workers=1, exclude=GONE) as loader:
        assert sorted(valid_keys(loader)) == sorted(set(keys(40)) - set(GONE))
        loader.batch_at(1)
    assert proxy.reads()
    for request in proxy.reads():
        start, stop = request.range
        inside = members(numbers / request.path.rpartition("/")[2])
        assert not {key for key, first, last in inside if first < stop and start < last} & {*GONE}


def test_a_shared_key_must_come_with_its_shard(numbers, tmp_path):
    other = datasets.write(tmp_path, [{"__key__": key, "cls": 100} for key in keys(3)])
    parts = [wdsload.open(folder).decode(label="cls") for folder in (numbers, other)]
    data = wdsload.mix(parts).batch(43)

    def labels(*exclude):
        (batch,) = data.load(workers=0, exclude=exclude)
        return Counter(batch["label"][batch["__valid__"]].tolist())

    for unclear in "s0001", ("train-000000.tar", "s0001"):
        with pytest.raises(UsageError, match=r"several samples.*exclude=\[\('/.*tar', 's0001'\)\]"):
            labels(unclear)
    whole = labels()
    assert whole - labels((f"{numbers}/train-000000.tar", "s0001")) == {1: 1}
    assert whole - labels([f"{other.name}/train-000000.tar", "s0001"]) == {100: 1}
    assert whole - labels(("train-000000.tar", "s0005"), "s0030") == {5: 1, 30: 1}


def test_one_sample_in_several_parts_needs_no_shard(numbers):
    data = wdsload.mix([wdsload.open(numbers), wdsload.open(f"{numbers}/train-000000.tar")])
    assert "s0001" not in all_keys(data.batch(5).load(workers=0, exclude=["s0001"]))


def test_a_key_with_its_shard_reads_no_other_index(numbers, monkeypatch):
    read, original = [], DatasetReader.shard_index
    monkeypatch.setattr(
        DatasetReader, "shard_index", lambda *at: read.append(at[1]) or original(*at)
    )
    wdsload.open(numbers).batch(4).load(exclude=[("train-000002.tar", "s0022")])
    assert read == [2]


def test_a_key_that_the_data_lacks_is_refused_with_a_way_out(numbers):
    data, listed = wdsload.open(numbers), ["s0001", "s0002.txt"]
    with pytest.raises(UsageError, match=r"1 sample.* not have: 's0002.txt'\. "):
        data.batch(4).load(exclude=listed)
    with pytest.raises(UsageError, match=r"not have: \('train-000001.tar', 's0001'\)"):
        data.batch(4).load(exclude=[("train-000001.tar", "s0001")])
    ours = set(data.table("key")["key"].to_pylist())
    own = [key for key in listed if key in ours]
    assert len(valid_keys(data.batch(4).load(workers=0, exclude=own))) == 39
    assert len(valid_keys(data.select(range(5, 9)).batch(4).load(workers=0, exclude=own))) == 4


def test_the_way_out_keeps_the_pairs_of_this_data(numbers):
    data = wdsload.open(numbers)
    listed = [("train-000000.tar", "s0001"), ("train-000000.tar", "b1")]
    with pytest.raises(UsageError, match="keep the items whose key is in ") as caught:
        data.batch(4).load(exclude=listed)
    ours = eval(str(caught.value).rpartition(" is in ")[2].rstrip("."), {"data": data})
    own = [pair for pair in listed if pair[1] in ours]
    assert valid_keys(data.batch(4).load(workers=0, exclude=own)) == keys(1) + keys(40)[2:]


def test_a_wrong_shard_is_named_as_the_cause(numbers):
    data = wdsload.open(numbers)
    with pytest.raises(UsageError, match=r"no shard 'old/train-000000.tar'.* 'train-000000.tar'"):
        data.batch(4).load(exclude=[("old/train-000000.tar", "s0001")])
    with pytest.raises(UsageError, match="Is that the key's shard"):
        data.batch(4).load(exclude=[("train-000001.tar", "s0001")])
    assert data.table("shard", "key").to_pylist()[1] == {
        "shard": "train-000000.tar",
        "key": "s0001",
    }


def test_an_iterator_that_was_used_up_is_refused(numbers):
    data = wdsload.open(numbers).batch(4)
    for once in map(str.strip, GONE), (key for key in GONE):
        assert len(valid_keys(data.load(workers=0, exclude=once))) == 36
        with pytest.raises(UsageError, match="used up"):
            data.load(exclude=once)
    empty = iter([])
    for _ in range(2):
        assert valid_keys(data.load(workers=0, exclude=empty)) == keys(40)


def test_a_shard_may_be_a_path_and_a_wrong_form_is_told_its_own_way_out(numbers, tmp_path):
    data, shard = wdsload.open(numbers).batch(4), numbers / "train-000000.tar"
    one, file = {"shard": shard, "key": "s0000"}, tmp_path / "gone.txt"
    file.write_text("s0000\n")
    with pytest.raises(UsageError, match=r'write \[\{"shard"'):
        data.load(exclude=one)
    with pytest.raises(UsageError, match=r"read_text\(\).splitlines\(\)"):
        data.load(exclude=file)
    for listed in [one], [(shard, "s0000")], file.read_text().splitlines():
        assert valid_keys(data.load(workers=0, exclude=listed)) == keys(40)[1:]


def test_an_error_about_a_column_says_which_sample(tmp_path):
    values = {"a": {"n": 1, "m": 1}, "b": {"n": 9}}
    folder = datasets.write(tmp_path, [{"__key__": k, "json": v} for k, v in values.items()])
    data = wdsload.open(folder)
    for refused in (
        lambda: data.pack_sequences("json.n", 5),
        lambda: data.pack_sequences("json.m", 5),
        lambda: data.balance("json.m"),
    ):
        with pytest.raises(wdsload.DataError) as caught:
            refused()
        assert (caught.value.shard, caught.value.key) == (f"{folder}/train-000000.tar", "b")


def test_any_collection_of_keys_will_do_and_nothing_else(numbers):
    data = wdsload.open(numbers)
    column = data.select([0, 1]).table("key")["key"]
    for listed in column, column.to_numpy(), iter(keys(2)), keys(2) * 2:
        assert valid_keys(data.batch(4).load(workers=0, exclude=listed)) == keys(40)[2:]
    for wrong in "s0001", 1, [1], [b"s0001"], [("a", "b", "c")], {"train-000000.tar": "s0001"}:
        with pytest.raises(UsageError, match="exclude takes a list of keys"):
            data.batch(4).load(exclude=wrong)


def test_it_needs_an_index(numbers):
    streamed = wdsload.open(numbers, index=False).batch(4)
    with pytest.raises(UsageError, match="exclude= needs an index"):
        streamed.load(exclude=GONE)
    assert all_keys(streamed.load(workers=0, exclude=[])) == keys(40)


def test_excluding_everything_is_refused(numbers):
    with pytest.raises(UsageError, match=r"'s0000' is excluded, and so are the substitutes"):
        list(wdsload.open(numbers).batch(40).load(workers=0, exclude=keys(40)))


def test_an_evaluation_cannot_count_substitutes_unawares(numbers):
    data = wdsload.open(numbers).decode(label="cls")
    tuples = data.to_tuple("label").batch(4)
    for blind in tuples, data.map(unseen).batch(4).map(lambda batch: (batch["label"],)):
        with pytest.raises(UsageError, match="valid_only=True"):
            blind.load(exclude=GONE)
    labels = [n for (own,) in tuples.load(exclude=GONE, valid_only=True) for n in own.tolist()]
    assert labels == [number for number, key in enumerate(keys(40)) if key not in GONE]
