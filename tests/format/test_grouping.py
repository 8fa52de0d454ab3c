"""Tars whose samples are not runs of files named by webdataset's rule."""

import json
import random
import subprocess
import tarfile

import pytest

import wdsload
from tests.support.packing import run
from tests.support.shards import members_of, numbered, opened, read_all, tar_bytes, write_packed
from wdsload.dataset.index import index_dataset
from wdsload.errors import DataError, UsageError
from wdsload.storage import Store

SAMPLES = numbered(30)


def write(path, members):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(tar_bytes(members, tarfile.GNU_FORMAT))
    return path


def labels_last(samples):
    return sorted(members_of(samples), key=lambda member: member[0].endswith(".cls"))


def loaded(pipeline):
    return [
        (key, {field: batch[field][row] for field in pipeline.fields})
        for batch in pipeline.batch(8).load(workers=0)
        for row, key in enumerate(batch["__key__"])
        if batch["__valid__"][row]
    ]


def test_a_tar_made_by_plain_tar_cf_and_tar_rf_opens_whole(tmp_path):
    members = members_of(SAMPLES)
    random.Random(0).shuffle(members)
    for name, data in members:
        (tmp_path / name).write_bytes(data)
    for flag, some in (("cf", members[:40]), ("rf", members[40:])):
        subprocess.run(
            ["tar", flag, "a.tar", *(name for name, _ in some)], cwd=tmp_path, check=True
        )
    assert sorted(read_all(tmp_path)) == sorted(loaded(wdsload.open(tmp_path))) == SAMPLES


def test_labels_after_the_images_are_indexed_and_verified(tmp_path, capsys):
    path = write(tmp_path / "a.tar", labels_last(SAMPLES))
    for command in ("verify", "index", "verify"):
        assert run(command, tmp_path) == 0
        assert "30 samples" in capsys.readouterr().out
    assert read_all(tmp_path) == read_all(path) == SAMPLES
    path.write_bytes(path.read_bytes().replace(b"text 6", b"edit 6"))
    assert run("verify", tmp_path) == 1
    assert "'s00006': field 'txt' fails its checksum" in capsys.readouterr().out


def test_streaming_such_a_tar_advises_the_index(tmp_path):
    write(tmp_path / "a.tar", labels_last(SAMPLES))
    with pytest.raises(DataError, match="index=True") as raised:
        list(wdsload.open(tmp_path, index=False, count=30))
    assert "skip" not in str(raised.value)


@pytest.mark.parametrize("run_length", [None, 1, 50])
def test_remote_fields_that_lie_apart_are_fetched_once_in_few_requests(proxy, s3, run_length):
    samples = [(f"s{n:03d}", {"bin": b"%4d" % n * 2000, "cls": b"%d" % n}) for n in range(400)]
    url, data = s3.url(), tar_bytes(labels_last(samples), tarfile.GNU_FORMAT)
    Store(s3.options).write(f"{url}/a.tar", data)
    pipeline = wdsload.open(url, storage_options=proxy.options | {"stall_timeout": 30})
    proxy.log.clear()
    assert sorted(loaded(pipeline.shuffle(run=run_length) if run_length else pipeline)) == samples
    assert sum(request.bytes for request in proxy.log) < 1.1 * len(data)
    assert len(proxy.log) < 20


def test_a_damaged_remote_field_spoils_only_its_own_sample():
    url, data = "memory://apart/a.tar", tar_bytes(labels_last(SAMPLES))
    Store().write(url, data)
    pipeline = wdsload.open(url, on_error="skip")
    Store().write(url, data.replace(b"text 6", b"edit 6"))
    assert loaded(pipeline) == SAMPLES[:6] + SAMPLES[7:]


def test_skipping_damage_keeps_no_sample_that_lost_a_distant_field(tmp_path):
    path = write(tmp_path / "a.tar", labels_last(SAMPLES))
    path.write_bytes(path.read_bytes().partition(b"s00020.cls")[0])
    assert read_all(path, on_error="skip") == SAMPLES[:20]


@pytest.mark.parametrize("fields", ["txt cls cls", "txt txt cls"])
def test_files_that_could_belong_to_either_of_two_samples_are_refused(tmp_path, fields):
    members = [m for n, f in enumerate(fields.split()) for m in ((f"a.{f}", b""), (f"{n}.x", b""))]
    with pytest.raises(DataError, match=r"'a': it is unclear.*make it again"):
        opened(write(tmp_path / "a.tar", members))


