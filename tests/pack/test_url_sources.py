"""A source at a URL gives the shards of the same files on a disk."""

import json
import shutil

import pytest

from tests.pack.test_table import hub_parquet
from tests.support.films import film
from tests.support.packing import contents, make_photos, make_tree, picture, run
from wdsload.pack import pack
from wdsload.storage import Store


def flags(options):
    given = {"stall_timeout": 20} | {k: v for k, v in options.items() if k != "stall_timeout"}
    return ["--workers", 0, *(f"--storage-option={key}={value}" for key, value in given.items())]


@pytest.fixture
def same(tmp_path, s3, proxy):
    """Packs `in` from the disk and from a bucket. In the arguments, @ stands for that folder."""

    def compare(*words):
        url = s3.upload(tmp_path / "in")
        for name, place in ("local", tmp_path / "in"), ("remote", url):
            own = [str(word).replace("@", str(place)) for word in words]
            own[own.index("OUT")] = tmp_path / name
            assert run("pack", *own, *flags(proxy.options)) == 0
        assert contents(tmp_path / "remote") == contents(tmp_path / "local")

    return compare


def test_a_folder_takes_one_listing_and_two_reads_of_each_file(tmp_path, same, proxy):
    make_tree(make_photos(tmp_path / "in"), {"cat/a #1+%20é.jpg": None, "cat/a #1+%20é.txt": "a"})
    same("folder", "@", "OUT")
    assert len(proxy.reads(".jpg")) == 2 * 13
    assert len(proxy.reads(".txt")) <= 2 * 13 + 8  # a few are tried as YOLO labels
    assert len(proxy.log) == len(proxy.reads((".jpg", ".txt"))) + 1


@pytest.mark.parametrize("masks", ["masks", "@/masks"])
def test_masks_and_paired_files(tmp_path, same, masks):
    names = [f"{folder}/{n}.png" for folder in ("images", "masks", "depth") for n in range(3)]
    make_tree(tmp_path / "in", names)
    same("folder", "@", "OUT", "--masks", masks, "--with", "depth=@/depth")


def test_yolo(tmp_path, same):
    files = {"images/train/a.jpg": None, "labels/train/a.txt": "0 .5 .5 .2 .2"}
    make_tree(tmp_path / "in", files | {"own/a.yaml": "names: [cat]"})
    same("folder", "@", "OUT", "--yolo", "@/own/a.yaml")


def test_coco_with_a_zip(tmp_path, same):
    shutil.make_archive(tmp_path / "in" / "a", "zip", make_tree(tmp_path / "p", ["a.jpg"]))
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}
    make_tree(tmp_path / "in", {"a.json": json.dumps(document)})
    same("coco", "@/a.json", "@/a.zip", "OUT")


@pytest.mark.parametrize("inside", ["", "/train/metadata.csv", "/a.zip", "/a.zip/train"])
def test_a_table_of_paths(tmp_path, same, inside):
    rows = "file_name,label\ntrain/a.jpg,x\n./b.jpg,y\n../c.jpg,y\n"
    names = dict.fromkeys(["train/train/a.jpg", "train/b.jpg", "c.jpg"])
    make_tree(tmp_path / "in", names | {"train/metadata.csv": rows})
    shutil.move(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in"), tmp_path / "in")
    same("table", f"@{inside}", "OUT")


def test_parquet_by_s3_and_http(tmp_path, same, s3):
    (tmp_path / "in").mkdir()
    hub_parquet(tmp_path / "in" / "a.parquet", [0, 1] * 3)
    same("table", "@", "OUT")
    url = s3.http_url(s3.upload(tmp_path / "in"))
    assert run("pack", "table", f"{url}/a.parquet?token=hush", tmp_path / "web") == 0
    assert contents(tmp_path / "web") == contents(tmp_path / "local")


def test_segments_are_cut_by_ranges(tmp_path, same, proxy):
    film(tmp_path / "in" / "a.mp4", sound="aac")
    same("folder", "@", "OUT", "--segment", 1)
    assert all(request.range[1] for request in proxy.reads(".mp4"))


def test_http_gives_a_zip_but_no_folder_and_no_secret_shows(tmp_path, s3, capsys):
    shutil.make_archive(tmp_path / "in" / "a", "zip", make_photos(tmp_path / "photos"))
    url = s3.http_url(s3.upload(tmp_path / "in"))
    assert run("pack", "folder", f"{url}/a.zip?token=hush", tmp_path / "a", "--workers", 2) == 0
    assert run("pack", "folder", f"file://{tmp_path}/in/a.zip", tmp_path / "b") == 0
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert run("pack", "folder", f"{url}?token=hush", tmp_path / "c") == 2
    error = capsys.readouterr().err
    assert "cannot list" in error and "hush" not in error


def test_an_object_that_changes_stops_the_pack(tmp_path, s3, monkeypatch, capsys):
    url, cut = s3.upload(make_photos(tmp_path / "in", 3)), pack.cut_shards

    def change_and_cut(*arguments):
        Store(s3.options).write(f"{url}/cat/000.txt", b"A PHOTO OF cat/000")
        return cut(*arguments)

    monkeypatch.setattr(pack, "cut_shards", change_and_cut)
    assert run("pack", "folder", url, tmp_path / "out", *flags(s3.options)) == 1
    assert "000.txt: it changed while packing" in capsys.readouterr().err


def test_an_outage_makes_no_bad_sample(tmp_path, s3, proxy, capsys):
    url = s3.upload(make_photos(tmp_path / "in", 3))
    proxy.rate, proxy.faults, proxy.only = 1.0, ("reset",), "000.jpg"
    more = "--on-error", "skip", *flags(proxy.options | {"deadline": 0.3})
    assert run("pack", "folder", url, tmp_path / "out", *more) == 1
    assert "skipped" not in capsys.readouterr().err


def test_out_may_lie_in_the_source_and_bad_files_are_listed(tmp_path, s3, capsys):
    url = s3.upload(make_tree(make_photos(tmp_path / "in", 6), {"cat/x.jpg": picture()[:99]}))
    command = "pack", "folder", url, f"{url}/shards", *flags(s3.options)
    assert run(*command) == 1
    assert f"{url}/cat/x.jpg" in capsys.readouterr().err
    assert run(*command, "--on-error", "skip") == run(*command, "--on-error", "skip") == 0


def test_what_cannot_be_read_is_named(tmp_path, s3, capsys):
    assert run("pack", "folder", s3.url(), tmp_path / "out", *flags(s3.options)) == 1
    assert "there are no files there" in capsys.readouterr().err
    assert run("pack", "captcha", s3.url(), tmp_path / "out", *flags(s3.options)) == 2
    assert "must be on a disk" in capsys.readouterr().err
