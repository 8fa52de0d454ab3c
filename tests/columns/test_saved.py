"""A saved selection opens as the pipeline that it was, and is never more than data."""

import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload
from tests.support.datasets import keys, write, write_numbers
from tests.support.packing import make_photos, run
from tests.support.promises import check_promises
from wdsload.columns.sql import expression as conditions
from wdsload.errors import ChangedError
from wdsload.format import bitmap_file
from wdsload.plan import bitmap


@pytest.fixture
def data(tmp_path):
    return wdsload.open(write_numbers(tmp_path / "data", 40, 15))


def keys_of(pipeline):
    return [sample["__key__"] for sample in pipeline]


def edit(folder, change):
    document = json.loads((folder / "selection.json").read_text())
    change(document)
    (folder / "selection.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    "choose",
    [
        lambda d: d,
        lambda d: d.where("cls % 3 > 0").split(by="key", a=0.7, b=0.3)["a"],
        lambda d: d.select([31, 2, 9, 2]).repeat(2),
    ],
)
def test_it_has_the_same_order_and_the_same_states(data, tmp_path, choose, monkeypatch):
    chosen = choose(data)
    chosen.shuffle().decode().save(tmp_path / "saved")
    monkeypatch.setattr(conditions, "query", None)
    for url in tmp_path / "saved", tmp_path / "saved" / "selection.json":
        saved = pickle.loads(pickle.dumps(wdsload.open(url)))
        assert list(saved) == list(chosen)
        assert keys_of(saved.shuffle(seed=3)) == keys_of(chosen.shuffle(seed=3))
    assert saved.batch(2).load().state_dict() == chosen.batch(2).load().state_dict()


def test_the_promises_hold_for_a_selection_in_a_bucket(s3, tmp_path):
    source, url = s3.upload(write_numbers(tmp_path, 40, 15)), s3.url()
    wdsload.open(source, storage_options=s3.options).where("cls % 2 = 1").save(url)
    saved = wdsload.open(url, storage_options=s3.options).shuffle().decode(label="cls")
    check_promises(lambda size: saved.batch(global_size=size), keys(40)[1::2])


def test_joins_of_every_kind_are_kept_from_any_directory(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"key": keys(40), "a": range(40)}), "side.parquet")
    write("more", ({"__key__": key, "more.txt": key} for key in reversed(keys(40))))
    joined = wdsload.open("data").join("side.parquet").join(wdsload.open("more"))
    joined.join(pa.table({"a": range(40), "b": range(100, 140)}), on="a").where("b > 137").save("s")
    monkeypatch.chdir("/")
    saved = wdsload.open(tmp_path / "s").decode(more="more.txt").attach("a", "b")
    assert saved[1] == {"__key__": "s0039", "more": "s0039", "a": 39, "b": 139}
    saved.where("a = 38").save(tmp_path / "again")
    assert wdsload.open(tmp_path / "again").table("b", "more.txt").to_pylist() == [
        {"b": 138, "more.txt": "s0038"}
    ]


@pytest.mark.parametrize("table", ["all.parquet", "{shard}.parquet", "a*.parquet"])
def test_a_joined_file_that_is_gone_takes_only_its_own_columns(data, tmp_path, table):
    files = [tmp_path / f"{name}.parquet" for name in ("all", *(f"train-00000{n}" for n in "012"))]
    for file in files:
        pq.write_table(pa.table({"key": keys(40), "a": range(40), "txt": ["new"] * 40}), file)
    data.join(tmp_path / table).where("a > 30").save(tmp_path / "s")
    for file in files:
        file.unlink()
    assert run("select", tmp_path / "s", tmp_path / "less", "--where", "cls < 34") == 0
    saved = pickle.loads(pickle.dumps(wdsload.open(tmp_path / "less")))
    assert keys_of(saved.where("cls > 31").filter(lambda m: m.cls != 33)) == ["s0032"]
    assert run("inspect", tmp_path / "s") == 0
    for condition in "a > 0", "txt = 'new'":  # never the stored captions in place of the table's
        with pytest.raises(FileNotFoundError, match=r"\.parquet"):
            saved.where(condition)


