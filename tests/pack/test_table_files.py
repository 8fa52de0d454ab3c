"""Tables of videos, sounds, lists of files, text alone and several labels."""

import io
import json
import re
import shlex
import wave
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload
from tests.support.films import film
from tests.support.packing import make_tree, picture, read_metadata, read_samples, run
from tests.support.raw_sources import counts, pack, refusal, write

TURNS = [{"from": "human", "value": "Hello"}]


def sound(seconds=0.1):
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(bytes(int(16000 * seconds)))
    return file.getvalue()


def rows_file(path, rows):
    return write(path, json.dumps(rows, indent=1))


def parquet(path, columns, features=None):
    described = json.dumps({"info": {"features": features or {}}})
    pq.write_table(pa.table(columns).replace_schema_metadata({"huggingface": described}), path)
    return path


def advised(capsys, source, out, *flags):
    said = refusal(capsys, "table", source, out, *flags)
    return pack("table", source, out, *flags, *shlex.split(re.search(r"Add (.*)\.$", said)[1]))


def paths(out):
    return sorted(sample["path"] or "" for sample in wdsload.open(out).attach("path"))


def test_kinetics_packs_by_the_advice_and_in_segments(tmp_path, capsys):
    film(video := tmp_path / "train/hop/-a_b_000010_000020.mp4", times=range(0, 2000, 100))
    source = write(
        tmp_path / "k.csv", "label,youtube_id,time_start,time_end,split\nhop,-a_b,10,20,train\n"
    )
    [sample] = read_samples(advised(capsys, source, tmp_path / "out")).values()
    assert (sample["mp4"], sample["cls"]) == (video.read_bytes(), b"0")
    out = advised(
        capsys, source, tmp_path / "cut", "--segment", 1, "--transcode", "--short-side", 32
    )
    assert paths(out) == ["train/hop/-a_b_000010_000020.mp4"] * 2
    assert len(wdsload.open(out).where("height = 32 AND cls = 0")) == 2


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_a_list_without_a_header_keeps_its_first_row(tmp_path, capsys, separator):
    make_tree(tmp_path, {"hot dog/a.wav": sound(), "b.wav": sound()})
    source = write(tmp_path / "a.txt", f"hot dog/a.wav{separator}3\r\nb.wav{separator}1\r\n")
    assert "--columns path,label" in refusal(capsys, "table", source, tmp_path / "out")
    samples = read_samples(pack("table", source, tmp_path / "out", "--columns", "path,label"))
    assert {key: s["cls"] for key, s in samples.items()} == {"hot_dog_a": b"3", "b": b"1"}


def test_common_voice_keeps_its_sentences_and_cannot_be_cut(tmp_path, capsys):
    source = make_tree(tmp_path / "in", {f"clips/{n}.wav": sound() for n in range(3)})
    for n, name in enumerate(["train", "test", "validated"]):
        write(source / f"{name}.tsv", f'client_id\tpath\tsentence\nc{n}\t{n}.wav\t"Hi," I said\n')
    out = advised(capsys, source, tmp_path / "out")
    assert counts(out) == {"train": 1, "test": 1}
    assert read_samples(out)["clips_0"]["txt"] == b'"Hi," I said'
    flags = "--file", "clips/{path}", "--segment", 1
    assert "a transcript" in refusal(capsys, "table", source, tmp_path / "cut", *flags)


@pytest.mark.parametrize(
    ("flags", "doubted"), [(("--segment", 1), "said, box"), (("--short-side", 32), "box")]
)
def test_further_columns_go_to_changed_files_only_if_asked(tmp_path, capsys, flags, doubted):
    film(tmp_path / "1.mp4", times=range(0, 2000, 100))
    row = {"path": "1.mp4", "labels": ["a", "b"]}
    pack("table", rows_file(tmp_path / "a.json", [row]), tmp_path / "plain", *flags)
    row |= {"said": "Hello", "box": [1, 2, 30, 40]}
    command = "table", rows_file(tmp_path / "a.json", [row]), tmp_path / "out", *flags
    assert re.search(rf"\({doubted}\).* add --copy-columns", refusal(capsys, *command))
    for sample in read_samples(pack(*command, "--copy-columns")).values():
        assert json.loads(sample["json"]) == row


