import json
import re
import shlex
import tracemalloc
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload
from tests.support.packing import (
    contents,
    make_tree,
    picture,
    read_metadata,
    read_samples,
    run,
    stored_contents,
)
from tests.support.raw_sources import counts, pack, refusal, write
from wdsload.storage import Store

KAGGLE = "--image", "train_images/{image_id}.jpg", "--label", "label"
TABLE = 'image_id,label,Score,note\n007,dog,0.5,"café, ""red"""\n008,cat,NA,NA\n009,dog,2,\n'
DETAILS = {
    "train_images_007": (b"1", {"image_id": "007", "Score": 0.5, "note": 'café, "red"'}),
    "train_images_008": (b"0", {"image_id": "008", "Score": None, "note": "NA"}),
    "train_images_009": (b"1", {"image_id": "009", "Score": 2, "note": ""}),
}


@pytest.fixture
def table(tmp_path):
    make_tree(tmp_path / "in", [f"train_images/00{number}.jpg" for number in (7, 8, 9)])
    return lambda content, name="train.csv": write(tmp_path / "in" / name, content)


def details(out, split="train"):
    samples = read_samples(out, split).items()
    return {key: (fields.get("cls"), json.loads(fields["json"])) for key, fields in samples}


def write_parquet(path, columns, features=None, **options):
    data = pa.table(columns)
    if features:
        described = json.dumps({"info": {"features": features}})
        data = data.replace_schema_metadata({"huggingface": described})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(data, path, **options)
    return path


def hub_parquet(path, labels, first=0, **options):
    images = [{"bytes": picture(first + n), "path": f"{first + n}.jpg"} for n in range(len(labels))]
    features = {
        "image": {"_type": "Image"},
        "kind": {"_type": "ClassLabel", "names": ["zebra", "ant"]},
    }
    return write_parquet(path, {"image": images, "kind": labels}, features, **options)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My photos\n\n" + TABLE.replace("008", ",,,\n008"),
        TABLE.replace(",", ";").replace("café;", "café,"),
        TABLE.replace(",", "\t").replace("café\t", "café,").replace("label", "LABEL"),
    ],
)
def test_a_kaggle_table(tmp_path, table, content):
    out = pack("table", table(content), tmp_path / "out", *KAGGLE)
    assert details(out) == DETAILS
    assert read_metadata(out) == {"classes": ["cat", "dog"]}
    image = tmp_path / "in" / "train_images" / "008.jpg"
    assert read_samples(out)["train_images_008"]["jpg"] == image.read_bytes()


@pytest.mark.parametrize("header", ["image_id", "image"])
def test_the_advice_names_the_pattern_that_works(tmp_path, table, capsys, header):
    source = table(TABLE.replace("image_id", header))
    make_tree(
        tmp_path / "in", ["test_images/007.jpg", "test_images/008.jpg", "test_images/009.jpg"]
    )
    said = refusal(capsys, "table", source, tmp_path / "out")
    flags = shlex.split(re.search(r"Add (.*)\.$", said)[1])
    assert read_samples(pack("table", source, tmp_path / "out", *flags)).keys() == DETAILS.keys()


def test_a_competition_folder_gives_train_and_an_unlabelled_test(tmp_path, table, capsys):
    table(TABLE)
    table("image_id\n1\n", "test.csv")
    table("image_id,label\n1,dog\n", "sample_submission.csv")
    make_tree(tmp_path / "in", ["test_images/001.jpg"])
    flags = "--image", "{split}_images/{image_id:03}.jpg", "--label", "label"
    out = pack("table", tmp_path / "in", tmp_path / "out", *flags)
    assert (details(out), details(out, "test")) == (
        DETAILS,
        {"test_images_001": (None, {"image_id": "1"})},
    )
    said = capsys.readouterr().err
    assert "sample_submission.csv" in said and "no cls, for 1 of the rows" in said


@pytest.mark.parametrize(
    ("labels", "ids", "classes"),
    [
        (["10", "2", "0"], [b"10", b"2", b"0"], None),
        (["10.0", "NA", " 2"], [b"10", None, b"2"], None),
        (["1.000E+01", "2.0e+00", "0"], [b"10", b"2", b"0"], None),
        (["True", "false", ""], [b"1", b"0", None], None),
        (["none", "mild", ""], [b"1", b"0", None], ["mild", "none"]),
    ],
)
def test_labels(tmp_path, table, labels, ids, classes):
    rows = "".join(f"00{7 + n},{label}\n" for n, label in enumerate(labels))
    out = pack("table", table("image_id,label\n" + rows), tmp_path / "out", *KAGGLE)
    assert [label for _, (label, _) in sorted(details(out).items())] == ids
    assert read_metadata(out).get("classes") == classes


