import gzip
import json
import pickle
import shutil

import pytest

import wdsload
from tests.support.shards import numbered, opened, read_all, write_packed, write_tar, write_tars
from wdsload.dataset.index import index_dataset
from wdsload.errors import ChangedError, DataError, NotFoundError, UsageError
from wdsload.storage import Store


def indexed(urls, **options):
    return index_dataset(urls, store=Store(), **options)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_an_indexed_folder_opens_without_the_cache_and_can_be_moved(tmp_path):
    samples = write_tars(tmp_path / "data", [3, 4])
    summary = indexed(tmp_path / "data")
    assert (summary.splits, summary.shards, summary.scanned) == ({"train": 7}, 2, 2)
    assert indexed(tmp_path / "data").scanned == 0
    assert indexed(tmp_path / "data", force=True).scanned == 2
    (tmp_path / "data").rename(tmp_path / "moved")
    assert read_all(tmp_path / "moved", Store(cache_dir=tmp_path / "cache")) == samples
    assert not (tmp_path / "cache").exists()
    shutil.copytree(tmp_path / "moved", tmp_path / "copy")
    for path in (tmp_path / "copy").glob("*.tar"):
        path.touch()
    assert read_all(tmp_path / "copy") == samples


def test_any_task_runner_gives_the_same_bytes(tmp_path):
    def run_elsewhere(function, tasks):
        for task in tasks:
            copied_function, copied_task = pickle.loads(pickle.dumps((function, task)))
            yield pickle.loads(pickle.dumps(copied_function(copied_task)))

    for name, run_tasks in (("a", None), ("b", run_elsewhere)):
        write_tars(tmp_path / name, [3, 4])
        indexed(tmp_path / name, run_tasks=run_tasks)
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_out_leaves_the_shards_alone_even_when_their_names_repeat(tmp_path):
    samples = write_tars(tmp_path / "data/a", [3]) + write_tars(tmp_path / "data/b", [2])
    before, folders = files(tmp_path / "data"), [tmp_path / "data/a", tmp_path / "data/b"]
    with pytest.raises(UsageError, match="--out"):
        indexed(folders)
    indexed(folders, out=tmp_path / "out")
    assert (read_all(tmp_path / "out"), files(tmp_path / "data")) == (samples, before)
    write_tar(tmp_path / "data/b/part-001.tar", numbered(1))
    with pytest.raises(ChangedError, match=r"part-001\.tar is new"):
        opened(tmp_path / "out")
    assert indexed(tmp_path / "out").scanned == 1
    assert read_all(tmp_path / "out") == samples + numbered(1)


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize("name", ["", "*.tar", "part-{000..001}.tar"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: write_tar(path.with_name("part-002.tar"), numbered(1)), "002.tar is new"),
        (lambda path: path.unlink(), "001.tar is gone"),
        (lambda path: write_tar(path, numbered(2, 3)), "001.tar has .* bytes.*'s00005'"),
        (lambda path: edit(path, b"text 6", b"edit 6"), "001.tar has changed.*'s00006'"),
    ],
)
def test_a_stale_manifest_is_detected_and_can_be_renewed(tmp_path, name, change, cause, caplog):
    write_tars(tmp_path, [3, 4])
    indexed(tmp_path / name)
    change(tmp_path / "part-001.tar")
    if "{" in name and "is new" in cause:  # a list of shards is not stale for a neighbour
        assert (opened(tmp_path).count, indexed(tmp_path).splits) == (7, {"train": 7})
        assert indexed(tmp_path / "*.tar").splits == {"train": 8}
        return
    with pytest.raises(ChangedError, match=f"stale.*{cause}.*wdsload index"):
        opened(tmp_path)
    assert opened(tmp_path, on_error="skip").count == 7
    assert "stale" in caplog.text
    assert indexed(tmp_path).scanned <= 1
    assert read_all(tmp_path) == read_all(f"pipe:cat {tmp_path}/*.tar")


@pytest.mark.parametrize("name", ["", "shardindex.json", "val-000000.tar"])
def test_rebuilding_a_packed_dataset_restores_its_bytes(tmp_path, name):
    write_packed(tmp_path, numbered(150), max_count=100, metadata={"classes": ["a"]})
    write_packed(tmp_path, numbered(3), split="held.out")
    write_packed(tmp_path, numbered(3), split="val")
    before = files(tmp_path)
    (tmp_path / "val-000000.tar.wdsidx").unlink()
    edit(tmp_path / "train-000000.tar.wdsidx", b"s00099", b"s00098")
    shutil.copy(tmp_path / "held.out-000000.tar.wdsidx", tmp_path / "train-000001.tar.wdsidx")
    assert indexed(tmp_path / name).scanned == 3
    assert files(tmp_path) == before


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("options", [{}, {"force": True}, {"out": "elsewhere"}])
def test_damage_to_a_packed_shard_is_not_indexed(tmp_path, monkeypatch, options, is_appended):
    monkeypatch.chdir(tmp_path)
    if is_appended:
        write_tars(tmp_path / "data", [1])
        indexed("data")
    write_packed("data", numbered(7), append=True)
    edit(tmp_path / "data/train-000000.tar", b"text 6", b"edit 6")
    before = files(tmp_path)
    with pytest.raises(DataError, match=r"train-000000\.tar is not what was packed"):
        indexed("data", **options)
    assert before.items() <= files(tmp_path).items()
    assert indexed("data/train-*.tar", out="on purpose").splits == {"train": 7}