def test_embedded_sounds_and_videos_are_checked_and_named_by_their_content(tmp_path, capsys):
    film(video := tmp_path / "a.mp4", times=range(0, 300, 100))
    files = [(sound(2), "x/a.mp3"), (video.read_bytes(), None), (sound()[:-500], "cut.wav")]
    cells = [{"bytes": data, "path": name} for data, name in files]
    source = parquet(tmp_path / "a.parquet", {"clip": cells, "labels": [["a", "b"], [], []]})
    assert "row 2, cut.wav" in refusal(capsys, "table", source, tmp_path / "out")
    samples = read_samples(pack("table", source, tmp_path / "out", "--on-error", "skip"))
    assert (samples["x_a"]["wav"], samples["a_1"]["mp4"]) == (files[0][0], files[1][0])
    out = pack("table", source, tmp_path / "cut", "--on-error", "skip", "--segment", 1)
    assert paths(out).count("x/a.mp3") == 2


def test_conversations_have_one_image_a_list_or_none(tmp_path):
    make_tree(tmp_path, {f"data/{n}.jpg": picture(n) for n in range(12)})
    many = [f"{n}.jpg" for n in range(11, -1, -1)]
    rows = [{"id": 1, "image": "3.jpg"}, {"id": "b", "image": many}, {"id": "c"}]
    source = rows_file(tmp_path / "a.json", [row | {"conversations": TURNS} for row in rows])
    out = pack("table", source, tmp_path / "out", "--image", "data/{image}")
    samples = wdsload.open(out).decode(images=("*.jpg", bytes), row="json")
    assert {s["row"]["id"]: s["images"] for s in samples} == {
        1: [picture(3)],
        "b": [picture(n) for n in range(11, -1, -1)],
        "c": [],
    }


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"label": "cat"}, "is empty"),
        ({"conversations": [{"from": "human", "value": "<image>\nHi"}]}, "has <image>"),
        ({"conversations": TURNS, "video": "a.mp4"}, "'video' names a file"),
    ],
)
def test_a_row_that_seems_to_need_a_file_is_bad_without_one(tmp_path, capsys, row, cause):
    source = rows_file(make_tree(tmp_path, ["a.jpg"]) / "a.json", [{"image": "a.jpg"}, row])
    assert cause in refusal(capsys, "table", source, tmp_path / "out")
    assert counts(pack("table", source, tmp_path / "out", "--optional-files")) == {"train": 2}
    flags = "--optional-files", "--image", "wrong/{image}", "--on-error", "skip"
    assert "none of its files exists" in refusal(capsys, "table", source, tmp_path / "b", *flags)


def test_text_alone_needs_a_flag_only_where_files_may_be_meant(tmp_path, capsys):
    source = parquet(tmp_path / "a.parquet", {"text": ["good"], "label": [1]})
    [sample] = read_samples(pack("table", source, tmp_path / "out")).values()
    assert sample == {"txt": b"good", "cls": b"1", "json": b'{"label": 1}'}
    source = write(tmp_path / "b.csv", "id,text\n7,a cat\n")
    assert "--no-files" in refusal(capsys, "table", source, tmp_path / "b")
    assert (
        read_samples(pack("table", source, tmp_path / "b", "--no-files"))["b_0"]["txt"] == b"a cat"
    )


def test_hugging_face_lists_of_files(tmp_path):
    row = {"file_name": "0.jpg", "views_file_names": ["1.jpg", "2.png"]}
    source = rows_file(make_tree(tmp_path, ["0.jpg", "1.jpg", "2.png"]) / "a.json", [row])
    [sample] = read_samples(pack("table", source, tmp_path / "out")).values()
    assert sample.keys() == {"jpg", "views.0.jpg", "views.1.png", "json"}
    cells = [{"bytes": picture(n), "path": None} for n in range(2)]
    source = parquet(tmp_path / "a.parquet", {"images": [cells, []], "q": ["a", "b"]})
    samples = wdsload.open(pack("table", source, tmp_path / "b")).decode(all=("*.jpg", bytes))
    assert sorted(sample["all"] for sample in samples) == [[], [picture(0), picture(1)]]


def test_a_star_gives_each_row_its_own_files_in_order(tmp_path, capsys):
    names = ["f/1_2.jpg", "f/1_10.jpg", "f/10_1.jpg", "f/[a]_1.jpg", "f/1_deep/3.jpg"]
    make_tree(tmp_path, {name: picture(n) for n, name in enumerate(names)})
    source = write(tmp_path / "a.csv", "id\n1\n10\n[a]\n*\n")
    assert "two rows" in refusal(capsys, "table", source, tmp_path / "o", "--image", "f/{id}*.jpg")
    source = write(tmp_path / "a.csv", "id\n1\n10\n[a]\n7\n")
    flags = "--image", "f/{id}_*.jpg"
    assert "f/7_*.jpg: there is no" in refusal(capsys, "table", source, tmp_path / "o", *flags)
    out = pack("table", source, tmp_path / "o", *flags, "--on-error", "skip")
    samples = wdsload.open(out).decode(images=("*.jpg", bytes), row="json")
    found = {sample["row"]["id"]: sample["images"] for sample in samples}
    assert found == {"1": [picture(0), picture(1)], "10": [picture(2)], "[a]": [picture(3)]}