def test_a_score_is_no_class_and_the_advice_keeps_it(tmp_path, table, capsys):
    source = table("image_id,label\n007,0.25\n008,1\n")
    assert "Leave out --label" in refusal(capsys, "table", source, tmp_path / "out", *KAGGLE)
    out = pack("table", source, tmp_path / "out", *KAGGLE[:2])
    assert details(out)["train_images_007"] == (None, {"image_id": "007", "label": 0.25})


@pytest.mark.parametrize("inside", [True, False])
def test_hugging_face_image_folders_need_no_flags(tmp_path, inside):
    source = make_tree(tmp_path / "in", ["train/a.png", "train/a_edges.png", "test/b.jpg"])
    start = {"train": "", "test": ""} if inside else {"train": "train/", "test": "test/"}
    first = {"file_name": start["train"] + "a.png", "text": "a cat", "objects": {"bbox": [[1, 2]]}}
    first["edges_file_name"] = start["train"] + "a_edges.png"
    second = '{"file_name": "%sb.jpg", "text": "é", "score": NaN}' % start["test"]  # noqa: UP031
    if inside:
        write(source / "train" / "metadata.jsonl", json.dumps(first))
        write(source / "test" / "metadata.jsonl", second)
    else:
        source = write(source / "metadata.jsonl", f"{json.dumps(first)}\n\n{second}\n")
    out = pack("table", source, tmp_path / "out")
    [train], [test] = read_samples(out).values(), read_samples(out, "test").values()
    assert (train.keys(), train["txt"]) == ({"png", "edges.png", "txt", "json"}, b"a cat")
    assert json.loads(train["json"]).items() >= first.items()
    assert (test["txt"].decode(), json.loads(test["json"])["score"]) == ("é", None)