@pytest.mark.parametrize(("has_index", "kept"), [(True, 6), (False, 4)])
def test_skipping_damage_to_a_packed_shard_never_gives_it_out(tmp_path, has_index, kept):
    samples = dict(write_packed(tmp_path, numbered(7), max_count=4))
    edit(tmp_path / "train-000001.tar", b"text 6", b"edit 6")
    if not has_index:
        (tmp_path / "train-000001.tar.wdsidx").unlink()
    assert "not what was packed" in indexed(tmp_path, on_error="skip").losses[0]
    read = {s["__key__"]: s["txt"] for s in wdsload.open(tmp_path, on_error="skip")}
    assert len(read) == kept and all(samples[key]["txt"] == text for key, text in read.items())


@pytest.mark.parametrize("name", ["", "part-*.tar", "part-{000..001}.tar"])
def test_indexing_again_keeps_what_was_appended_and_names_what_is_gone(tmp_path, name, warned):
    samples = write_tars(tmp_path, [3, 4])
    indexed(tmp_path / name)
    samples += write_packed(tmp_path, numbered(2, 7), append=True)
    indexed(tmp_path)
    assert (read_all(tmp_path), warned()) == (samples, [])
    (tmp_path / "part-000.tar").unlink()
    indexed(tmp_path)
    [message] = warned()
    assert "part-000.tar is gone" in message and "3 samples" in message
    assert read_all(tmp_path) == samples[3:]


def test_held_out_tars_do_not_join_a_folders_only_split(tmp_path):
    samples = write_tars(tmp_path, [3])
    indexed(tmp_path)
    samples += write_tars(tmp_path, [1], "val-{}.tar")
    with pytest.raises(UsageError, match=r"val-0\.tar is named for a split"):
        indexed(tmp_path)
    (tmp_path / "shardindex.json").unlink()
    with pytest.raises(UsageError, match=r"val-0\.tar is named for a split.*\*\*/\*\.tar"):
        opened(tmp_path)
    assert read_all(tmp_path / "**/*.tar") == samples


def test_a_selection_keeps_its_samples_though_their_folder_has_unknown_splits(tmp_path):
    write_tars(tmp_path / "data", [3])
    wdsload.open(tmp_path / "data").select([1]).save(tmp_path / "chosen")
    write_tars(tmp_path / "data", [1], "val-{}.tar")
    assert wdsload.open(tmp_path / "chosen")[0]["__key__"] == "s00001"


def test_a_packed_split_is_never_replaced_by_other_tars(tmp_path):
    write_packed(tmp_path / "packed", numbered(2))
    write_tars(tmp_path / "other", [1])
    with pytest.raises(UsageError, match="packed dataset"):
        indexed(tmp_path / "other", out=tmp_path / "packed")


def test_splits_can_be_indexed_one_after_the_other(tmp_path):
    train, validation = (
        write_tars(tmp_path, [3], "train-{}.tar"),
        write_tars(tmp_path, [1], "val-{}.tar"),
    )
    indexed(tmp_path / "train-*.tar")
    assert indexed(tmp_path / "val-0.tar").splits == {"train": 3, "val": 1}
    assert (read_all(tmp_path), read_all(tmp_path, split="val")) == (train, validation)


@pytest.mark.parametrize(
    "text", ['{"wids_version": 1, "shardlist": [{"url": "part-000.tar", "nsamples": 2}]}', "{}"]
)
def test_another_programs_manifest_is_kept(tmp_path, text):
    samples = write_tars(tmp_path, [2])
    (tmp_path / "shardindex.json").write_text(text)
    for _ in range(2):
        assert indexed(tmp_path).manifest == str(tmp_path / "wdsload.json")
    assert (tmp_path / "shardindex.json").read_text() == text
    assert read_all(tmp_path) == samples


def test_names_from_a_manifest_never_lead_a_write_outside_its_folder(tmp_path):
    samples = write_tars(tmp_path / "outside", [2])
    (tmp_path / "data").mkdir()
    wids = {"shardlist": [{"url": "../outside/part-000.tar", "nsamples": 2}]}
    (tmp_path / "data/shardindex.json").write_text(json.dumps(wids))
    indexed(tmp_path / "data", out=tmp_path / "data")
    edit(tmp_path / "data/wdsload.json", b'"part-000.tar.wdsidx"', b'"../outside/part-000.tar"')
    indexed(tmp_path / "data", force=True)
    assert list(files(tmp_path / "outside")) == ["part-000.tar"]
    assert read_all(tmp_path / "data") == samples


