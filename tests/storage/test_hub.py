"""The Hugging Face Hub, against a mock."""

import pickle
import threading
import time

import pytest

import wdsload
from tests.support.hub import SECOND, mock_hub
from tests.support.shards import members_of, numbered, tar_bytes
from wdsload.errors import NotFoundError, OutageError, StorageError
from wdsload.storage import Store


@pytest.fixture
def hub():
    with mock_hub() as hub:
        hub.files |= {"a.tar": b"0123456789", "é b/c.tar": b"abcdefghij"}
        yield hub


both_forms = pytest.mark.parametrize("form", ["hf", "https"])


@both_forms
def test_an_epoch_moves_each_byte_once_with_few_calls_to_the_hub(hub, form, tmp_path):
    with wdsload.ShardWriter(tmp_path, max_count=100) as writer:
        for number in range(400):
            writer.write({"__key__": str(number), "bin": bytes(20_000), "cls": number})
    hub.files.clear()
    hub.files |= {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    data = wdsload.open(hub.folder(form), storage_options=hub.options).decode(n="cls", data="bin")
    loader = data.shuffle(run=5).batch(8).load(workers=2, lookahead="2MB")
    opening = hub.calls.copy()
    assert sorted(n for batch in loader for n in batch["n"].tolist()) == list(range(400))
    epoch = hub.calls - opening
    assert epoch["cdn"] > 60 and epoch["api"] == 0 and epoch["resolver"] <= 8  # tars and indexes
    assert opening["api"] <= 5 and opening["resolver"] <= 5
    assert hub.calls["bytes"] <= 1.05 * sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    stats = loader.stats()
    assert stats["bytes"] == epoch["bytes"]
    assert stats["requests"] == epoch["cdn"] + epoch["resolver"]


@pytest.mark.parametrize("index", [True, False])
def test_other_programs_tars_open_from_a_folder(hub, index):
    for number in range(4):
        hub.files[f"data/{number}.tar"] = tar_bytes(members_of(numbered(5, 5 * number)))
    data = wdsload.open("hf://datasets/me/set/data", storage_options=hub.options, index=index)
    keys = [key for batch in data.batch(4).load(workers=0) for key in batch["__key__"]]
    assert sorted(keys) == [key for key, _ in numbered(20)]
    assert hub.calls["api"] <= 6


def test_lists_in_pages_and_at_any_revision(hub):
    hub.files |= {f"d/{number}.tar": b"x" for number in range(7)} | {"d/sub/7.tar": b"xy"}
    hub.commits[SECOND], hub.branches["refs/pr/3"] = {"d/new.tar": b"new"}, SECOND
    store, folder = Store(hub.options), "hf://datasets/me/set/d"
    assert list(store.list(folder)) == [f"{folder}/{number}.tar" for number in range(7)]
    assert len(store.glob(f"{folder}/**/*.tar")) == 8
    assert store.stat(f"{folder}/sub/7.tar").size == 2
    assert store.list(f"{folder}/nothing") == {}
    with pytest.raises(NotFoundError):
        store.stat(f"{folder}/sub")
    for revision in "refs/pr/3", "refs%2Fpr%2F3", SECOND:
        assert store.read(f"hf://datasets/me/set@{revision}/d/new.tar") == b"new"


@both_forms
def test_a_push_changes_nothing_for_a_store_that_has_begun(hub, form):
    store, folder = Store(hub.options), hub.folder(form)
    assert store.read(f"{folder}/a.tar") == b"0123456789"
    hub.commits[SECOND], hub.branches["main"] = dict.fromkeys(hub.files, b"pushed"), SECOND
    other = wdsload.storage.urls.join(folder, "é b/c.tar")
    for each in store, pickle.loads(pickle.dumps(store)):
        assert each.read_range(other, 1, 3).data == b"bc"
    assert Store(hub.options).read(other) == b"pushed"


@both_forms
def test_an_expired_address_is_renewed_once_for_all_threads(hub, form):
    store, url = Store(hub.options), f"{hub.folder(form)}/a.tar"
    for signature in "123":
        hub.signature, got = signature, []
        threads = [
            threading.Thread(target=lambda got=got: got.append(store.read_range(url, 2, 4).data))
            for _ in range(8)
        ]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        assert got == [b"23"] * 8
    assert hub.calls["resolver"] == 3


def test_an_address_that_holds_for_one_request_is_asked_for_each_time(hub):
    def sign_for_get_only(request):
        return (
            (302, {"Location": f"{hub.cdn.endpoint}/"}, b"") if request.command == "HEAD" else None
        )

    hub.refusal = sign_for_get_only
    store = Store()
    for start in range(3):
        assert store.read_range(f"{hub.folder('https')}/a.tar", start, 5).data == b"01234"[start:]
    assert hub.calls["resolver"] == 4


@both_forms
def test_a_spent_quota_is_waited_for_past_the_deadline(hub, form, caplog):
    def quota(request):
        if time.monotonic() < reset:
            return 429, {"RateLimit": '"resolvers";r=0;t=1'}, b""

    store, url = Store(hub.options | {"deadline": 0.3}), f"{hub.folder(form)}/a.tar"
    store.cache_key(url)  # imports what it needs
    hub.refusal, reset = quota, time.monotonic() + 1
    assert store.read_range(url, 2, 4).data == b"23"
    assert store.counters()["retries"] == 1 and "quota" in caplog.text


@pytest.mark.parametrize("header", ['"api";r=0;t=86400', '"api";r=7;t=200'])
def test_no_wait_is_endless_and_only_a_spent_quota_is_a_reason(hub, header):
    hub.refusal = lambda request: (429, {"RateLimit": header}, b"")
    with pytest.raises(OutageError, match="429"):
        Store(hub.options | {"deadline": 0.2}).read("hf://datasets/me/set/a.tar")


@both_forms
def test_a_gated_dataset_is_named_at_once_and_the_advice_works(hub, form):
    def gate(request):
        if "/resolve/" in request.path and request.headers["Authorization"] != "Bearer hf_x":
            return 401, {"X-Error-Code": "GatedRepo"}, b""

    hub.refusal, hub.files["a.tar"] = gate, tar_bytes(members_of(numbered(3)))
    url = f"{hub.folder(form)}/a.tar"
    with pytest.raises(StorageError, match="is gated") as caught:
        wdsload.open(url, storage_options=hub.options)
    assert not isinstance(caught.value, OutageError)
    login = {"token": "hf_x"} if form == "hf" else {"headers": {"Authorization": "Bearer hf_x"}}
    assert len(wdsload.open(url, storage_options=login)) == 3
    assert hub.cdn.seen and not any(seen["Authorization"] for seen in hub.cdn.seen)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hf://datasets/me/other", "does not exist, or is private"),
        ("hf://datasets/me/set@v9", "revision"),
    ],
)
def test_a_missing_repository_or_revision_is_named(hub, url, cause):
    with pytest.raises(StorageError, match=cause):
        wdsload.open(url, storage_options=hub.options)