def test_hugging_face_parquet_needs_no_flags_and_is_shuffled_across_files(tmp_path):
    hub_parquet(tmp_path / "in/data/train-00000-of-00002.parquet", [0] * 20, row_group_size=8)
    hub_parquet(tmp_path / "in/data/train-00001-of-00002.parquet", [1] * 20, 20)
    hub_parquet(tmp_path / "in/data/test-00000-of-00001.parquet", [-1], 40)
    out = pack("table", tmp_path / "in", tmp_path / "out", "--max-count", 10)
    assert read_metadata(out) == {"classes": ["zebra", "ant"]}
    found = read_samples(out)
    assert {key: (s["jpg"], s["cls"]) for key, s in found.items()} == {
        str(n): (picture(n), b"%d" % (n // 20)) for n in range(40)
    }
    assert {sample["cls"] for sample in list(found.values())[:10]} == {b"0", b"1"}
    assert details(out, "test") == {"40": (None, {"image": "40.jpg", "kind": -1})}
    assert not list(out.glob(".*"))
    assert wdsload.open(out).decode(image="jpg")[0]["image"].size == (24, 16)


def test_every_embedded_column_is_kept_and_named_by_its_content(tmp_path):
    photo, mask = picture(1, "WEBP"), picture(2, "PNG")
    columns = {
        "Paper": [{"bytes": b"%PDF", "path": "a.pdf"}],
        "label": [{"bytes": mask, "path": "wrong.jpg"}],
        "img": [photo],
    }
    out = pack("table", write_parquet(tmp_path / "a.parquet", columns), tmp_path / "out")
    [sample] = read_samples(out).values()
    del sample["json"]
    assert sample == {"webp": photo, "label.png": mask, "paper.pdf": b"%PDF"}


def test_embedded_images_do_not_pile_up_in_memory(tmp_path):
    photo = picture(size=(400, 300), quality=100)
    images = [photo + bytes(n) for n in range(128)]
    source = write_parquet(tmp_path / "a.parquet", {"image": images}, write_batch_size=4)
    pack("table", hub_parquet(tmp_path / "warm.parquet", [0]), tmp_path / "warm")
    tracemalloc.start()
    pack("table", source, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 * len(photo) / 2


def test_the_bytes_are_the_same_on_any_workers_and_storage(tmp_path, s3):
    source = hub_parquet(tmp_path / "a.parquet", [0, 1] * 6)
    out = pack("table", source, tmp_path / "out", "--max-count", 5)
    flags = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    flags += "--scratch", tmp_path / "scratch", "--max-count", 5, "--workers", 2
    assert run("pack", "table", source, url := s3.url(), *flags) == 0
    assert stored_contents(Store(s3.options), url) == contents(out)
    assert not (tmp_path / "scratch").exists()


def test_an_interrupted_pack_continues(tmp_path, monkeypatch, capsys):
    source = hub_parquet(tmp_path / "a.parquet", [0, 1] * 6)
    flags = "--max-count", 5, "--workers", 1
    with monkeypatch.context() as patch:
        patch.setattr("wdsload.pack.destination.Destination.publish", lambda *_: 1 / 0)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)  # a kill leaves the spool
        with pytest.raises(ZeroDivisionError):
            run("pack", "table", source, tmp_path / "out", *flags)
    out = pack("table", source, tmp_path / "out", *flags)
    assert "3 of 3 shards are already written" in capsys.readouterr().err
    assert contents(out) == contents(pack("table", source, tmp_path / "whole", *flags))
    assert not list(out.glob(".*"))


def test_bad_rows_are_named_together_or_left_out(tmp_path, table, capsys):
    write(tmp_path / "in" / "train_images" / "008.jpg", "junk")
    source = table(TABLE + "010,cat\n,cat\n011,cat,1,a,b\n")
    said = refusal(capsys, "table", source, tmp_path / "out", *KAGGLE)
    for part in (
        "4 bad",
        "line 3, train_images/008",
        "010.jpg: there is no such",
        "line 6",
        "line 7",
    ):
        assert part in said
    out = pack("table", source, tmp_path / "out", *KAGGLE, "--on-error", "skip")
    assert counts(out) == {"train": 2}


def test_bad_embedded_images_leave_nothing_behind(tmp_path, capsys):
    images = [picture(), picture()[:-40], None, b"text"]
    source = write_parquet(tmp_path / "a.parquet", {"image": images})
    said = refusal(capsys, "table", source, tmp_path / "deep" / "out")
    assert all(f"a.parquet, row {row}" in said for row in (1, 2, 3))
    assert not (tmp_path / "deep").exists()


@pytest.mark.parametrize(
    ("name", "content", "flags", "cause"),
    [
        ("a.xlsx", "", (), ".csv"),
        ("a.parquet", "version https://git-lfs", (), "git lfs pull"),
        ("a.csv", "", (), "is empty"),
        ("a.csv", "image\n", (), "no usable rows"),
        ("a.csv", "image,a,a\n", (), "two columns"),
        ("a.csv", "image\nhttp://127.0.0.1/a.jpg\n", (), "img2dataset"),
        ("a.csv", TABLE, (*KAGGLE[:3], "lable"), "Did you mean 'label'?"),
        ("a.jsonl", '{"id": 1}', ("--image", "{di}.jpg"), "no column 'di'"),
    ],
)
def test_faulty_tables(tmp_path, table, capsys, name, content, flags, cause):
    assert cause in refusal(capsys, "table", table(content, name), tmp_path / "out", *flags)


def test_a_decimal_keeps_all_its_digits(tmp_path):
    price = "0.12345678901234567890123"
    source = write_parquet(tmp_path / "a.parquet", {"image": [picture()], "p": [Decimal(price)]})
    [sample] = read_samples(pack("table", source, tmp_path / "out")).values()
    assert price.encode() in sample["json"]


def test_several_configs_are_not_merged(tmp_path, capsys):
    for config in "small", "large":
        hub_parquet(tmp_path / "in" / config / "train-00000-of-00001.parquet", [0])
    assert "several tables" in refusal(capsys, "table", tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(("other", "warns"), [("7", True), ("0.125", False)])
def test_a_point_that_may_separate_thousands_is_pointed_out(tmp_path, table, capsys, other, warns):
    source = table(f"image_id;label;votes\n007;a;1\n008;b;1.200\n009;a;{other}\n")
    pack("table", source, tmp_path / "out", *KAGGLE)
    assert ("line 3: 'votes' is '1.200'" in capsys.readouterr().err) == warns


def test_where_sees_the_other_columns(tmp_path, table):
    data = wdsload.open(pack("table", table(TABLE), tmp_path / "out", *KAGGLE))
    kept = data.where("json.Score > 1 OR json.image_id = '008'")
    assert sorted(sample["__key__"] for sample in kept) == ["train_images_008", "train_images_009"]


def test_the_advice_for_a_folder_fits_all_its_tables(tmp_path, table, capsys):
    table(TABLE)
    table("image_id\na\n", "test.csv")
    source = make_tree(tmp_path / "in", ["test_images/a.jpg"])
    said = refusal(capsys, "table", source, tmp_path / "out")
    flags = shlex.split(re.search(r"Add (.*)\.$", said)[1])
    assert counts(pack("table", source, tmp_path / "out", *flags)) == {"train": 3, "test": 1}


def test_several_class_columns_get_a_warning_with_the_flag(tmp_path, capsys):
    columns = {"img": [picture(0)], "fine": [1], "coarse": [0]}
    features = {name: {"_type": "ClassLabel", "names": ["z", name]} for name in ("fine", "coarse")}
    source = write_parquet(tmp_path / "a.parquet", columns, features | {"img": {"_type": "Image"}})
    pack("table", source, tmp_path / "out")
    flags = shlex.split(re.search(r"add: (.*)", capsys.readouterr().err)[1])
    assert read_metadata(pack("table", source, tmp_path / "out", *flags)) == {
        "classes": ["z", "fine"]
    }
    assert "warning" not in capsys.readouterr().err