def test_only_the_needed_blocks_of_a_large_bitmap_are_fetched(s3):
    store, url, limit = wdsload.storage.Store(s3.options), s3.url(), 400 * bitmap.STRIP + 5
    numbers = np.flatnonzero(np.random.default_rng(0).random(limit) < 0.3)
    builder = bitmap.BitmapBuilder(limit)
    builder.add(numbers)
    file, checksum = bitmap_file.encode(builder.finish())
    store.write(url, file)
    stored = bitmap_file.StoredBitmap(store, url, limit, builder.digest, checksum)
    kept = bitmap.Kept(wdsload.plan.selection.Everything(limit, 0, ""), stored)
    entries = np.array([len(numbers) - 1, 0, 777_777])
    assert kept.resolve(entries, 0).number.tolist() == numbers[entries].tolist()
    assert store.counters()["bytes"] < len(file) / 8


def test_appended_shards_leave_it_alone_and_changed_ones_are_refused(data, tmp_path):
    data.where("cls >= 38").save(tmp_path / "saved")
    state = wdsload.open(tmp_path / "saved").batch(1).load().state_dict()
    write(tmp_path / "data", [{"__key__": "new", "cls": 99}], append=True)
    assert keys_of(wdsload.open(tmp_path / "saved")) == ["s0038", "s0039"]
    wdsload.open(tmp_path / "saved").batch(1).load().load_state_dict(state)
    write(
        tmp_path / "data",
        ({"__key__": k, "cls": 0} for k in keys(40)),
        max_count=15,
        overwrite=True,
    )
    with pytest.raises(ChangedError, match="no longer the data"):
        wdsload.open(tmp_path / "saved")


def test_moved_data_is_found_again_as_advised(data, tmp_path):
    data.select([3]).save(tmp_path / "saved")
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match='correct "urls"'):
        wdsload.open(tmp_path / "saved")
    edit(tmp_path / "saved", lambda document: document["source"].update(urls=[str(moved)]))
    assert keys_of(wdsload.open(tmp_path / "saved")) == ["s0003"]


@pytest.mark.parametrize("url", ["pipe:touch {}", "/x.tar::pipe:touch {}", "{{pipe,}}:touch {}"])
@pytest.mark.parametrize("where", ["source", "index_dir", "join"])
def test_a_command_in_it_is_never_run(data, tmp_path, url, where):
    data.save(tmp_path / "saved")
    urls = [url.format(tmp_path / "ran")]
    changes = {
        "source": lambda document: document["source"].update(urls=urls),
        "index_dir": lambda document: document["source"].update(index_dir=urls[0]),
        "join": lambda document: document["joins"].append({"on": [["key", "key"]], "urls": urls}),
    }
    edit(tmp_path / "saved", changes[where])
    with pytest.raises(wdsload.DataError, match="names a command"):
        wdsload.open(tmp_path / "saved")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda document: document.update(selection_version=3), "Upgrade wdsload"),
        (lambda document: document["source"].update(urls=["${HOME}/x"]), "environment variable"),
        (lambda document: document.update(count=7), "claims 7 entries"),
        (lambda document: document.pop("joins"), "'joins' is missing"),
        (lambda document: document["bitmap"].update(file="../x"), "not a file beside it"),
    ],
)
def test_a_damaged_document_is_refused(data, tmp_path, change, expected):
    data.save(tmp_path / "saved")
    edit(tmp_path / "saved", change)
    with pytest.raises(wdsload.DataError, match=expected):
        wdsload.open(tmp_path / "saved")


