import tracemalloc

import braceexpand
import pytest

from wdsload.errors import UsageError
from wdsload.storage import urls


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s3://b/{08..10}.tar", ["s3://b/08.tar", "s3://b/09.tar", "s3://b/10.tar"]),
        ("s3://b/{0..10..5}", ["s3://b/0", "s3://b/5", "s3://b/10"]),
        ("/{x,y}::/{2..1}", ["/x", "/y", "/2", "/1"]),
        ("${DATA}/a.tar", ["/data/a.tar"]),
        ("file:///a/b.tar", ["/a/b.tar"]),
        ("s3://b/*.tar", ["s3://b/*.tar"]),
        ("simplecache::s3://b/{1,2}", ["simplecache::s3://b/1", "simplecache::s3://b/2"]),
        ("zip://a.tar::s3://b/x.zip", ["zip://a.tar::s3://b/x.zip"]),
        ("http://[::1]:80/a::http://[::1]/b", ["http://[::1]:80/a", "http://[::1]/b"]),
        ("pipe:cat {1,2}.tar", ["pipe:cat 1.tar", "pipe:cat 2.tar"]),
        (["pipe:awk '{a,b}'", "/{1,2}"], ["pipe:awk '{a,b}'", "/1", "/2"]),
        ("-", ["-"]),
    ],
)
def test_expands_every_form_of_url(pattern, expected, monkeypatch):
    monkeypatch.setenv("WDS_DATA", "/data")
    assert urls.expand(pattern) == expected


def test_an_existing_path_is_taken_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = tmp_path / "a{1,2}::[b]"
    odd.mkdir()
    assert urls.expand(odd.name) == urls.expand([odd]) == [str(odd)]
    assert not urls.is_glob(str(odd))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("${UNSET}/a", "WDS_UNSET"),
        ("/a{1..2", "braces"),
        ("/{0..99999999999}", "more than"),
        ("/" + "{a," * 900 + "}" * 900, "too deeply"),
        ("", "empty"),
        ([], "empty"),
        (3, "not int"),
    ],
)
def test_refuses_a_bad_pattern(pattern, message):
    with pytest.raises(UsageError, match=message):
        urls.expand(pattern)


@pytest.mark.parametrize(
    "pattern",
    [
        "/" + "{0..1900000}" * 12,
        "/{" + ",".join(["{0..1900000}"] * 12) + "}",
        "::".join(["/{0..1900000}"] * 12),
        ["/{0..1900000}"] * 12,
        "/" + "{a,b}" * 40,
        "/" + "{a..z}" * 9,
        "/" + "x" * 9000 + "{0..1900000}",
        "/{" + "9" * 5000 + ".." + "8" * 5000 + "}",
        "/" + "{0..1900000}" * 12 + "{",
    ],
    ids=range(9),
)
def test_too_many_names_are_refused_before_they_take_memory(pattern):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="braces"):
            urls.expand(pattern)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "pattern", ["/{1..9..2}{a..e}", "/{a,{3..-2},b{x,y}}{,z}", r"/\{a,b\}{1..2}", "/{}{a}{{1,2}}"]
)
def test_the_limit_on_names_is_exact(pattern, monkeypatch):
    names = list(braceexpand.braceexpand(pattern))
    monkeypatch.setattr(urls, "MAX_URLS", len(names))
    assert urls.expand(pattern) == names
    monkeypatch.setattr(urls, "MAX_URLS", len(names) - 1)
    with pytest.raises(UsageError, match="more than"):
        urls.expand(pattern)


@pytest.mark.parametrize(
    ("folder", "joined"),
    [
        ("/", "/a b"),
        ("/x/y", "/x/y/a b"),
        ("s3://bucket", "s3://bucket/a b"),
        ("https://host", "https://host/a%20b"),
        ("https://host/x?sig=a/b", "https://host/x/a%20b?sig=a/b"),
        ("simplecache::s3://b/x", "simplecache::s3://b/x/a b"),
        ("zip://::s3://b/x.zip", "zip://a b::s3://b/x.zip"),
    ],
)
def test_parent_and_basename_undo_join(folder, joined):
    assert urls.join(folder, "a b") == joined
    assert (urls.parent(joined), urls.basename(joined)) == (folder, "a b")


def test_a_query_is_not_a_glob():
    assert not urls.is_glob("https://host/a.tar?sig=1")
    assert urls.is_glob("s3://bucket/a?.tar")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:SECRET@host:8/a.tar?sig=SECRET", "https://host:8/a.tar"),
        ("s3://me:SEC/RET@bucket/a.tar", "s3://bucket/a.tar"),
        ("simplecache::https://SECRET@host/a", "simplecache::https://host/a"),
        ("https://host:80/name@2x/a.tar", "https://host:80/name@2x/a.tar"),
        ("hf://datasets/me/set@main/a.tar", "hf://datasets/me/set@main/a.tar"),
        ("pipe:curl -H 'Key: SECRET' 'https://h/a.tar?s=SECRET'", "pipe:curl ... https://h/a.tar"),
        ("https://me:SEC?R#ET@host/a.tar", "https://host/a.tar"),
        ("https://host:8?sig=a@SECRET", "https://host:8"),
        ("pipe:curl me:SECRET@host/a.tar", "pipe:curl host/a.tar"),
        ("pipe:KEY=SECRET cat /x/a.tar", "pipe:... /x/a.tar"),
    ],
)
def test_redact_keeps_the_place_and_drops_secrets(url, shown):
    assert urls.redact(url) == shown
