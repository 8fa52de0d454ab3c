"""define, and the column sizes."""

import itertools
import os
import pickle
import time

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture
from wdsload.job.job import Job
from wdsload.select import define


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return wdsload.open(datasets.write_numbers(tmp_path_factory.mktemp("numbers"), 100, 30))


def column(pipeline, name):
    return pipeline.table(name)[name].to_pylist()


def test_a_defined_column_serves_wherever_a_column_does(data):
    data = data.define(rest="cls % 3", size=lambda m: np.int64(m.rest + 1), twice="2 * size")
    assert column(data, "twice") == [2 * (n % 3 + 1) for n in range(100)]
    assert len(data.where("rest = 1")) == len(data.filter(lambda m: m.size == 2)) == 33
    assert data.attach("twice")[2]["twice"] == 6 and "twice" in data.table().column_names
    assert len(data.bucket("rest", 40)) == 3 and len(data.pack_sequences("size", 199)) == 1
    assert set(column(data.weighted("rest"), "rest")) == {1, 2}
    named = data.join(pa.table({"rest": [0, 1, 2], "name": [*"abc"]}), on="rest")
    assert column(pickle.loads(pickle.dumps(named)), "name")[:4] == [*"abca"]


def test_a_function_sees_each_sample_in_use_once(data):
    seen, some = [], data.select([7, 3, 50]).repeat(2)
    mixed = wdsload.mix([some, data.select([4])]).define(n=lambda m: seen.append(m.cls) or -m.cls)
    assert seen == [3, 7, 50, 4] and column(mixed, "n") == [-n for n in column(mixed, "cls")]
    assert column(data.where("cls < 0").define(n="cls"), "n") == []


def test_the_latest_of_one_name_wins_but_not_backwards(data):
    first = data.define(n="cls").attach(old="n").define(n="n + 1").attach(new="n")
    joined = first.join(pa.table({"key": datasets.keys(100), "n": [-1] * 100}))
    assert (first[5]["old"], first[5]["new"], column(joined, "n")[5]) == (5, 6, -1)
    assert column(joined.define(n="n * 2"), "n")[5] == -2


def test_save_stores_the_values(data, tmp_path):
    calls = []
    rules = {"n": lambda m: calls.append(1) or m.cls % 2, "notes": lambda m: {"a": [m.key]}}
    chosen = data.define(half="cls / 2").where("cls > 40").define(**rules)
    chosen = chosen.join(pa.table({"n": [0, 1], "name": ["even", "odd"]}), on="n")
    chosen.save(tmp_path)
    opened, names = wdsload.open(tmp_path), ("key", "half", "n", "notes", "name")
    assert opened.table(*names) == chosen.table(*names) and len(calls) == 59


@pytest.mark.skipif(Job.cores() < 2, reason="needs two cores")
def test_slow_functions_use_all_cores_unless_they_keep_state(data, monkeypatch):
    monkeypatch.setattr(define, "_WORTH_FORKING", -1)
    shared = data.define(n=lambda m: time.sleep(0.001) or [m.cls, os.getpid()])
    numbers, processes = zip(*column(shared, "n"), strict=True)
    assert numbers == tuple(range(100)) and len(set(processes)) > 1
    met = {}
    numbered = data.define(n=lambda m: met.setdefault(m.cls // 10, len(met)))
    assert column(numbered, "n") == [n // 10 for n in range(100)]
    with pytest.raises(ZeroDivisionError, match="'s0090'"):
        data.define(n=lambda m: 1 / (m.cls - 90))


def counting_in(array):
    return lambda m: np.add.at(array, m.cls % 2, m.cls % 5 == 4) or int(array[0]) * (m.cls % 5 == 4)


@pytest.mark.skipif(Job.cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda m, numbers=itertools.count(): next(numbers),  # noqa: B008
        lambda: lambda m, rng=np.random.default_rng(0): rng.random() < 0.5,  # noqa: B008
        lambda: np.random.seed(0) or (lambda m: np.random.rand() < 0.5),
        lambda: counting_in(np.zeros(2)),
    ],
)
def test_counters_and_generators_give_what_they_give_in_one_process(data, monkeypatch, make):
    alone = column(data.define(n=make()), "n")
    monkeypatch.setattr(define, "_WORTH_FORKING", -1)
    assert column(data.define(n=make()), "n") == alone


@pytest.mark.parametrize(
    "columns, message",
    [
        ({}, "needs columns"),
        ({"width": "1"}, "built in"),
        ({"n": 3}, "takes an SQL expression"),
        ({"n": "clss + 1"}, "Did you mean 'cls'"),
        ({"n": "random()"}, "each rank another answer"),
        ({"n": "max(cls)"}, "greatest"),
        ({"n": "unnest([1, 2])"}, "one value for each sample"),
        ({"n": "1; SELECT 2"}, "one expression"),
        ({"n": lambda m: m.get("clss")}, "no column 'clss'"),
        ({"n": lambda m: m.get("variant")}, "no column 'variant'"),
        ({"n": lambda m: object()}, "no column can hold"),
        ({"n": lambda m: m.cls if m.cls != 80 else "x"}, "'s0080': 'n' is 'x'"),
    ],
)
def test_mistakes_are_named(data, columns, message):
    with pytest.raises(wdsload.Error, match=message):
        data.define(**columns)


def test_thinned_data_is_refused_since_other_samples_come_later(data):
    with pytest.raises(wdsload.UsageError, match="Call define before mix"):
        wdsload.mix([data], size=10).define(n="cls")


def test_sizes_are_those_of_the_decoded_images_in_their_order(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    many = {f"{at}.jpg": picture(8 + at, 30) for at in (2, 10, 0, 1)}
    samples = [many, {"txt": "none"}, {"0.jpg": encode(picture(20, 10), exif=turned)}]
    data = wdsload.open(datasets.write(tmp_path, (s | {"__key__": str(id(s))} for s in samples)))
    found = list(data.decode(images="*.jpg").attach("sizes"))
    assert [s["sizes"] for s in found] == [[image.size for image in s["images"]] for s in found]
    assert [len(s["sizes"]) for s in found] == [4, 0, 1] and found[2]["sizes"] == [(10, 20)]
    sql = "coalesce(list_sum([s[1] * s[2] for s in sizes]), 0)"
    data = data.define(a=sql, b=lambda m: sum(w * h for w, h in m.sizes))
    assert column(data, "a") == column(data, "b") == [1350, 0, 200]
    own = pa.table({"index": [0, 1, 2], "sizes": [*"SML"]})
    assert column(data.join(own, on="index"), "sizes") == [*"SML"]