def test_no_flipped_or_lost_byte_of_the_bitmap_gives_other_samples(data, tmp_path):
    data.where("cls % 3 = 0").save(tmp_path / "saved")
    (path,) = (tmp_path / "saved").glob("*.bits")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for content in *flipped, whole[:-1], b"":
        path.write_bytes(content)
        bitmap_file._fetched.clear()
        bitmap._unpacked.clear()
        try:  # zlib has more than one way to spell a run of zeros
            found = wdsload.open(tmp_path / "saved").table("index")[0].to_pylist()
        except wdsload.DataError as error:
            assert "is damaged or cut short" in str(error)
        else:
            assert found == list(range(0, 40, 3))


def test_what_cannot_be_saved_is_refused_and_replacing_warns(data, tmp_path, warned):
    others = wdsload.blend({"a": data}, {"a": 1}), data.pack_sequences("cls", 99)
    for pipeline in wdsload.mix([data, data]), data.balance("cls"), data.expand(dict.keys), *others:
        with pytest.raises(
            wdsload.UsageError, match=r"after opening it|before (blend|pack_sequences)"
        ):
            pipeline.save(tmp_path / "saved")
    with pytest.raises(wdsload.UsageError, match="a folder of its own"):
        data.save(tmp_path / "data")
    assert not (tmp_path / "saved").exists()
    for count in 3, 3, 5:
        data.select(range(count)).save(tmp_path / "saved")
    assert len(warned()) == 1 and len(wdsload.open(tmp_path / "saved")) == 5
    with pytest.raises(FileNotFoundError, match="is a saved selection"):
        wdsload.open(tmp_path / "saved", index=False)


def test_shards_are_not_written_over_it(data, tmp_path):
    data.where("cls < 3").save(tmp_path / "saved")
    with pytest.raises(wdsload.UsageError, match="holds a saved selection"):
        write_numbers(tmp_path / "saved", 5, 5)
    assert run("pack", "folder", make_photos(tmp_path / "photos"), tmp_path / "saved") != 0
    assert len(wdsload.open(tmp_path / "saved")) == 3


def test_joined_shards_that_are_gone_are_named_with_a_way_out(data, tmp_path):
    more = write(tmp_path / "more", ({"__key__": key, "more.txt": key} for key in keys(40)))
    data.join(wdsload.open(more)).where("cls > 37").save(tmp_path / "s")
    more.rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=r'The joined shards of .* from "joins"'):
        wdsload.open(tmp_path / "s")
    document = tmp_path / "s" / "selection.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"joins": []}))
    assert keys_of(wdsload.open(tmp_path / "s")) == keys(40)[38:]


def test_csv_cells_keep_the_types_that_they_had_when_it_was_saved(data, tmp_path):
    rows = 's0000,1,"0,5",nan\ns0001,NA,"1,5",2.5\n'
    (tmp_path / "t.csv").write_text(f"key,gap,comma,x\n{rows}")
    data.select([0, 1]).join(tmp_path / "t.csv").save(tmp_path / "s")

    def joined(name):
        return repr(wdsload.open(tmp_path / name).table("gap", "comma", "x").to_pydict())

    assert joined("s") == "{'gap': [1, None], 'comma': ['0,5', '1,5'], 'x': [None, 2.5]}"
    edit(tmp_path / "s", lambda document: document["joins"][0].pop("cell_rules"))
    pickle.loads(pickle.dumps(wdsload.open(tmp_path / "s"))).save(tmp_path / "again")
    for name in "s", "again":
        assert joined(name) == "{'gap': ['1', 'NA'], 'comma': [0.5, 1.5], 'x': [nan, 2.5]}"


def test_a_join_on_nothing_is_a_damaged_selection(data, tmp_path):
    data.join({"key": keys(40), "a": range(40)}).save(tmp_path / "s")
    edit(tmp_path / "s", lambda document: document["joins"][0].update(on=[]))
    with pytest.raises(wdsload.DataError, match="cannot be used: a join names no column"):
        wdsload.open(tmp_path / "s")
