import pytest

from tests.support.packing import contents, make_tree, picture, run


def test_inspect_gives_counts_coverage_classes_and_sizes(packed, report, capsys):
    train = report("inspect", packed)["splits"]["train"]
    assert (train["samples"], train["shards"]) == (12, 3)
    assert train["bytes"] == sum(path.stat().st_size for path in packed.glob("*.tar"))
    assert train["fields"]["txt"] == {"samples": 12, "coverage": 1, "mean_bytes": 18}
    classes = [(entry["name"], entry["samples"]) for entry in train["classes"]]
    assert classes == [("cat", 4), ("dog", 4), ("eel", 4)]
    assert train["image_sizes"]["short_side"] == [{"from": 1, "to": 31, "images": 12}]
    assert run("inspect", packed) == 0
    text = capsys.readouterr().out
    assert "train: 12 samples in 3 shards" in text and "1 dog" in text and "24x16 (12)" in text


def test_foreign_splits_with_missing_fields_and_odd_labels(write_tar, report):
    members = {"a.cls": b" 7\n", "a.png": picture(kind="PNG", size=(70, 300)), "b.cls": b"7"}
    write_tar("train-0.tar", members)
    folder = write_tar("val-0.tar.gz", {"c.cls": b"cat"}).parent
    splits = report("inspect", folder, code=1)["splits"]
    assert splits["train"]["fields"]["png"]["coverage"] == 0.5
    assert splits["train"]["classes"] == [{"id": 7, "name": None, "samples": 2}]
    assert splits["train"]["image_sizes"]["short_side"] == [{"from": 64, "to": 127, "images": 1}]
    assert splits["val"]["unreadable_labels"] == 1
    assert list(report("inspect", folder, "--split", "train")["splits"]) == ["train"]


def test_a_sample_of_a_sorted_dataset_meets_every_class_and_says_so(write_tar, report, capsys):
    tar = write_tar("a.tar", {f"{n}.cls": b"%d" % (n // 100) for n in range(400)})
    train = report("inspect", tar, "--sample", 60)["splits"]["train"]
    assert (train["samples"], train["examined"], len(train["classes"])) == (400, 60, 4)
    run("inspect", tar, "--sample", 60)
    assert "60 random samples" in capsys.readouterr().out


def test_an_empty_tar_has_no_samples(write_tar, capsys):
    assert run("inspect", write_tar("a.tar", {})) == 0
    assert "0 samples" in capsys.readouterr().out


def test_one_sample_is_shown_and_extracted(packed, tmp_path, report, capsys):
    assert run("inspect", packed, "--key", "dog_001") == 0
    text = capsys.readouterr().out
    assert "a photo of dog/001" in text and "1 (dog)" in text and "24x16" in text
    for _ in range(2):
        report("inspect", packed, "--key", "dog_001", "--extract", tmp_path / "one")
    assert contents(tmp_path / "one") == {
        "dog_001.cls": b"1",
        "dog_001.jpg": (tmp_path / "photos/dog/001.jpg").read_bytes(),
        "dog_001.txt": b"a photo of dog/001",
    }
    (tmp_path / "one/dog_001.txt").write_text("mine")
    assert run("inspect", packed, "--key", "dog_001", "--extract", tmp_path / "one") == 2
    assert (tmp_path / "one/dog_001.txt").read_text() == "mine"
    assert run("inspect", packed, "--key", "dog") == 1


@pytest.mark.parametrize("key", ["../../escape", "{tmp}/escape"])
def test_names_from_a_tar_choose_no_path(write_tar, tmp_path, key):
    key = key.format(tmp=tmp_path)
    for number in range(2):
        members = {f"{key}.txt": b"%d" % number, f"{key}.\x1b\\..": b"odd"}
        folder = write_tar(f"{number}.tar", members).parent
    before = set(tmp_path.rglob("*"))
    assert run("inspect", folder, "--key", key, "-o", tmp_path / "a/b/c") == 0
    new = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
    assert {path.parent for path in new} == {tmp_path / "a/b/c"}
    assert all(path.name.isprintable() for path in new)
    assert sorted(path.read_bytes() for path in new) == [b"0", b"1", b"odd", b"odd"]


@pytest.mark.parametrize("flags", [[], ["--json"], ["--key", "\x1b]0;k\x07"]])
def test_names_and_captions_write_no_terminal_escapes(write_tar, capsys, flags):
    key = "\x1b]0;k\x07"
    tar = write_tar("\x1b[1m.tar", {f"{key}.txt": "\x1b[2J\r\x9b".encode(), f"{key}.\x1b[0m": b""})
    assert run("inspect", tar, *flags) == 0
    assert "".join(capsys.readouterr()).replace("\n", "").isprintable()


def test_remote_shards_give_the_same_report(packed, report, s3, s3_flags):
    url, local = s3.upload(packed), report("inspect", packed)["splits"]
    assert report("inspect", url, *s3_flags)["splits"] == local
    assert report("inspect", s3.http_url(url))["splits"] == local


def test_index_stores_what_open_needs_and_reads_each_shard_once(write_tar, tmp_path, report):
    for number in range(3):
        folder = write_tar(f"{number}.tar", {"a.cls": b"1", "b.cls": b"2"}).parent
    tars = contents(folder)
    elsewhere = report("index", folder, "--out", tmp_path / "index", "--workers", 2)
    assert (elsewhere["splits"], elsewhere["scanned"]) == ({"train": 6}, 3)
    assert contents(folder) == tars
    assert report("verify", tmp_path / "index")["shards_without_checksums"] == 0
    assert [report("index", folder, *f)["scanned"] for f in ([], [], ["--force"])] == [3, 0, 3]
    assert contents(folder).items() > tars.items()


def test_a_class_without_samples_shows_in_the_balance(tmp_path, report):
    photos = make_tree(tmp_path / "photos", ["train/a/1.jpg", "train/b/1.jpg", "val/b/1.jpg"])
    assert run("pack", "folder", photos, tmp_path / "out") == 0
    classes = report("inspect", tmp_path / "out")["splits"]["val"]["classes"]
    assert [(entry["name"], entry["samples"]) for entry in classes] == [("a", 0), ("b", 1)]


def test_advice_names_flags_and_not_python_arguments(packed, write_tar, capsys):
    assert run("inspect", packed, "--split", "val") == 2
    assert "with --split." in capsys.readouterr().err
    cut = write_tar("a.tar", {"a.txt": b"a", "b.txt": bytes(2000)})
    cut.write_bytes(cut.read_bytes()[:2000])
    for command in "inspect", "index", "verify":
        assert run(command, cut) == 1
        said = "".join(capsys.readouterr())
        assert "on_error" not in said and ("--on-error skip" in said) == (command != "verify")
