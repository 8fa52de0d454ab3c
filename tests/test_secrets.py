"""A URL's password and signature appear in nothing that wdsload shows or stores."""

import contextlib
import logging
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import wdsload
from tests.support.packing import run
from tests.support.scripted import ranged, scripted_server
from tests.support.shards import numbered, write_packed, write_tars

SECRET = "hunter2"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_packed(folder / "packed", numbered(4))
    write_packed(folder / "damaged", numbered(4))
    shard = folder / "damaged/train-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"text 2", b"edit 2"))
    write_tars(folder, [4, 4], "{}.tar")
    (folder / "1.tar").write_bytes((folder / "1.tar").read_bytes()[:9000])
    (folder / "1_stats.json").write_text("{")
    (folder / "table.csv").write_text("key,score\ns00000,1\ns00001,2\n")
    (folder / "broken.json").write_text("{")

    def answer(request):
        path = folder / urlsplit(request.path).path.lstrip("/")
        if "denied" in path.name:
            return 403, {}, request.path.encode()
        return ranged(request, path.read_bytes()) if path.is_file() else (404, {}, b"")

    with scripted_server(answer) as server:
        yield folder, server.endpoint.removeprefix("http://")


def signed(host, name, password=SECRET):
    return f"http://me:{password}@{host}/{name}?expires=1&sig={SECRET}"


def use(data):
    yield data, data.fields, data.metadata
    with data.batch(2).load(workers=0) as loader:
        yield loader, loader.explain(), list(loader), loader.state_dict(), loader.stats()


def save(data):
    yield data
    yield data.save("saved")


def write(url):
    with wdsload.ShardWriter(url) as writer:
        yield writer
        writer.write({"__key__": "a", "cls": 1})


CALLS = {
    "open": lambda url, own: use(wdsload.open(url, cache_dir="ranges")),
    "open a list": lambda url, own: use(wdsload.open([url, url], on_error="skip")),
    "open a Path": lambda url, own: use(wdsload.open(Path(url))),
    "open a split": lambda url, own: use(wdsload.open(url, split="none")),
    "open a pipe": lambda url, own: use(wdsload.open(f"pipe:false '{url}'")),
    "stream": lambda url, own: use(wdsload.open(url, index=False, on_error="skip")),
    "index_dir": lambda url, own: use(wdsload.open(url, index_dir="indexes")),
    "as index_dir": lambda url, own: use(wdsload.open(own, index_dir=url)),
    "as cache_dir": lambda url, own: use(wdsload.open(own, cache_dir=url)),
    "as storage_options": lambda url, own: use(wdsload.open(own, storage_options=url)),
    "as group": lambda url, own: use(wdsload.open(own, group=url)),
    "where": lambda url, own: use(wdsload.open(url).where("txt LIKE 't%'")),
    "mix": lambda url, own: use(wdsload.mix([wdsload.open(url), wdsload.open(own)])),
    "blend": lambda url, own: [wdsload.blend({"a": wdsload.open(url)}, {"a": 1})],
    "join": lambda url, own: use(wdsload.open(own).join(url, on="key").where("score > 1")),
    "join a list": lambda url, own: use(wdsload.open(own).join([url], on="key")),
    "save": lambda url, own: save(wdsload.open(url).select([0])),
    "save a join": lambda url, own: save(wdsload.open(own).join(url, on="key")),
    "save there": lambda url, own: [wdsload.open(own).select([0]).save(url)],
    "ShardWriter": lambda url, own: write(url),
    "a recipe": lambda url, own: [wdsload.recipes.captcha(url)],
}
COMMANDS = [
    *("inspect URL", "inspect URL --json", "verify URL --workers 0 --json"),
    *("index URL", "index URL --out out", "index OWN --out URL"),
    *("preview URL -o sheet.html", "preview OWN -o URL", "bench URL --workers 0 --seconds 0.01"),
    *("select URL out --where cls>0 --workers 0", "select OWN URL --where cls>0 --workers 0"),
    *("select OWN out --join URL --where score>0 --workers 0", "inspect OWN --join URL"),
    *(
        "pack folder URL out",
        "pack table URL out",
        "pack prompts OWN URL",
        "inspect URL --key s00001 -o out",
    ),
    *("URL", "inspect OWN --no-such-flag URL", "verify OWN --workers URL"),
]
NAMES = ["packed", "damaged", "1.tar", "table.csv", "broken.json", "denied.tar"]


@pytest.fixture
def each_url(served, tmp_path, monkeypatch, caplog, capfd):
    """Calls a function with each URL, and then searches all that it returned, said and wrote."""
    folder, host = served
    monkeypatch.setenv("WDSLOAD_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.DEBUG, "wdsload")
    urls = [signed(host, name) for name in NAMES]
    urls += [signed(host, "packed", f"{SECRET}?#{SECRET}"), f"nope://me:{SECRET}@bucket/a.tar"]

    def check(function):
        shown = []
        for number, url in enumerate(urls):
            (tmp_path / str(number)).mkdir()
            with contextlib.chdir(tmp_path / str(number)):
                try:
                    for value in function(url, folder / "packed"):
                        shown.append(repr(value))
                except Exception as error:
                    shown += [repr(error), *traceback.format_exception(error)]
        shown += [caplog.text, *capfd.readouterr()]
        for path in tmp_path.rglob("*"):
            shown += [str(path), path.read_bytes().decode("latin-1") if path.is_file() else ""]
        assert [line for text in shown for line in text.splitlines() if SECRET in line] == []

    return check


@pytest.mark.parametrize("call", CALLS)
def test_a_call_shows_and_stores_no_secret(each_url, call):
    each_url(CALLS[call])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_shows_and_stores_no_secret(each_url, command):
    def run_with(url, own):
        return [run(*({"URL": url, "OWN": own}.get(word, word) for word in command.split()))]

    each_url(run_with)


def test_a_signed_url_is_read_and_named_by_its_place(served):
    _, host = served
    data = wdsload.open(signed(host, "packed"))
    assert len(list(data)) == 4
    assert f"'http://{host}/packed'" in repr(data)
    with pytest.raises(wdsload.DataError, match=f"http://{host}/1.tar, at sample"):
        wdsload.open(signed(host, "1.tar"))


@pytest.mark.parametrize("end", ["", "/denied", f"/?sig={SECRET}"])
def test_an_endpoints_password_is_not_shown(served, end, caplog):
    caplog.set_level(logging.DEBUG, "wdsload")
    options = {"endpoint_url": f"http://me:{SECRET}@{served[1]}{end}", "key": "a", "secret": "b"}
    with pytest.raises(wdsload.Error) as raised:
        wdsload.open("s3://bucket/denied.tar", storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("See https://me:pw@host/a?sig=pw, or not.", "See https://host/a, or not."),
        ("['s3://k:p/w@b/a','ftp://me:pw@h/b']", "['s3://b/a','ftp://h/b']"),
        ("'/cwd/https:/me:pw@host/a?sig=pw'", "'/cwd/https:/host/a'"),
        ("s3://b/a?.tar: ask me@host", "s3://b/a?.tar: ask me@host"),
        (
            "hf://datasets/me/set@main http://h:80/a@2x",
            "hf://datasets/me/set@main http://h:80/a@2x",
        ),
    ],
)
def test_any_error_or_warning_loses_the_secrets_and_keeps_the_rest(text, shown, caplog):
    logging.getLogger("wdsload").warning("%s", text)
    assert [str(wdsload.DataError(text))] == caplog.messages == [shown]