def test_a_zip_packs_as_its_folder_does(tmp_path, capsys):
    source = make_tree(tmp_path / "in", ["set/images/a.jpg", "set/images/b.jpg"])
    write(source / "set/train.csv", "id,label\na,cat\n")
    parquet(source / "set/test.parquet", {"id": ["b"]})
    with zipfile.ZipFile(zipped := tmp_path / "in.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in source.rglob("*.*"):
            archive.write(file, file.relative_to(source))
    out, plain = advised(capsys, zipped, tmp_path / "a"), advised(capsys, source, tmp_path / "b")
    for split in "train", "test":
        assert read_samples(out, split) == read_samples(plain, split) != {}
    assert paths(out) == ["set/images/a.jpg"]
    assert counts(advised(capsys, zipped / "set/train.csv", tmp_path / "c")) == {"train": 1}


@pytest.mark.parametrize("form", ["list", "lines"])
def test_json_is_read_in_pieces(tmp_path, monkeypatch, capsys, form):
    monkeypatch.setattr("wdsload.columns.reader.files.PIECE_BYTES", 7)
    rows = [{"text": "{é}" * n, "n": {"a": [{"b": n}]}} for n in range(20)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    start, between, end = ("[", ",\r\n", "]") if form == "list" else ("", "\r\n", "")
    source = write(tmp_path / "a.json", "\ufeff" + start + between.join(lines) + end)
    samples = wdsload.open(pack("table", source, tmp_path / "out")).decode(text="txt", row="json")
    found = [{"text": s["text"], **s["row"]} for s in samples]
    assert sorted(found, key=lambda row: len(row["text"])) == rows
    lines[12] = lines[12].replace(":", "", 1)
    write(source, start + between.join(lines) + end)
    assert "line 13" in refusal(capsys, "table", source, tmp_path / "b")


@pytest.mark.parametrize(
    ("cells", "flags", "classes"),
    [
        (["rust", "scab rust", "scab"], (), ["rust", "scab"]),
        (["Drama", "War|Drama", "War"], (), ["Drama", "War"]),
        (["gull", "gull, sea lion", "sea lion"], (), ["gull", "sea lion"]),
        (["['a']", "['b' 'a']", "['b']"], (), ["a", "b"]),
        ([["a"], ["b", "a"], ["b"]], (), ["a", "b"]),
        (["a", "b+a", "b"], ("--label-separator", "+"), ["a", "b"]),
        (["0", "1 0", "1"], (), None),
        ([[0], [1, 0], [1]], (), None),
        ([[1, 0], [1, 1], [0, 1]], (), None),
    ],
)
def test_several_labels_batch_as_multi_hot(tmp_path, cells, flags, classes):
    rows = [{"text": str(n), "labels": cell} for n, cell in enumerate(cells)]
    out = pack("table", rows_file(tmp_path / "a.json", rows), tmp_path / "out", *flags)
    assert read_metadata(out).get("classes") == classes
    samples = wdsload.open(out).decode(label="cls.npy", text="txt")
    assert {s["text"]: s["label"].tolist() for s in samples} == {
        "0": [1, 0],
        "1": [1, 1],
        "2": [0, 1],
    }


def test_the_other_tools_understand_several_labels(tmp_path, capsys):
    def packed(name, *names):
        feature = {"_type": "List", "feature": {"_type": "ClassLabel", "names": names}}
        columns = {"text": ["a", "b"], "tags": [[0, 2], [2]]}
        source = parquet(tmp_path / f"{name}.parquet", columns, {"tags": feature})
        return wdsload.open(pack("table", source, tmp_path / name))

    data, other = packed("a", "x", "y", "z", "w"), packed("b", "z", "y", "x", "w")
    assert len(data.where("list_contains(json.tags, 0)")) == 1
    with data.decode(label="cls.npy").batch(2).load(workers=0) as loader:
        [batch] = loader
    assert batch["label"].sum(0).tolist() == [1, 0, 2, 0] and batch["label"].is_floating_point()
    with pytest.raises(wdsload.UsageError, match="list"):
        data.balance("json.tags")
    with pytest.raises(wdsload.UsageError, match="number their classes differently"):
        wdsload.mix([data, other]).decode(label="cls.npy").batch(2).load(workers=0)
    capsys.readouterr()
    assert run("inspect", tmp_path / "a", "--json") == 0
    assert re.search(r'"name": "z",\s*"samples": 2', capsys.readouterr().out)


@pytest.mark.parametrize("labels", [[3, 3, 5], [3, 50_000], ["Cat", "cat"], [0.5, 0.2]])
def test_lists_that_are_no_sets_of_classes_stay_in_json(tmp_path, labels):
    source = rows_file(tmp_path / "a.json", [{"text": "a", "labels": labels}])
    assert read_samples(pack("table", source, tmp_path / "out"))["a_0"].keys() == {"txt", "json"}


@pytest.mark.parametrize("content", ["a_0\na_2\n", "\ufeffa_0,\r\n\r\na_2,\r\n", "id\na_0\na_2"])
def test_a_list_of_ids_needs_no_header(tmp_path, content):
    source = rows_file(tmp_path / "a.json", [{"text": "a"}] * 3)
    data = wdsload.open(pack("table", source, tmp_path / "out"))
    kept = data.join(write(tmp_path / "ids.txt", content)).where("joined.key IS NOT NULL")
    assert sorted(sample["__key__"] for sample in kept) == ["a_0", "a_2"]


def test_a_csv_is_read_in_pieces(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wdsload.columns.reader.files.PIECE_BYTES", 7)
    monkeypatch.setattr("wdsload.columns.reader.files._OBJECTS_AT_ONCE", 2)
    monkeypatch.setattr("wdsload.pack.sources.table.bulky_cells._BULKY_PART_BYTES", 0)
    texts = ["007", "1", "é\nü" * 100, "2", "3"]
    body = "".join(f'{n},"{text}"\n' for n, text in enumerate(texts))
    source = write(tmp_path / "a.csv", f"\ufeffn,note\n{body}".replace("\n", "\r\n"))
    samples = read_samples(
        pack("table", source, tmp_path / "out", "--no-files", "--header")
    ).values()
    rows = sorted((json.loads(sample["json"]) for sample in samples), key=lambda row: row["n"])
    assert rows == [{"n": n, "note": text} for n, text in enumerate(texts)]
    write(source, source.read_bytes() + b"5,\xe9\r\n")
    assert "line 107" in refusal(capsys, "table", source, tmp_path / "b", "--no-files", "--header")


def test_a_title_above_a_list_of_numbers_is_no_id(tmp_path):
    source = rows_file(tmp_path / "a.json", [{"text": "a", "n": n} for n in range(4)])
    data = wdsload.open(pack("table", source, tmp_path / "out"))
    joined = data.join(write(tmp_path / "ids.txt", "My export\nid\n1\n3\n"), on={"json.n": "id"})
    assert len(joined.where("joined.id IS NOT NULL")) == 2


def test_rows_inside_an_object_get_one_message(tmp_path, capsys):
    source = rows_file(tmp_path / "a.json", {"data": [{"text": "a"}]})
    assert "one list of objects" in refusal(capsys, "table", source, tmp_path / "out")


def chat_zip(path):
    """A JSON array in a zip, whose rows have several labels, and a list of files or none."""
    with zipfile.ZipFile(path, "w") as archive:
        for n in range(3):
            archive.writestr(f"{n}.jpg", picture(n))
        rows = [
            {
                "image": [f"{at}.jpg" for at in range(n % 4)],
                "labels": [n % 3, 3],
                "turns": TURNS * n,
            }
            for n in range(9)
        ]
        archive.writestr("rows.json", json.dumps(rows))
    return path


def test_open_says_how_to_pack_parquet(tmp_path):
    with pytest.raises(wdsload.UsageError, match="wdsload pack table"):
        wdsload.open(parquet(tmp_path / "a.parquet", {"text": ["a"]}))


@pytest.mark.parametrize("content", ["b\nkey\nc\nb", "My export\n\nkey\nb\nc\n"])
def test_a_list_keeps_the_ids_above_one_that_is_spelt_as_the_key(tmp_path, content):
    data = wdsload.open(
        pack("folder", make_tree(tmp_path / "in", ["a.jpg", "b.jpg", "c.jpg"]), tmp_path / "out")
    )
    kept = data.join(write(tmp_path / "ids.txt", content)).where("joined.key IS NOT NULL")
    assert sorted(sample["__key__"] for sample in kept) == ["b", "c"]


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_long_cells_wait_on_disk_and_come_back_with_their_rows(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("wdsload.pack.stored.byte_log._HELD_BYTES", 100)
    monkeypatch.setattr("wdsload.columns.reader.files._OBJECTS_AT_ONCE", 4)
    rows = [
        {"n": n, "text": f"{n}é" * size, "turns": [{"from": "human", "value": "a" * size}]}
        for n, size in enumerate([1] * 5 + [70_000] * 2 + [2] * 6 + [70_000])
    ]
    rows[6]["turns"] = None
    source = rows_file(tmp_path / "a.json", rows)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), source := tmp_path / "a.parquet")
    samples = wdsload.open(pack("table", source, tmp_path / "out")).decode(text="txt", row="json")
    assert sorted(({"text": s["text"], **s["row"]} for s in samples), key=lambda r: r["n"]) == rows


def test_stray_quotes_between_bars_are_text(tmp_path):
    source = write(tmp_path / "a.csv", 'a|"Opens here|x\nb|closes here"|y\nc|"Hi," he said|z\n')
    out = pack("table", source, tmp_path / "out", "--columns", "id,text,more", "--no-files")
    texts = sorted(sample["txt"] for sample in read_samples(out).values())
    assert texts == [b'"Hi," he said', b'"Opens here', b'closes here"']


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ("3,Stocks fall on weak news\n4,A new chip is out\n", "label,text"),
        ("Stocks fall on weak news\nA new chip is out\n", "text"),
        ("apple\npear\n", "text"),
        ("Great,pos\nA film that nobody needs,neg\n", "text,label"),
        pytest.param(("a " * 40_000 + "\n") * 2, "text", id="long cells"),
    ],
)
def test_a_text_table_without_a_header_keeps_its_first_row(tmp_path, capsys, rows, columns):
    source = write(tmp_path / "a.csv", rows)
    assert "--columns" in refusal(capsys, "table", source, tmp_path / "out", "--no-files")
    out = pack("table", source, tmp_path / "out", "--no-files", "--columns", columns)
    assert counts(out) == {"train": 2}


