"""Pack and index on a real Ray. One cluster serves all tests, since it is slow to start."""

import ipaddress
import json
import socket
import sys
import tomllib

import pytest

import wdsload
from tests.pack.test_table import hub_parquet
from tests.pack.test_table_files import chat_zip
from tests.support.films import film
from tests.support.packing import (
    REPOSITORY,
    contents,
    make_photos,
    make_tree,
    run,
    run_python,
    stored_contents,
)
from tests.support.ray_job import RECODING
from wdsload.storage import Store

pytest.importorskip("ray")

# Every Python process of the cluster runs this first. It records, and blocks, any attempt to
# reach or look up another host.
LOOPBACK_ONLY = """
import os, socket, sys

def watch(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost", socket.gethostname()):
        with open(os.environ["STRAY_LOG"], "a") as log:
            print(sys.argv[0], event, host, file=log)
        raise OSError("only loopback may be used")

sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, s3):
    """The folder that `ray_job.py` worked in, the S3 prefix that it wrote, and its report."""
    folder = make_tree(tmp_path_factory.mktemp("ray"), {"site/sitecustomize.py": LOOPBACK_ONLY})
    make_photos(folder / "photos")
    film(folder / "films" / "a.mp4", sound="aac")
    make_tree(folder / "bad", {"a.jpg": None, "broken.jpg": "text"})
    assert run("pack", "folder", folder / "photos", folder / "local", "--max-count", 3) == 0
    tars = {name: data for name, data in contents(folder / "local").items() if name[-3:] == "tar"}
    url = s3.url()
    s3.upload(make_tree(folder / "tars", tars), f"{url}/on-ray")
    s3.upload(folder / "photos", f"{url}/photos")
    (folder / "hub").mkdir()
    hub_parquet(folder / "hub" / "a.parquet", [0, 1] * 3)
    s3.upload(folder / "hub", f"{url}/hub")
    (folder / "chat").mkdir()
    chat_zip(folder / "chat" / "a.zip")
    s3.upload(folder / "chat", f"{url}/chat")
    env = s3.env | {
        "HOME": str(folder),
        "PYTHONPATH": f"{folder / 'site'}:{REPOSITORY}",
        "STRAY_LOG": str(folder / "strays"),
        "RAY_ADDRESS": "",
    }
    result = run_python("-m", "tests.support.ray_job", url, env=env, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, url, json.loads((folder / "report.json").read_text()) | {"err": result.stderr}


def test_ray_writes_the_bytes_of_a_local_pack_though_a_worker_is_killed(job, s3):
    folder, url, report = job
    assert report["pack"] == 0
    assert int((folder / "killed").read_text()) != report["driver"]
    assert stored_contents(Store(s3.options), f"{url}/packed") == contents(folder / "local")


def test_ray_packs_a_bucket_and_reshards_it_as_a_local_pack_does(job, s3, tmp_path):
    folder, url, report = job
    assert report["bucket"] == report["shards"] == 0
    assert stored_contents(Store(s3.options), f"{url}/from-bucket") == contents(folder / "local")
    assert run("pack", "shards", folder / "local", tmp_path, "--max-count", 3) == 0
    assert stored_contents(Store(s3.options), f"{url}/again") == contents(tmp_path)


def test_ray_spools_embedded_files_in_the_bucket(job, s3, tmp_path):
    folder, url, report = job
    assert run("pack", "table", folder / "hub", tmp_path, "--max-count", 3) == report["table"] == 0
    store = Store(s3.options)
    assert stored_contents(store, f"{url}/rows") == contents(tmp_path)
    assert store.list(f"{url}/rows", recursive=True) == store.list(f"{url}/rows")


def test_ray_packs_lists_of_files_and_labels_from_a_zip_in_a_bucket(job, tmp_path):
    folder, _, report = job
    assert run("pack", "table", folder / "chat/a.zip", tmp_path, "--max-count", 3) == 0
    assert report["lists"] == 0 and contents(folder / "lists") == contents(tmp_path)


def test_ray_recodes_as_a_local_pack_does(job, tmp_path):
    assert run("pack", "folder", job[0] / "films", tmp_path, *RECODING) == job[2]["cut"] == 0
    assert contents(job[0] / "cut") == contents(tmp_path)


def test_ray_writes_the_indexes_of_a_local_run(job, s3):
    _, url, report = job
    assert report["index"] == 0
    store = Store(s3.options)
    on_ray = stored_contents(store, f"{url}/on-ray")
    assert len(on_ray) == 9
    for name in on_ray:
        if not name.endswith(".tar"):
            store.remove(f"{url}/on-ray/{name}")
    flags = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    assert run("index", f"{url}/on-ray", *flags) == 0
    assert stored_contents(store, f"{url}/on-ray") == on_ray


def test_bad_data_on_ray_is_reported_as_it_is_locally(job):
    _, _, report = job
    assert report["bad"] == 1
    assert "broken.jpg" in report["err"] and "Traceback" not in report["err"]


def test_a_ray_that_we_start_keeps_to_loopback(job):
    folder, _, report = job
    assert not (folder / "strays").exists(), (folder / "strays").read_text()
    assert report["listening"]
    for host in report["listening"]:
        assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    assert not [command for command in report["commands"] if "dashboard.py" in command]


def test_a_wrong_address_fails_at_once(tmp_path, capsys):
    photos = make_photos(tmp_path / "photos", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert run("pack", "folder", photos, tmp_path / "out", "--ray", address) == 1
    assert f"no Ray cluster answers at {address}" in capsys.readouterr().err
    assert run("pack", "folder", photos, tmp_path / "out", "--ray", "no-port") == 2


def test_without_ray_the_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert run("pack", "folder", make_photos(tmp_path / "photos", 1), tmp_path / "o", "--ray") == 2
    assert "wdsload[ray]" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["2.44.1", "3.0.0", "hook"])
def test_a_ray_whose_internals_we_do_not_know_is_not_started(tmp_path, monkeypatch, capsys, change):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    if change == "hook":
        monkeypatch.delattr("ray._private.services.start_api_server")
    else:
        monkeypatch.setattr("ray.__version__", change)
    photos = make_photos(tmp_path / "photos", 1)
    assert run("pack", "folder", photos, tmp_path / "out", "--ray", "local") == 2
    bounds = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert f"pip install '{bounds['optional-dependencies']['ray'][0]}'" in capsys.readouterr().err
    assert run("pack", "folder", photos, tmp_path / "out") == 0


def test_a_selection_is_made_on_ray(job, s3):
    _, url, report = job
    assert report["select"] == 0
    chosen, packed = (
        wdsload.open(f"{url}/{n}", storage_options=s3.options) for n in ("chosen", "packed")
    )
    assert list(chosen) == [sample for sample in packed if sample["cls"] == b"1"] != []
