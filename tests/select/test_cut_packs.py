"""No token is lost: cut packs, concatenate, and lengths that are not the column's."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import wdsload
from tests.support import datasets
from tests.support.images import picture
from tests.support.promises import check_promises, loaders, run_job
from wdsload.plan.packs import CutPacks
from wdsload.transforms import character_tokenizer, concatenate

LIMIT = 32
LENGTHS = np.random.default_rng(0).lognormal(np.log(12), 1.2, 60).astype(int)
LETTERS = character_tokenizer([*"_?ab"], pad="_", unknown="?")


def documents(first, count):
    """No token occurs twice, and none is 0."""
    for number in range(first, first + count):
        length = int(LENGTHS[number % 60])
        ids = np.arange(length, dtype=np.uint32) + 1000 * number + 1
        text = "".join("ab"[at * at // 3 % 2] for at in range(length))
        yield {"__key__": f"s{number:04d}", "npy": ids, "txt": text, "json": {"n": length}}


def every_token(count):
    return sorted(token for each in documents(0, count) for token in each["npy"].tolist())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert LENGTHS.min() == 0 and LENGTHS.max() > 3 * LIMIT
    return datasets.write(tmp_path_factory.mktemp("documents"), documents(0, 60), max_count=25)


def as_list(samples):
    return {"ids": [int(token) for sample in samples for token in sample["ids"]]}


def cut(folder, merge=None, **options):
    data = wdsload.open(folder, **options).decode(ids="npy")
    return data.pack_sequences("json.n", LIMIT, merge or concatenate("ids"), cut=True)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from([False, False, True])), max_size=12),
    st.integers(1, 7),
    st.integers(0, 12),
)
def test_each_token_has_one_place_and_old_packs_outlast_growth(samples, limit, old):
    def rows(packs):
        counts, numbers, parts = packs.parts(np.arange(packs.count))
        pairs = iter(zip(numbers.tolist(), parts.tolist(), strict=True))
        return [[next(pairs) for _ in range(count)] for count in counts]

    lengths = np.array([min(n, limit) if is_whole else n for n, is_whole in samples], float)
    whole, old = np.flatnonzero([each[1] for each in samples]), min(old, len(samples))
    before = rows(CutPacks(lengths[:old], limit, whole[whole < old]))
    after = rows(CutPacks(lengths, limit, whole).cut_at([old]))
    assert after[: len(before)] == before
    assert all(row and sum(b - a for _, (a, b, _) in row) <= limit for row in after)
    for number, length in enumerate(lengths):
        own = [part for row in after for each, part in row if each == number]
        assert [at for a, b, _ in own for at in range(a, b)] == [*range(int(length))]
        assert len(own) == 1 or (length > 1 and number not in whole)


def test_every_token_comes_once_an_epoch_in_full_rows(folder):
    assert len(cut(folder)) == -(-LENGTHS.sum() // LIMIT)
    flat = torch.cat([row["ids"] for row in cut(folder)]).tolist()
    assert flat == every_token(60) + [0] * (-LENGTHS.sum() % LIMIT)
    with cut(folder).shuffle().batch(5).load(workers=2) as loader:
        for _ in range(2):
            found = torch.cat([batch["ids"][batch["__valid__"]] for batch in loader])
            assert sorted(found[found > 0].tolist()) == every_token(60)


@pytest.mark.parametrize("shuffle", [{}, {"run": 3}, {"sticky": True}])
def test_the_promises_hold(folder, shuffle):
    data = cut(folder).shuffle(**shuffle)
    steps = check_promises(lambda size: data.batch(global_size=size))
    assert len({row["ids"] for step in steps for row in step}) == len(data)


def test_a_blend_gives_each_token_once_a_round_while_its_source_grows(folder, tmp_path):
    grown, tokens, state = shutil.copytree(folder, tmp_path / "grown"), [], None
    for first, world, count in (60, 2, 3), (70, 3, 2), (80, 1, 20):
        data = wdsload.blend({"a": cut(grown, as_list), "b": cut(folder, as_list)}, dict(a=1, b=1))
        alone = run_job(loaders(data.batch(global_size=6), 1, 0, state), count)[0]
        steps, state = run_job(loaders(data.batch(global_size=6), world, 0, state), count)
        assert steps == alone
        tokens += [t for step in steps for r in step if r["__source__"] == "a" for t in r["ids"]]
        datasets.write(grown, documents(first, 10), append=True)
    assert sorted(tokens[: len(every_token(80))]) == every_token(80)


def test_a_state_of_whole_samples_does_not_fit_cut_ones(folder):
    short = wdsload.open(folder).where(f"json.n <= {LIMIT}")
    whole, cuts = (short.pack_sequences("json.n", LIMIT, cut=c).batch(2).load() for c in (0, 1))
    with pytest.raises(wdsload.StateError):
        cuts.load_state_dict(whole.state_dict())


def test_texts_and_their_tokens_are_cut_alike(folder):
    data = wdsload.open(folder).shuffle().decode(text="txt").tokenize("text", LETTERS, mask="mask")
    texts = []
    for batch in data.pack_sequences("json.n", LIMIT, cut=True).batch(4).load(workers=1):
        for name, own in ("tokens", "text"), ("mask", "text"):
            assert [[*map(len, row)] for row in batch[name]] == batch["lengths"]
            assert [[*map(len, row)] for row in batch[own]] == batch["lengths"]
        for row, ids in zip(batch["text"], batch["tokens"], strict=True):
            assert row == [LETTERS.decode(each.tolist()) for each in ids]
            texts += row
    assert Counter("".join(texts)) == Counter("".join(each["txt"] for each in documents(0, 60)))


def test_the_rows_of_one_long_sample_draw_their_own_numbers(folder):
    data = cut(folder, lambda _: {"a": torch.rand(()).item()})
    rows = list(data.map(lambda row: row | {"b": torch.rand(()).item()}))
    assert len({row[name] for row in rows for name in "ab"}) == 2 * len(rows)


def test_samples_with_images_are_never_cut(tmp_path):
    samples = [*documents(0, 60)]
    for sample in samples[::2]:
        sample["0.jpg"] = picture(8, 8)
    data = wdsload.open(datasets.write(tmp_path, samples)).decode(ids="npy", images="*.jpg")
    with pytest.raises(wdsload.DataError, match="with images is never cut") as caught:
        data.pack_sequences("json.n", LIMIT, cut=True)
    data = data.where(str(caught.value).partition("where('")[2].removesuffix("')."))
    rows = list(data.pack_sequences("json.n", LIMIT, cut=True))
    assert sorted(t for row in rows for ids in row["ids"] for t in ids) == sorted(
        t for sample in data for t in sample["ids"]
    )
    shown = [
        k for row in rows for k, own in zip(row["__keys__"], row["images"], strict=True) if own
    ]
    assert sorted(shown) == [sample["__key__"] for sample in data if sample["images"]]


@pytest.mark.parametrize("merge", [None, as_list])
def test_a_bad_long_sample_costs_only_its_own_tokens(folder, tmp_path, merge):
    damaged, longest = shutil.copytree(folder, tmp_path / "damaged"), int(LENGTHS.argmax())
    datasets.flip_a_bit(damaged, f"s{longest:04d}", "npy")
    tokens = []
    for batch in cut(damaged, merge, on_error="skip").batch(4).load(workers=0):
        assert max(map(len, batch["ids"])) <= LIMIT
        rows = zip(batch["ids"], batch["__valid__"], strict=True)
        tokens += [int(token) for row, is_valid in rows if is_valid for token in row if token]
    assert tokens == [token for token in every_token(60) if token // 1000 != longest]


def test_concatenate_marks_the_documents(tmp_path):
    rows = [
        {"input_ids": ids, "labels": ids, "n": len(ids)} for ids in ([1, 2, 3], [4, 5], [6] * 6)
    ]
    samples = ({"__key__": str(at), "json": row} for at, row in enumerate(rows))
    data = wdsload.open(datasets.write(tmp_path, samples)).decode().map(lambda each: each["json"])
    merge = concatenate("input_ids", "labels", pad={"input_ids": 9})
    batch = data.pack_sequences("json.n", 6, merge).batch(2)[0]
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4, 5, 9], [6] * 6]
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 5, -100], [-100, *[6] * 5]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0], [*range(6)]]
    assert batch["cu_seqlens"].tolist() == [0, 3, 5, 6, 12]
    assert batch["cu_seqlens"].dtype == torch.int32 and batch["n"] == [[3, 2], [6]]


@pytest.mark.parametrize("merge", [concatenate("tokens"), None])
def test_a_length_that_is_not_the_column_s_is_named(folder, merge):
    ended = character_tokenizer([*"_?ab."], end=".")
    data = wdsload.open(folder).decode(text="txt").tokenize("text", ended)
    with pytest.raises(wdsload.DataError, match=r"sample 's00.*'tokens' has length .* 'json.n' is"):
        list(data.pack_sequences("json.n", LIMIT, merge, cut=True))
    counted = data.define(n=lambda metadata: len(ended.encode(metadata.txt).ids))
    rows = counted.pack_sequences("n", LIMIT, merge, cut=True)
    assert sum(sum(row["lengths"]) for row in rows) == LENGTHS.sum() + 60


def padded(tokens, width=LIMIT):
    return F.pad(torch.cat(tokens), (0, width - sum(map(len, tokens))))


def understated(folder, column, merge):
    data = wdsload.open(folder).where("json.n BETWEEN 2 AND 20").define(n=column)
    data = data.decode(text="txt").tokenize("text", LETTERS)
    return list(data.pack_sequences("n", LIMIT, lambda own: merge([s["tokens"] for s in own])))


@pytest.mark.parametrize("merge", [padded, lambda tokens: torch.cat(tokens)[-LIMIT:].tolist()])
def test_your_own_merge_cannot_cut_tokens_off_unseen(folder, merge):
    with pytest.raises(wdsload.DataError, match=r"sample 's00.*more than the limit of 32"):
        understated(folder, "json.n - 1", lambda tokens: {"ids": merge(tokens)})


@pytest.mark.parametrize(
    "merge",
    [
        lambda tokens: {"ids": padded(tokens, 2 * LIMIT)},
        lambda tokens: {
            "x": padded([t[:-1] for t in tokens]),
            "y": padded([t[1:] for t in tokens]),
        },
        lambda tokens: {"x": torch.cat(tokens)[:-1], "y": torch.cat(tokens)[1:]},
    ],
)
def test_a_merge_that_loses_nothing_may_pass_the_limit(folder, merge):
    assert understated(folder, "json.n - 1", merge)


def test_a_later_stage_cannot_cut_tokens_off_unseen(folder):
    data = wdsload.open(folder).where("json.n BETWEEN 2 AND 20").define(n="json.n - 1")
    packs = data.decode(text="txt").tokenize("text", LETTERS).pack_sequences("n", LIMIT)
    with pytest.raises(wdsload.DataError, match="more than the limit of 32"):
        list(packs.transform("tokens", padded))


def test_a_sample_is_fetched_for_each_of_its_rows(s3):
    url = datasets.write(s3.url(), documents(0, 60), storage_options=s3.options)
    remote = cut(url, storage_options=s3.options).shuffle(run=4).batch(3)
    found = torch.cat([batch["ids"] for batch in remote.load(workers=1)])
    assert sorted(found[found > 0].tolist()) == every_token(60)


def test_a_pattern_is_empty_for_data_without_its_kind(folder, tmp_path):
    assert wdsload.open(folder).decode(images="*.jpg")[0]["images"] == []
    with pytest.raises(wdsload.UsageError, match="no such field"):
        wdsload.open(folder).decode(images="*.jgp")
    others = wdsload.open(datasets.write(tmp_path, [{"__key__": "a", "0.png": picture(8, 8)}]))
    with pytest.raises(wdsload.UsageError, match=r"write '\*\.jpg\?'"):
        others.decode(images="*.jpg")
    assert others.decode(images="*.jpg?")[0]["images"] == []