def test_compressed_shards_are_unpacked_only_when_read(tmp_path):
    path = write_tar(tmp_path / "data/a.tar.gz", numbered(9))
    size = path.stat().st_size
    path.write_bytes(gzip.compress(path.read_bytes()))
    indexed(path)
    store = Store(cache_dir=tmp_path / "cache")
    assert opened(path.parent, store).nbytes == size
    assert not (tmp_path / "cache").exists()
    assert read_all(path.parent, store) == read_all(path) == numbered(9)


def test_damage_stops_indexing_or_is_recorded(tmp_path, caplog):
    samples = write_tars(tmp_path, [2, 3])
    path = tmp_path / "part-001.tar"
    path.write_bytes(path.read_bytes().partition(b"s00004.txt")[0])
    with pytest.raises(DataError, match=r"part-001\.tar, at sample 's00004'"):
        indexed(tmp_path)
    assert not (tmp_path / "shardindex.json").exists()
    assert len(indexed(tmp_path, on_error="skip").losses) == 1
    caplog.clear()
    assert read_all(tmp_path) == samples[:4]
    assert "s00004" in caplog.text
    with pytest.raises(DataError, match="cut short"):
        opened(path)


def test_a_missing_packed_shard_stops_indexing_or_is_recorded(tmp_path):
    write_packed(tmp_path, numbered(4), max_count=2)
    (tmp_path / "train-000000.tar").unlink()
    with pytest.raises(NotFoundError, match="train-000000"):
        indexed(tmp_path)
    assert "missing" in indexed(tmp_path, on_error="skip").losses[0]
    assert read_all(tmp_path) == numbered(2, 2)


def test_commands_and_secrets_are_not_stored(tmp_path):
    for url in ("pipe:cat a.tar", "memory://user:secret@data/a.tar"):
        with pytest.raises(UsageError, match="cannot be stored") as raised:
            indexed(url, out=tmp_path)
        assert "secret" not in str(raised.value)


def test_a_new_tar_is_left_out_by_indexing_the_others_by_name(tmp_path):
    samples = write_tars(tmp_path, [3])
    indexed(tmp_path)
    write_tar(tmp_path / "part-001.tar", numbered(1))
    with pytest.raises(ChangedError, match="index the others by name"):
        opened(tmp_path)
    indexed(tmp_path / "part-000.tar")
    assert read_all(tmp_path) == samples


def test_a_stored_loss_of_scattered_samples_names_its_remedy(tmp_path, warned):
    samples = write_tars(tmp_path, [3])
    indexed(tmp_path)
    path = tmp_path / "shardindex.json"
    manifest = json.loads(path.read_text())
    manifest["splits"]["train"]["losses"] = ["part-000.tar, at sample 'a': its fields lie apart"]
    path.write_text(json.dumps(manifest))
    opened(tmp_path)
    assert "run `wdsload index` again" in warned()[-1]
    indexed(tmp_path)
    assert read_all(tmp_path) == samples and "lie apart" not in path.read_text()


@pytest.mark.parametrize("second", [["cat"], ["cat", "dog", "owl"], ["dog", "cat"]])
def test_several_manifests_are_indexed_with_the_metadata_that_open_gives(tmp_path, second):
    a, b, out = tmp_path / "a", tmp_path / "b", tmp_path / "out"
    write_packed(a, numbered(2), metadata={"classes": ["cat", "dog"], "by": "me", "size": 1})
    write_packed(b, numbered(2, 2), metadata={"classes": second, "by": "me", "size": 2})
    for _ in range(2):
        indexed([a, b], out=out)
        assert wdsload.open(out).metadata == wdsload.open([a, b]).metadata
    if second[0] == "cat":
        assert wdsload.open(out).metadata["classes"] == max(second, ["cat", "dog"], key=len)
    else:
        with pytest.raises(UsageError, match="number their classes differently"):
            wdsload.open(out).decode(label="cls").batch(2).load()


def test_classes_in_the_folder_count_only_while_it_keeps_their_samples(tmp_path):
    a, b, out = tmp_path / "a", tmp_path / "b", tmp_path / "out"
    write_packed(a, numbered(2), metadata={"classes": ["cat", "dog"]})
    indexed(a, out=out)
    path = a / "shardindex.json"
    path.write_text(path.read_text().replace('"cat"', '"owl"').replace('"dog"', '"cat"'))
    indexed(a, out=out)
    assert wdsload.open(out).metadata == {"classes": ["owl", "cat"]}
    write_packed(b, numbered(2), metadata={"classes": ["owl"]}, split="val")
    indexed(b, out=out)
    assert wdsload.open(out).metadata == {"classes": ["owl", "cat"]}


def test_a_new_loss_is_not_taken_for_an_old_one_by_its_words(tmp_path, warned):
    path = write_tar(tmp_path / "a: its fields lie apart.tar", numbered(8))
    path.write_bytes(path.read_bytes()[:6200])
    indexed(tmp_path, on_error="skip")
    opened(tmp_path)
    assert warned()[-1].startswith("Samples are left out of")
