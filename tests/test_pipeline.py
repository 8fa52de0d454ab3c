import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import wdsload
from tests.support import datasets
from tests.support.datasets import keys, open_pictures, train_chain


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return datasets.write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return wdsload.open(datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 100, 30))


def keys_in(pipeline):
    return [sample["__key__"] for sample in pipeline]


def test_the_public_names():
    errors = ["DataError", "Error", "StageError", "StateError", "StorageError", "UsageError"]
    others = ["OutageError", "WorkerError", "Loader", "Pipeline", "ShardWriter", "mix", "open"]
    assert sorted(wdsload.__all__) == sorted(
        [*errors, *others, "Video", "blend", "compile", "decoders", "recipes", "transforms"]
    )
    assert all(getattr(wdsload, name) for name in wdsload.__all__)


def test_opening_and_choosing_need_no_torch(pictures):
    code = (
        "import sys, wdsload\n"
        "assert len(wdsload.open(sys.argv[1]).filter(lambda s: s.width > 40).batch(3)) == 3\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, pictures], check=True)


def test_samples_are_bytes_until_decoded(numbers):
    assert set(numbers[3]) == {"__key__", "cls", "npy", "txt"}
    assert (numbers[3]["cls"], numbers[-1]["txt"]) == (b"3", b"text 99")
    decoded = numbers.decode()[12]
    assert (decoded["cls"], decoded["txt"], decoded["npy"].tolist()) == (
        12,
        "text 12",
        [12, 13, 14],
    )
    assert numbers.decode(label="CLS", raw=("txt", bytes), n=("txt", len))[5] == {
        "__key__": "s0005", "label": 5, "raw": b"text 5", "n": 6
    }  # fmt: skip
    with pytest.raises(IndexError):
        numbers[100]


def test_indexing_agrees_with_iterating(pictures):
    data = open_pictures(pictures).shuffle(3).transform("image", train_chain())
    samples = list(data)
    assert keys_in(samples) != keys(23)
    for at, sample in enumerate(samples):
        assert torch.equal(pickle.loads(pickle.dumps(data))[at]["image"], sample["image"])
    batched = data.batch(5)
    for at, batch in enumerate(batched.load()):
        assert torch.equal(batched[at]["image"], batch["image"])
    assert len(batched) == len(list(batched)) == 5


def test_a_dataloader_gets_fresh_augmentation_each_epoch(pictures):
    data = open_pictures(pictures).transform("image", train_chain())
    loader = torch.utils.data.DataLoader(data, batch_size=23)
    first, second = next(iter(loader)), next(iter(loader))
    assert first["__key__"] == second["__key__"] == keys(23)
    assert not torch.equal(first["image"], second["image"])


def test_a_batch_has_tensors_and_lists(pictures):
    data = open_pictures(pictures).map(lambda s: s | {"half": s["label"] / 2, "info": {"a": 1}})
    batch = next(iter(data.batch(3).load(workers=1)))
    assert batch["__key__"] == keys(3) and batch["text"] == ["", "a b ", "a b a b "]
    assert batch["__valid__"].dtype == torch.bool and batch["label"].dtype == torch.int64
    assert batch["half"].tolist() == [0, 0.5, 1] and batch["info"] == [{"a": 1}] * 3
    assert all(isinstance(image, Image.Image) for image in batch["image"])


def test_a_missing_field_is_none_in_a_batch(pictures):
    batch = wdsload.open(pictures).batch(2)[0]
    assert [value is None for value in batch["jpg"] + batch["png"]] == [True, False, False, True]


@pytest.mark.parametrize("workers", [0, 2])
def test_collate_and_map_get_whole_batches(numbers, workers):
    data = numbers.decode(label="cls", x="npy")
    summed = data.batch(50).map(lambda b: {"sum": b["x"].sum(0)}).transform("sum", torch.neg)
    batch = next(iter(summed.load(workers=workers)))
    assert batch["sum"].tolist() == [-1225, -1275, -1325] and len(batch["__key__"]) == 50
    listed = data.batch(3, collate=lambda samples: [s["label"] for s in samples])
    assert next(iter(listed.load(workers=workers))) == [0, 1, 2]


def test_a_map_may_come_before_decode(numbers):
    renamed = numbers.map(lambda sample: {"n.cls": sample["cls"]}).decode(label="n.cls")
    assert renamed[7] == {"__key__": "s0007", "label": 7}


def test_select_acts_on_stored_order(numbers):
    assert keys_in(numbers.select([5, -1, 5])) == ["s0005", "s0099", "s0005"]
    assert sorted(keys_in(numbers.select(range(10)).shuffle())) == keys(10)
    assert keys_in(numbers.select(slice(90, None)).select(np.arange(10) < 2)) == ["s0090", "s0091"]
    assert keys_in(numbers.select(torch.tensor([2]))) == ["s0002"]
    assert list(numbers.select([]).batch(2)) == []


def test_split_is_disjoint_exact_and_seeded(numbers):
    parts = numbers.shuffle(5).split(train=0.61, val=0.29, test=0.1)
    assert {name: len(part) for name, part in parts.items()} == {"train": 61, "val": 29, "test": 10}
    assert sorted(key for part in parts.values() for key in keys_in(part)) == keys(100)
    again = numbers.split(train=0.61, val=0.29, test=0.1)["val"]
    assert keys_in(again) == sorted(keys_in(parts["val"]))
    assert keys_in(again) != keys_in(numbers.split(seed=1, train=0.61, val=0.29, test=0.1)["val"])


def test_filter_expand_and_bucket_read_the_index_only(tmp_path):
    data = wdsload.open(datasets.write_pictures(tmp_path))
    for shard in tmp_path.glob("*.tar"):
        shard.unlink()
    assert len(data.filter(lambda s: s.width > s.height and "jpg" in s.fields and s.frames)) == 6
    windows = data.expand(lambda sample: range(sample.width // 16))
    assert len(windows.bucket(lambda s: s.variant, lambda start: 10 - start).load()) == 3 + 3 + 1


def test_map_sees_variant_and_bucket(numbers):
    data = (
        numbers.select([4])
        .expand(lambda _: ["a", "b"])
        .map(lambda s: s | {"seen": s["__bucket__"]})
    )
    batches = data.bucket(lambda sample: sample.variant.upper(), 2)
    assert [(b["__variant__"], b["seen"], b["__bucket__"]) for b in batches] == [
        (["a"], ["A"], "A"),
        (["b"], ["B"], "B"),
    ]


def test_a_mix_meets_its_weights_and_reaches_every_sample(numbers):
    small, large = numbers.select(range(4)), numbers.select(range(40, 100))
    loader = wdsload.mix([small.shuffle(), large], [1 / 3, 2 / 3], size=30).batch(30).load()
    seen = Counter()
    for _ in range(3):
        (batch,) = loader
        own = Counter(batch["__key__"])
        assert sorted(own[key] for key in keys(4)) == [2, 2, 3, 3]
        seen += own
    assert [seen[key] for key in keys(100)[40:]] == [1] * 60
    assert keys_in(wdsload.mix([wdsload.mix([small, small]), large]))[:9] == [*keys(4) * 2, "s0040"]


def test_repr_shows_the_calls(pictures):
    shown = repr(open_pictures(pictures).shuffle().transform("image", train_chain()).batch(4))
    assert "23 samples" in shown and ".shuffle(seed=0)" in shown and ".batch(size=4)" in shown
    assert ".transform('image', Compose([RandomResizedCrop, " in shown


@pytest.mark.parametrize(
    "slip, message",
    [
        (
            lambda p: p.decode(image="jpeg"),
            "Present: 'cls', 'jpg', 'png', 'txt'. Did you mean 'jpg'",
        ),
        (lambda p: p.decode(image="jpg").transform("img", str), "Did you mean 'image'"),
        (lambda p: p.transform("image", str), "Name it first"),
        (lambda p: p.transform(str, "jpg"), "name of a value first"),
        (lambda p: p.transform("jpg", [str]), "Wrap a list"),
        (lambda p: p.decode("jpg"), "To pick a field"),
        (lambda p: p.decode().decode(), "twice"),
        (lambda p: p.batch(2).decode(), "before batch"),
        (lambda p: p.batch(2).batch(2), "only once"),
        (lambda p: p.batch(2).select([0]), "before batch"),
        (lambda p: p.to_tuple("cls").map(str), "before to_tuple"),
        (lambda p: p.load(), "call batch"),
        (lambda p: p.batch(), "either size"),
        (lambda p: p.batch(2, global_size=2), "either size"),
        (lambda p: p.batch(0), "1 or more"),
        (lambda p: p.batch(2.0), "whole number"),
        (lambda p: p.batch(global_size=10).load(rank=0, world_size=4), "such as 8 or 12"),
        (lambda p: p.batch(2).load(rank=2, world_size=2), "world of 2"),
        (lambda p: p.batch(2).load(workers=-1), "workers must be"),
        (lambda p: p.batch(2).load(device="gpu"), "not a torch device"),
        (lambda p: p.batch(2).load(device="cuda:99"), "wdsload doctor"),
        (lambda p: p.batch(2).load(decoder="nvjpeg"), "needs device"),
        (lambda p: p.select([23]), "there are 23"),
        (lambda p: p.select(range(24)), "there are 23"),
        (lambda p: p.select(5), r"range\(5\)"),
        (lambda p: p.split(train=0.8, val=0.1), "add up to 0.9"),
        (lambda p: p.bucket(lambda s: [s.width], 2), "hashable"),
        (lambda p: p.bucket(lambda s: s.width, lambda width: 0), "size of bucket 48"),
        (lambda p: p.repeat(2**40).filter(bool), "limit"),
        (lambda p: wdsload.mix([p, p], [1]), "one weight"),
        (lambda p: wdsload.mix([p, p], {0: 1, 1: 1}), "list of numbers"),
        (lambda p: p.expand(lambda s: "flip"), "list of variants"),
        (lambda p: p.bucket(lambda s: float("nan"), 2), "equal to itself"),
        (lambda p: wdsload.mix([p, p], [1, -1]), "0 or more"),
        (lambda p: wdsload.mix([p, p.select([])], [1, 1]), "is empty"),
        (lambda p: wdsload.mix([p, p.batch(2)]), "before batch"),
    ],
)
def test_a_slip_is_named_at_the_call(pictures, slip, message):
    with pytest.raises(wdsload.UsageError, match=message):
        slip(wdsload.open(pictures))


def test_metadata_names_what_it_has(pictures):
    with pytest.raises(AttributeError, match="Did you mean 'width'"):
        wdsload.open(pictures).filter(lambda sample: sample.widht)


@pytest.mark.parametrize("to_tensor", [datasets.TO_FLOAT[0], np.array])
@pytest.mark.parametrize("cost", [5000, 10**7])
def test_images_of_unequal_size_are_named(pictures, to_tensor, cost, monkeypatch):
    monkeypatch.setattr("wdsload.engine.bundles._CHUNK_COST", cost)
    data = open_pictures(pictures).transform("image", to_tensor)
    with pytest.raises(wdsload.UsageError, match=r"'s0000' has shape.*'s0001' has.*bucket"):
        list(data.batch(4).load(workers=2))
    assert len(list(data.batch(1).load(workers=2))) == 23


def test_none_is_a_variant_like_any_other(numbers):
    data = numbers.select([0, 1]).expand(lambda _: [None, "flip"])
    assert [sample["__variant__"] for sample in data] == [None, "flip"] * 2
    assert len(data.filter(lambda sample: sample.variant is None)) == 2


def test_collating_changes_no_value(numbers):
    def mark(sample):
        return {
            "hash": 2**63 + sample["cls"] if sample["cls"] else 5,
            "__valid__": sample["cls"] != 1,
        }

    batch = numbers.decode().map(mark).batch(3)[0]
    assert batch["hash"] == [5, 2**63 + 1, 2**63 + 2]
    assert batch["__valid__"].tolist() == [True, False, True]


def test_a_collate_function_is_told_of_padding(numbers):
    data = numbers.select([0]).batch(1, collate=lambda samples: [s["__valid__"] for s in samples])
    assert [list(data.load(workers=0, rank=rank, world_size=2)) for rank in (0, 1)] == [
        [[True]],
        [[False]],
    ]