@pytest.mark.parametrize("flags", [["--header"], ["--text", "response"]])
def test_a_flag_tells_that_unknown_names_are_a_header(tmp_path, capsys, flags):
    source = write(tmp_path / "a.csv", "prompt,response\nWhat is two and two?,Four\n")
    assert "--header" in refusal(capsys, "table", source, tmp_path / "out", "--no-files")
    assert counts(pack("table", source, tmp_path / "out", "--no-files", *flags)) == {"train": 1}


@pytest.mark.parametrize(("header", "flags"), [("text\n", []), ("", ["--columns", "text"])])
def test_one_column_between_tabs_keeps_its_commas(tmp_path, header, flags):
    source = write(tmp_path / "a.tsv", f'{header}Hello, world; again\n"two\nlines"\n')
    out = pack("table", source, tmp_path / "out", "--no-files", *flags)
    found = sorted(sample["txt"] for sample in read_samples(out).values())
    assert found == [b"Hello, world; again", b"two\nlines"]


def test_a_title_is_not_taken_for_the_header(tmp_path, capsys):
    source = write(tmp_path / "a.csv", "Questions,\n,\nprompt,response\nWhy?,Because\n")
    assert "a title" in refusal(capsys, "table", source, tmp_path / "out", "--no-files", "--header")


def test_the_header_flag_means_the_first_line_whatever_follows(tmp_path):
    source = write(tmp_path / "a.csv", "prompt,response\nName the type,text\n")
    assert counts(pack("table", source, tmp_path / "out", "--no-files", "--header")) == {"train": 1}


def test_a_second_label_column_is_not_dropped(tmp_path, capsys):
    source = write(tmp_path / "a.csv", "text,a,b\nx,0,1\n")
    flags = "--label", "a", "--label", "b"
    assert "one column" in refusal(capsys, "table", source, tmp_path / "out", *flags)


@pytest.mark.parametrize("title", ["", "My export,\n\n"])
def test_a_text_tables_header_is_neither_its_title_nor_a_row(tmp_path, title):
    source = write(tmp_path / "a.csv", f"{title}text,label\nhello,word\na photo,image\nbye,word\n")
    samples = read_samples(pack("table", source, tmp_path / "out")).values()
    assert sorted(sample["txt"] for sample in samples) == [b"a photo", b"bye", b"hello"]