def test_an_index_that_left_such_samples_out_stays_valid_until_it_is_renewed(tmp_path):
    path = write(tmp_path / "a.tar", members_of(SAMPLES[:2]) + [("x", b"")] * 56)
    index_dataset(tmp_path, store=Store())
    document = json.loads((tmp_path / "shardindex.json").read_text())
    document["splits"]["train"]["losses"] = ["a.tar, at sample 's00002': its fields lie apart"]
    (tmp_path / "shardindex.json").write_text(json.dumps(document))
    apart = [(name, b"") for name, _ in labels_last(SAMPLES[2:])]
    write(path, members_of(SAMPLES[:2]) + apart)
    assert read_all(tmp_path) == SAMPLES[:2]
    assert index_dataset(tmp_path, store=Store()).splits == {"train": 30}


@pytest.mark.parametrize("shards", [1, 3])
def test_keys_with_dots_open_when_they_would_pass_the_field_limit(tmp_path, shards, caplog):
    samples = [(f"take {n}.{n} final", {"cls": b"1", "txt": b"%d" % n}) for n in range(600)]
    for shard in range(shards):
        write(
            tmp_path / f"{shard}.tar", members_of(samples[shard * 600 // shards :][: 600 // shards])
        )
    assert read_all(tmp_path) == samples
    assert 'group="last_dot"' in caplog.text
    assert run("index", tmp_path) == 0
    caplog.clear()
    assert read_all(tmp_path) == read_all(tmp_path / "*.tar", group="last_dot") == samples
    assert not caplog.records


def test_many_fields_that_are_no_dotted_keys_are_not_regrouped_unasked(tmp_path):
    members = [(f"page{n}.{f}", b"") for n in range(1100) for f in (f"{n}.jpg", "json")]
    with pytest.raises(DataError, match=r'1,024 different.*group="last_dot"'):
        opened(write(tmp_path / "a.tar", members))
    assert opened(tmp_path, group="last_dot").count == 2200


PAIRS = [(f"./pairs.v1/s{n}", {"after.txt": b"a%d" % n, "before.txt": b"b"}) for n in range(3)]


@pytest.fixture
def folders(tmp_path):
    members = [(f"{key}/{name}", data) for key, fields in PAIRS for name, data in fields.items()]
    junk = [("./pairs.v1", tarfile.DIRTYPE, ""), ("./pairs.v1/s0/._after.txt", b"")]
    return write(tmp_path / "a.tar", [("./notes.txt", b""), *junk, *members])


def test_a_folder_for_each_sample(folders, caplog):
    assert len(wdsload.open(folders)) == 7
    assert loaded(wdsload.open(folders, group="folder")) == PAIRS
    assert "notes.txt' lies in no folder" in caplog.text
    streamed = wdsload.open(folders, group="folder", index=False, count=3)
    assert [sample["after.txt"] for sample in streamed] == [b"a0", b"a1", b"a2"]


def test_the_manifest_remembers_the_grouping(folders, tmp_path):
    assert run("index", tmp_path) == 0
    with pytest.raises(UsageError, match=f"`wdsload index {tmp_path} --group folder`"):
        opened(tmp_path, group="folder")
    assert run("index", tmp_path, "--group", "folder") == 0
    assert read_all(tmp_path) == read_all(tmp_path, group="folder") == PAIRS
    assert [s["__key__"] for s in wdsload.open(tmp_path, index=False)] == [k for k, _ in PAIRS]
    assert opened(folders).count == 7
    (tmp_path / "b.tar").write_bytes(folders.read_bytes())
    assert (run("index", tmp_path), run("verify", tmp_path)) == (0, 0)
    assert read_all(tmp_path) == PAIRS * 2
    assert run("index", tmp_path, "--group", "first_dot") == 0
    assert opened(tmp_path).count == 14


def test_a_grouping_that_cannot_apply_is_refused(tmp_path):
    write_packed(tmp_path, SAMPLES)
    for place, error in ((tmp_path, UsageError), (tmp_path / "*.tar", DataError)):
        with pytest.raises(error, match='Leave out group="folder"'):
            opened(place, group="folder")
    with pytest.raises(UsageError, match="group is"):
        wdsload.open(tmp_path, group="dir", index=False)
